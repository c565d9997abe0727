// The matrix product for batches. A work-group computes 64 rows by 64 columns, 32 terms at a time from 17 KiB of
// local memory, while the next terms are on their way to registers. Each item keeps 4 by 4 sums.
#include "product.cl"
#include "tile.cl"

KERNEL(256) mul_mat_tiled(Tensor w, Tensor x, Tensor addend, Tensor out, Routes routes) {
    local float4 tiles[TWO_TILES];
    uint first_row = get_group_id(0) * 64, first_column = get_group_id(1) * 64, depth = x.ne[0];
    ulong row = weight_row(w, x, routes, first_row + MY_LINE), column = input_column(x, routes, first_column + MY_LINE);
    // No load is under a condition, so that it can be issued early. What comes from the wrong place is dropped.
    bool has_row = row != 0;
    row = has_row ? row : x.address;
    uint k = min(MY_TERM, depth - 8);
    float8 weights = weights8(row, k), inputs = aligned8(column + k * 4);
    float4 sums[4] = {(float4)0.0f, (float4)0.0f, (float4)0.0f, (float4)0.0f};
    for (uint start = 0, end = is_unused(routes) ? 1 : depth; start < end; start += TERMS) {
        bool is_inside = start + MY_TERM < depth;
        stage(tiles, is_inside && has_row ? weights : (float8)0.0f, is_inside ? inputs : (float8)0.0f);
        barrier(CLK_LOCAL_MEM_FENCE);
        k = min(start + TERMS + MY_TERM, depth - 8);
        inputs = aligned8(column + k * 4);
        weights = weights8(row, k);
        multiply_tiles(tiles, MY_X, MY_Y, sums);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    float results[16];
#pragma unroll
    for (uint c = 0; c < 4; c++) vstore4(sums[c], c, results);
#pragma unroll
    for (uint i = 0; i < 16; i++)
        put(out, addend, routes, first_row + MY_X * 4 + i % 4, first_column + MY_Y * 4 + i / 4, results[i]);
}
