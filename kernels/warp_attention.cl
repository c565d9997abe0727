// Flash attention on NVIDIA's matrix units, for one warp: 16 queries against 16 cells at a time. The order
// of terms in `mma` is chosen so that a lane's fragments are whole 16-byte pieces of the cache's rows.
#include "cache.cl"
#include "queries.cl"

// Elements of a value that one warp sums. Two warps share a head of 256, for want of registers.
#define WIDTH (HEAD % 128 == 0 ? 128 : 64)

#define G ((uint)get_local_id(0) % 32 / 4)
#define T ((uint)get_local_id(0) % 4)

// Of 16 cells, a lane has the keys of this one and of the second after it, so that lane T gets the scores
// of cells 4T to 4T + 3. Those four are also the cells whose values it has.
#define KEY_CELL (G / 2 * 4 + G % 2)

typedef struct {
    uint4 keys[2][HEAD / 32];    // pieces T, T + 4, ... of the two rows
    uint4 values[4][WIDTH / 64]; // pieces G, G + 8, ... of the four rows, from `first_element` on
} Cells;

typedef struct {
    Query upper, lower;
    uint first_element;
    uint4 q_upper[HEAD / 32], q_lower[HEAD / 32];
    float4 sums[WIDTH / 8];
    float2 top, weight;
} Warp;

// `task` counts the warps of one KV head.
INLINE void begin(Warp *w, Tensor q, Tensor mask, Plan plan, uint task, uint kv_head) {
    uint first_query = task / (HEAD / WIDTH) * 16 + G;
    w->first_element = task % (HEAD / WIDTH) * WIDTH;
    w->upper = nth_query(q, mask, plan, first_query, kv_head, get_group_id(2));
    w->lower = nth_query(q, mask, plan, first_query + 8, kv_head, get_group_id(2));
#pragma unroll
    for (uint c = 0; c < HEAD / 32; c++) {
        w->q_upper[c] = pack8(aligned8(w->upper.values + (32 * c + 8 * T) * 4));
        w->q_lower[c] = pack8(aligned8(w->lower.values + (32 * c + 8 * T) * 4));
    }
#pragma unroll
    for (uint i = 0; i < WIDTH / 8; i++) w->sums[i] = 0.0f;
    w->top = NO_SCORE;
    w->weight = 0.0f;
}

// This lane's part of the mask of the 16 cells from `cell` on.
INLINE uint4 mask_at(const Warp *w, uint cell) {
    if (w->upper.mask == 0) return 0;
    uint offset = (cell + 4 * T) * 2;
    return (uint4)(*GLOBAL(const uint2, w->upper.mask + offset), *GLOBAL(const uint2, w->lower.mask + offset));
}

INLINE bool any_visible(uint4 bias) {
    return any_lane(bias.x != HIDDEN || bias.y != HIDDEN || bias.z != HIDDEN || bias.w != HIDDEN);
}

INLINE float largest(float4 v) {
    return fmax(fmax(v.x, v.y), fmax(v.z, v.w));
}

// Over the four lanes that share a query.
INLINE float row_top(float top) {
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

INLINE void attend(Warp *w, const Cells *cells, uint4 bias, Plan plan) {
    float4 early = 0.0f, late = 0.0f;
#pragma unroll
    for (uint c = 0; c < HEAD / 32; c++) {
        early = mma32(w->q_upper[c], w->q_lower[c], cells->keys[0][c], early);
        late = mma32(w->q_upper[c], w->q_lower[c], cells->keys[1][c], late);
    }
    float4 a = scores_of((float4)(early.xy, late.xy), (float4)(unpack2(bias.x), unpack2(bias.y)), plan);
    float4 b = scores_of((float4)(early.zw, late.zw), (float4)(unpack2(bias.z), unpack2(bias.w)), plan);
    float2 top = fmax((float2)(largest(a), largest(b)), w->top);
    if (any_lane(top.x != w->top.x || top.y != w->top.y)) {
        top = (float2)(row_top(top.x), row_top(top.y));
        float2 fade = native_exp2(w->top - top);
        w->weight *= fade;
#pragma unroll
        for (uint i = 0; i < WIDTH / 8; i++) w->sums[i] *= fade.xxyy;
        w->top = top;
    }
    a = native_exp2(a - w->top.x);
    b = native_exp2(b - w->top.y);
    w->weight += (float2)((a.x + a.y) + (a.z + a.w), (b.x + b.y) + (b.z + b.w));
    uint2 upper = (uint2)(pack2(a.xy), pack2(a.zw)), lower = (uint2)(pack2(b.xy), pack2(b.zw));
    // Column g of product i is element 64 * (i / 8) + 8g + i % 8.
#pragma unroll
    for (uint i = 0; i < WIDTH / 8; i++) {
#define WORD(cell) word(cells->values[cell][i / 8], i % 8 / 2)
        uint2 column = (uint2)(interleave(WORD(0), WORD(1), i % 2), interleave(WORD(2), WORD(3), i % 2));
        w->sums[i] = mma(upper, lower, column, w->sums[i]);
    }
}

INLINE void end(const Warp *w, Plan plan) {
    float2 weight = (float2)(row_sum(w->weight.x), row_sum(w->weight.y));
#pragma unroll
    for (uint c = 0; c < WIDTH / 64; c++) {
        const float4 *s = w->sums + 8 * c;
        uint first = w->first_element + 64 * c + 16 * T, split = get_group_id(1);
#define EIGHT(f) (float8)(s[0].f, s[1].f, s[2].f, s[3].f, s[4].f, s[5].f, s[6].f, s[7].f)
        finish(plan, w->upper, split, first, EIGHT(x), w->top.x, weight.x);
        finish(plan, w->upper, split, first + 8, EIGHT(y), w->top.x, weight.x);
        finish(plan, w->lower, split, first, EIGHT(z), w->top.y, weight.y);
        finish(plan, w->lower, split, first + 8, EIGHT(w), w->top.y, weight.y);
    }
}
