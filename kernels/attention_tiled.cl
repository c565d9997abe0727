// Flash attention for many queries, as two tiled products. A work-group takes 64 queries of one KV head through one
// split, 64 cells at a time. An item has four queries, one in each element of its vectors: their scores for four
// cells, and a sixteenth of their sums.
#include "cache.cl"
#include "queries.cl"
#include "tile.cl"

#define QUADS ((HEAD + 63) / 64)                      // float4s of a value that one item sums
#define SLICES (HEAD / 8)                             // items that fetch one value
#define BATCH (QUADS == 1 ? 32 : QUADS == 2 ? 16 : 8) // cells whose values fit in 8 KiB

// Where item `x` of the 16 that share these queries leaves a number for the others.
#define NOTE(x) ((x) * 18 + MY_Y)

// Where the mask has this item's four cells, for its n-th query.
#define MY_MASK(n) (masks[MY_Y * 4 + (n)] + (start + MY_X * 4) * 2)

// One element of each of four vectors.
#define ACROSS(four, e) (float4)((four)[0].e, (four)[1].e, (four)[2].e, (four)[3].e)

KERNEL(256) attention_tiled(Tensor q, Tensor k, Tensor v, Tensor mask, Plan plan) {
    // `tiles` has queries and keys, and then the cells' weights. `shared` has the items' notes, and then values.
    local float4 tiles[TWO_TILES], shared[512];
    local ulong masks[64];
    local uint seen_until[2];
    uint id = get_local_id(0), split = get_group_id(1), stream = get_group_id(2);
    uint first_query = get_group_id(0) % plan.tiles * 64, kv_head = get_group_id(0) / plan.tiles;
    Query query = nth_query(q, mask, plan, first_query + MY_LINE, kv_head, stream);
    if (MY_TERM == 0) masks[MY_LINE] = query.mask;
    if (id < 2) seen_until[id] = 0;
    float4 sums[QUADS][4], top = NO_SCORE, weight = 0.0f;
#pragma unroll
    for (uint i = 0; i < QUADS * 4; i++) sums[i / 4][i % 4] = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint end = min((split + 1) * plan.split_tokens, k.ne[1]);
    for (uint start = split * plan.split_tokens; start < end; start += 64) {
        // Cells that no query sees are passed over. Turns alternate between two flags, which saves a barrier.
        bool visible = mask.address == 0;
        if (!visible) {
#pragma unroll
            for (uint n = 0; n < 4; n++) visible |= any(*GLOBAL(const uint2, MY_MASK(n)) != (uint2)HIDDEN);
        }
        if (visible) atomic_max(seen_until + start / 64 % 2, start + 64);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (seen_until[start / 64 % 2] <= start) continue;

        Rows keys = keys_at(k, start, kv_head, stream);
        float4 scores[4] = {(float4)0.0f, (float4)0.0f, (float4)0.0f, (float4)0.0f};
#pragma unroll 1
        for (uint term = 0; term < HEAD; term += TERMS) {
            stage(tiles, aligned8(query.values + (term + MY_TERM) * 4), cached8(keys, MY_LINE, term + MY_TERM));
            barrier(CLK_LOCAL_MEM_FENCE);
            multiply_tiles(tiles, MY_Y, MY_X, scores);
            barrier(CLK_LOCAL_MEM_FENCE);
        }

        float4 bias[4];
#pragma unroll
        for (uint n = 0; n < 4; n++)
            bias[n] = mask.address != 0 ? vloada_half4(0, GLOBAL(const half, MY_MASK(n))) : (float4)0.0f;
        scores[0] = scores_of(scores[0], ACROSS(bias, x), plan);
        scores[1] = scores_of(scores[1], ACROSS(bias, y), plan);
        scores[2] = scores_of(scores[2], ACROSS(bias, z), plan);
        scores[3] = scores_of(scores[3], ACROSS(bias, w), plan);
        shared[NOTE(MY_X)] = fmax(fmax(scores[0], scores[1]), fmax(scores[2], scores[3]));
        barrier(CLK_LOCAL_MEM_FENCE);

        float4 old_top = top;
        // Unrolled in full, this takes a head of 128 past 128 registers.
#pragma unroll 4
        for (uint x = 0; x < 16; x++) top = fmax(top, shared[NOTE(x)]);
        float4 fade = exp2(old_top - top);
        weight *= fade;
#pragma unroll
        for (uint i = 0; i < QUADS * 4; i++) sums[i / 4][i % 4] *= fade;
#pragma unroll
        for (uint c = 0; c < 4; c++) {
            float4 shares = exp2(scores[c] - top);
            weight += shares;
            tiles[TERM_AT(MY_X * 4 + c) + MY_Y] = shares;
        }

        Rows values = values_at(v, start, kv_head, stream);
#pragma unroll 1
        for (uint cell = 0; cell < 64; cell += BATCH) {
            float8 slice = cached8(values, cell + min(id / SLICES, (uint)BATCH - 1), id % SLICES * 8);
            barrier(CLK_LOCAL_MEM_FENCE);
            shared[2 * id] = slice.lo;
            shared[2 * id + 1] = slice.hi;
            barrier(CLK_LOCAL_MEM_FENCE);
            local const float4 *shares = tiles + TERM_AT(cell) + MY_Y;
#pragma unroll
            for (uint n = 0; n < BATCH; n++)
#pragma unroll
                for (uint i = 0; i < QUADS; i++)
                    add_products(shares[TERM_AT(n)], shared[n * (HEAD / 4) + i * 16 + MY_X], sums[i]);
        }
    }

    barrier(CLK_LOCAL_MEM_FENCE);
    shared[NOTE(MY_X)] = weight;
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 total = 0.0f;
    for (uint x = 0; x < 16; x++) total += shared[NOTE(x)];
#pragma unroll
    for (uint i = 0; i < QUADS; i++) {
        uint first = (i * 16 + MY_X) * 4;
        if (first >= HEAD) continue;
#define MY_QUERY(n) nth_query(q, mask, plan, first_query + MY_Y * 4 + n, kv_head, stream)
        finish4(plan, MY_QUERY(0), split, first, ACROSS(sums[i], x), top.x, total.x);
        finish4(plan, MY_QUERY(1), split, first, ACROSS(sums[i], y), top.y, total.y);
        finish4(plan, MY_QUERY(2), split, first, ACROSS(sums[i], z), top.z, total.z);
        finish4(plan, MY_QUERY(3), split, first, ACROSS(sums[i], w), top.w, total.w);
    }
}
