// Flash attention on NVIDIA's matrix units. A warp takes 16 queries of one KV head through one split, 16
// cells at a time, with no local memory: the order of terms in `mma` is chosen so that each lane's
// fragments are whole 16-byte loads from the cache's own layout.
#include "queries.cl"

// Elements of a value that one warp sums. Two warps share a head of 256, for want of registers.
#define WIDTH (HEAD % 128 == 0 ? 128 : 64)
#define HIDDEN 0xfc00fc00u // two halves of minus infinity

// The mask of four cells, for this lane's two queries.
INLINE uint4 mask_at(Query upper, Query lower, uint cell) {
    if (upper.mask == 0) return 0;
    return (uint4)(*GLOBAL(const uint2, upper.mask + cell * 2), *GLOBAL(const uint2, lower.mask + cell * 2));
}

INLINE float4 scores_of(float4 products, uint2 mask, Plan plan) {
    float2 a = unpack2(mask.x), b = unpack2(mask.y);
    return (float4)(score_of(products.x, a.x, plan), score_of(products.y, a.y, plan), score_of(products.z, b.x, plan),
                    score_of(products.w, b.y, plan));
}

INLINE float row_top(float4 scores, float top) {
    top = fmax(fmax(fmax(scores.x, scores.y), fmax(scores.z, scores.w)), top);
    top = fmax(top, shuffle_xor(top, 1));
    return fmax(top, shuffle_xor(top, 2));
}

INLINE float row_sum(float part) {
    part += shuffle_xor(part, 1);
    return part + shuffle_xor(part, 2);
}

INLINE uint word(uint4 words, uint i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

KERNEL(128) attention_mma(Tensor q, Tensor k, Tensor v, Tensor mask, Plan plan) {
    uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    uint task = get_global_id(0) / 32, split = get_group_id(1), stream = get_group_id(2);
    uint first_element = task % (HEAD / WIDTH) * WIDTH;
    task /= HEAD / WIDTH;
    uint first_query = task % plan.tiles * 16, kv_head = task / plan.tiles;
    if (kv_head >= k.ne[2]) return;
    Query upper = nth_query(q, mask, plan, first_query + g, kv_head, stream);
    Query lower = nth_query(q, mask, plan, first_query + g + 8, kv_head, stream);

    uint cell = split * plan.split_tokens, end = min(cell + plan.split_tokens, k.ne[1]);
    uint4 next_mask = mask_at(upper, lower, cell + 4 * t);
    uint4 q_upper[HEAD / 32], q_lower[HEAD / 32];
#pragma unroll
    for (uint c = 0; c < HEAD / 32; c++) {
        q_upper[c] = pack8(aligned8(upper.values + (32 * c + 8 * t) * 4));
        q_lower[c] = pack8(aligned8(lower.values + (32 * c + 8 * t) * 4));
    }
    float4 sums[WIDTH / 8];
#pragma unroll
    for (uint i = 0; i < WIDTH / 8; i++) sums[i] = 0.0f;
    float2 top = NO_SCORE, weight = 0.0f;
    uint k_pitch = k.nb[1], v_pitch = v.nb[1];

    while (cell < end) {
        uint block_end = min((cell / BLOCK_TOKENS + 1) * BLOCK_TOKENS, end);
        // Keys are dealt to the columns so that lane t gets the scores of cells 4t to 4t + 3.
        ulong keys = row_at(k, cell + g / 2 * 4 + g % 2, kv_head, stream);
        ulong values = row_at(v, cell + 4 * t, kv_head, stream);
        bool has_keys = keys != 0, has_values = values != 0;
        keys += 16 * t;
        values += 2 * first_element + 16 * g;
        for (; cell < block_end; cell += 16, keys += 16 * k_pitch, values += 16 * v_pitch) {
            uint4 bias = next_mask;
            if (cell + 16 < end) next_mask = mask_at(upper, lower, cell + 16 + 4 * t);
            if (!any_lane(bias.x != HIDDEN || bias.y != HIDDEN || bias.z != HIDDEN || bias.w != HIDDEN)) continue;

            uint4 key[2][HEAD / 32], value[4][WIDTH / 64];
#pragma unroll
            for (uint i = 0; i < HEAD / 16; i++)
                key[i % 2][i / 2] = has_keys ? *GLOBAL(const uint4, keys + i % 2 * 2 * k_pitch + i / 2 * 64) : (uint4)0;
#pragma unroll
            for (uint i = 0; i < WIDTH / 16; i++)
                value[i % 4][i / 4] =
                    has_values ? *GLOBAL(const uint4, values + i % 4 * v_pitch + i / 4 * 128) : (uint4)0;

            float4 early = 0.0f, late = 0.0f;
#pragma unroll
            for (uint c = 0; c < HEAD / 32; c++) {
                early = mma32(q_upper[c], q_lower[c], key[0][c], early);
                late = mma32(q_upper[c], q_lower[c], key[1][c], late);
            }
            float4 a = scores_of((float4)(early.xy, late.xy), bias.xy, plan);
            float4 b = scores_of((float4)(early.zw, late.zw), bias.zw, plan);
            float2 new_top = (float2)(row_top(a, top.x), row_top(b, top.y));
            if (any_lane(new_top.x != top.x || new_top.y != top.y)) {
                float2 fade = native_exp2(top - new_top);
                weight *= fade;
#pragma unroll
                for (uint i = 0; i < WIDTH / 8; i++) sums[i] *= fade.xxyy;
                top = new_top;
            }
            a = native_exp2(a - top.x);
            b = native_exp2(b - top.y);
            weight += (float2)((a.x + a.y) + (a.z + a.w), (b.x + b.y) + (b.z + b.w));
            uint2 p_upper = (uint2)(pack2(a.xy), pack2(a.zw)), p_lower = (uint2)(pack2(b.xy), pack2(b.zw));
            // Column g of product i is element 64 * (i / 8) + 8g + i % 8.
#pragma unroll
            for (uint i = 0; i < WIDTH / 8; i++) {
                uint c = i / 8, w = i % 8 / 2;
                uint2 column = (uint2)(interleave(word(value[0][c], w), word(value[1][c], w), i % 2),
                                       interleave(word(value[2][c], w), word(value[3][c], w), i % 2));
                sums[i] = mma(p_upper, p_lower, column, sums[i]);
            }
        }
    }

    weight = (float2)(row_sum(weight.x), row_sum(weight.y));
#define EIGHT(f) (float8)(s[0].f, s[1].f, s[2].f, s[3].f, s[4].f, s[5].f, s[6].f, s[7].f)
#pragma unroll
    for (uint c = 0; c < WIDTH / 64; c++) {
        const float4 *s = sums + 8 * c;
        uint first = first_element + 64 * c + 16 * t;
        finish(plan, upper, split, first, EIGHT(x), top.x, weight.x);
        finish(plan, upper, split, first + 8, EIGHT(y), top.x, weight.x);
        finish(plan, lower, split, first, EIGHT(z), top.y, weight.y);
        finish(plan, lower, split, first + 8, EIGHT(w), top.y, weight.y);
    }
}
