// Flash attention through the block table. A work-group takes QUERIES queries of one KV head through
// one split, 64 cells at a time: first an item to a key, then an item to eight elements of some values.
#include "cache.cl"
#include "queries.cl"

#define CELLS 64
#define SLICES (HEAD / 8)
#define SHARES (CELLS / SLICES) // items that work on the same slice, each on other cells

KERNEL(CELLS) attention(Tensor q, Tensor k, Tensor v, Tensor mask, Plan plan) {
    local float8 queries[QUERIES][SLICES];
    local float scores[QUERIES][CELLS], tops[QUERIES], fades[QUERIES], totals[QUERIES];
    local ulong masks[QUERIES];
    local uchar seen[CELLS];

    uint id = get_local_id(0), slice = id % SLICES, share = id / SLICES;
    uint first_query = get_group_id(0) % plan.tiles * QUERIES, kv_head = get_group_id(0) / plan.tiles;
    uint split = get_group_id(1), stream = get_group_id(2);
    for (uint i = id; i < QUERIES * SLICES; i += CELLS) {
        Query query = nth_query(q, mask, plan, first_query + i / SLICES, kv_head, stream);
        queries[i / SLICES][i % SLICES] = aligned8(query.values + i % SLICES * 32);
        if (i % SLICES == 0) {
            masks[i / SLICES] = query.mask;
            tops[i / SLICES] = NO_SCORE;
            totals[i / SLICES] = 0.0f;
        }
    }
    float8 sums[QUERIES];
#pragma unroll
    for (uint n = 0; n < QUERIES; n++) sums[n] = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint end = min((split + 1) * plan.split_tokens, k.ne[1]);
    for (uint start = split * plan.split_tokens; start < end; start += CELLS) {
        float bias[QUERIES];
        Dot dots[QUERIES];
        bool visible = false;
#pragma unroll
        for (uint n = 0; n < QUERIES; n++) {
            bias[n] = start + id >= end ? -INFINITY : masks[n] != 0 ? half_at(masks[n] + (start + id) * 2) : 0.0f;
            visible |= bias[n] != -INFINITY;
            dots[n] = 0.0f;
        }
        Rows keys = keys_at(k, start, kv_head, stream);
        if (visible && keys.form != ABSENT)
            for (uint s = 0; s < SLICES; s++) {
                float8 elements = cached8(keys, id, s * 8);
#pragma unroll
                for (uint n = 0; n < QUERIES; n++) dots[n] = dot_add(elements, queries[n][s], dots[n]);
            }
        seen[id] = visible;
#pragma unroll
        for (uint n = 0; n < QUERIES; n++) scores[n][id] = score_of(dot_total(dots[n]), bias[n], plan);
        barrier(CLK_LOCAL_MEM_FENCE);

        if (id < QUERIES) {
            float8 most = tops[id], total = 0.0f;
            for (uint i = 0; i < CELLS / 8; i++) most = fmax(most, vload8(i, scores[id]));
            float4 four = fmax(most.lo, most.hi);
            float top = fmax(fmax(four.x, four.y), fmax(four.z, four.w));
            for (uint i = 0; i < CELLS / 8; i++) {
                float8 shares = exp2(vload8(i, scores[id]) - top);
                vstore8(shares, i, scores[id]);
                total += shares;
            }
            fades[id] = exp2(tops[id] - top);
            totals[id] = fma(totals[id], fades[id], sum8(total));
            tops[id] = top;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        float8 running[QUERIES];
#pragma unroll
        for (uint n = 0; n < QUERIES; n++) running[n] = sums[n] * fades[n];
        Rows values = values_at(v, start, kv_head, stream);
        if (share < SHARES && values.form != ABSENT)
            for (uint cell = share; cell < CELLS; cell += SHARES) {
                if (!seen[cell]) continue;
                float8 elements = cached8(values, cell, slice * 8);
#pragma unroll
                for (uint n = 0; n < QUERIES; n++) running[n] = fma(elements, (float8)scores[n][cell], running[n]);
            }
#pragma unroll
        for (uint n = 0; n < QUERIES; n++) sums[n] = running[n];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // The queries are done with, so their memory collects the shares' sums, one share after another.
    for (uint turn = 0; turn < SHARES; turn++) {
        if (share == turn) {
#pragma unroll
            for (uint n = 0; n < QUERIES; n++) queries[n][slice] = turn == 0 ? sums[n] : queries[n][slice] + sums[n];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (uint i = id; i < QUERIES * SLICES; i += CELLS) {
        uint n = i / SLICES;
        Query query = nth_query(q, mask, plan, first_query + n, kv_head, stream);
        finish(plan, query, split, i % SLICES * 8, queries[n][i % SLICES], tops[n], totals[n]);
    }
}
