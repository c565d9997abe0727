// What the tiled kernels share: a work-group of 256 multiplies two tiles of 64 lines in local memory. A tile lies
// term by term, so that an item reads one term of four lines at once.

#define TERMS 32u // in one tile

// Where a term starts, in float4s. The gaps put the terms that neighbouring items store in different banks.
#define TERM_AT(term) ((term) * 16 + (term) / 4)
#define TWO_TILES TERM_AT(2 * TERMS)

// Which eight terms of which line this item brings to each tile.
#define MY_LINE ((uint)get_local_id(0) / 4)
#define MY_TERM ((uint)get_local_id(0) % 4 * 8)

// This item's place in a grid of 16 by 16. Four neighbours make a square, so that each read serves two of them.
#define MY_X ((uint)get_local_id(0) / 2 % 16)
#define MY_Y ((uint)get_local_id(0) / 32 * 2 + (uint)get_local_id(0) % 2)

INLINE void stage4(local float4 *term, float4 values) {
    local float *to = (local float *)term + MY_LINE;
    to[0] = values.x;
    to[64] = values.y;
    to[128] = values.z;
    to[192] = values.w;
}

// Stores this item's part of both tiles.
INLINE void stage(local float4 *tiles, float8 first, float8 second) {
    local float4 *mine = tiles + TERM_AT(MY_TERM);
    stage4(mine, first.lo);
    stage4(mine + TERM_AT(4), first.hi);
    stage4(mine + TERM_AT(TERMS), second.lo);
    stage4(mine + TERM_AT(TERMS + 4), second.hi);
}

// Adds `a` times each element of `b` to one of four sums.
INLINE void add_products(float4 a, float4 b, float4 *sums) {
    sums[0] = fma(a, (float4)b.x, sums[0]);
    sums[1] = fma(a, (float4)b.y, sums[1]);
    sums[2] = fma(a, (float4)b.z, sums[2]);
    sums[3] = fma(a, (float4)b.w, sums[3]);
}

// The same over all terms, for four lines of each tile: from 4 * `first` and from 4 * `second`.
INLINE void multiply_tiles(local const float4 *tiles, uint first, uint second, float4 *sums) {
#pragma unroll
    for (uint term = 0; term < TERMS; term++)
        add_products(tiles[TERM_AT(term) + first], tiles[TERM_AT(TERMS + term) + second], sums);
}
