// The matrix product for batches on NVIDIA's matrix units. A work-group computes 64 rows by 64 columns,
// TERMS terms at a time from halves in local memory, while the next terms are on their way to registers.
// Inputs are rounded to halves, so one beyond 65504 becomes infinite.
#include "product.cl"

#define PIECES (TERMS / 8)       // of eight halves, in a line of a tile
#define PITCH (PIECES | 4)       // puts two neighbouring lines in different banks
#define LINES (256 / PIECES)     // that the work-group loads at once
#define LOADS (64 / LINES)

KERNEL(256) mul_mat_mma(Tensor w, Tensor x, Tensor addend, Tensor out, Routes routes) {
    local uint4 weights[64 * PITCH], inputs[64 * PITCH];
    if (is_unused(routes)) return;
    uint id = get_local_id(0), line = id / PIECES, piece = id % PIECES;
    uint first_row = get_group_id(0) * 64, first_column = get_group_id(1) * 64;
    // A warp has 32 rows by 16 columns.
    uint g = id % 32 / 4, t = id % 4, my_row = id / 32 % 2 * 32 + g, my_column = id / 64 * 16;

    ulong rows[LOADS], columns[LOADS];
    uint4 a[LOADS];
    float8 b[LOADS];
#pragma unroll
    for (uint i = 0; i < LOADS; i++) {
        rows[i] = weight_row(w, x, routes, first_row + line + i * LINES);
        columns[i] = input_column(x, routes, first_column + line + i * LINES);
        b[i] = aligned8(columns[i] + piece * 32);
        a[i] = halves8(TYPE, rows[i], piece * 8);
    }
    float4 sums[4] = {(float4)0.0f, (float4)0.0f, (float4)0.0f, (float4)0.0f};
    for (uint k = piece * 8 + TERMS; k < x.ne[0] + TERMS; k += TERMS) {
#pragma unroll
        for (uint i = 0; i < LOADS; i++) {
            weights[(line + i * LINES) * PITCH + piece] = a[i];
            inputs[(line + i * LINES) * PITCH + piece] = pack8(b[i]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k < x.ne[0]) {
#pragma unroll
            for (uint i = 0; i < LOADS; i++) b[i] = aligned8(columns[i] + k * 4);
#pragma unroll
            for (uint i = 0; i < LOADS; i++) a[i] = halves8(TYPE, rows[i], k);
        }
#pragma unroll
        for (uint p = 0; p < PIECES; p += 4)
#pragma unroll
            for (uint i = 0; i < 4; i++) {
                uint upper = (my_row + i / 2 * 16) * PITCH + p + t;
                sums[i] = mma32(weights[upper], weights[upper + 8 * PITCH],
                                inputs[(my_column + i % 2 * 8 + g) * PITCH + p + t], sums[i]);
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#pragma unroll
    for (uint i = 0; i < 4; i++) {
        uint row = first_row + my_row + i / 2 * 16, column = first_column + my_column + i % 2 * 8 + 2 * t;
        put(out, addend, routes, row, column, sums[i].x);
        put(out, addend, routes, row, column + 1, sums[i].y);
        put(out, addend, routes, row + 8, column, sums[i].z);
        put(out, addend, routes, row + 8, column + 1, sums[i].w);
    }
}
