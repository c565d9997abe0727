// Joins the splits of attention. PARTS items share four elements of a result, each taking some splits.
#include "queries.cl"

#define QUADS (64 / PARTS)

KERNEL(64) attention_merge(Plan plan, uint queries) {
    uint id = get_local_id(0), part = id / QUADS, quad = get_group_id(0) * QUADS + id % QUADS;
    uint query = quad / (HEAD / 4), splits = query < queries ? plan.splits : 0;
    global const float4 *partials = GLOBAL(const float4, plan.partials) + (size_t)query * plan.splits * (PARTIAL / 4);
    float top = NO_SCORE, weight = 0.0f;
    float4 sum = 0.0f;
#pragma unroll 4
    for (uint split = part; split < splits; split += PARTS) {
        float4 head = partials[split * (PARTIAL / 4) + HEAD / 4];
        float4 sums = partials[split * (PARTIAL / 4) + quad % (HEAD / 4)];
        float new_top = fmax(top, head.x), fade = exp2(top - new_top), share = exp2(head.x - new_top);
        sum = fma(sums, (float4)share, sum * fade);
        weight = fma(head.y, share, weight * fade);
        top = new_top;
    }
#if PARTS > 1
    local float4 all_sums[64];
    local float tops[64], weights[64];
    all_sums[id] = sum;
    tops[id] = top;
    weights[id] = weight;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (part != 0) return;
    for (uint i = id; i < 64; i += QUADS) top = fmax(top, tops[i]);
    sum = weight = 0.0f;
    for (uint i = id; i < 64; i += QUADS) {
        float share = exp2(tops[i] - top);
        sum = fma(all_sums[i], (float4)share, sum);
        weight = fma(weights[i], share, weight);
    }
#endif
    if (query < queries) GLOBAL(float4, plan.out)[quad] = sum * reciprocal(weight);
}
