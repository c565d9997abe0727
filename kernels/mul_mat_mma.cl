// The matrix product for batches on NVIDIA's matrix units. A warp computes 32 rows by 32 columns, and
// loads its fragments straight from memory: the four warps of a group share their columns in the cache.
#include "product.cl"

INLINE uint4 fragment(ulong row, uint k) {
#if TYPE == F16
    return *GLOBAL(const uint4, row + k * 2);
#else
    return pack8(weights8(row, k));
#endif
}

KERNEL(128) mul_mat_mma(Tensor w, Tensor x, Tensor addend, Tensor out) {
    uint g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    uint first_row = get_global_id(0) / 32 * 32, first_column = get_group_id(1) * 32;
    ulong rows[4], columns[4];
    float4 sums[2][4];
#pragma unroll
    for (uint i = 0; i < 4; i++) {
        rows[i] = weight_row(w, x, first_row + 8 * i + g);
        columns[i] = input_column(x, first_column + 8 * i + g);
        sums[0][i] = sums[1][i] = 0.0f;
    }
    for (uint start = 0; start < x.ne[0]; start += 32 * STEPS) {
        uint4 a[STEPS][4];
        float8 b[STEPS][4];
#pragma unroll
        for (uint s = 0; s < STEPS; s++) {
            uint k = start + 32 * s + 8 * t;
#pragma unroll
            for (uint i = 0; i < 4; i++) {
                a[s][i] = fragment(rows[i], k);
                b[s][i] = aligned8(columns[i] + k * 4);
            }
        }
#pragma unroll
        for (uint s = 0; s < STEPS; s++)
#pragma unroll
            for (uint i = 0; i < 4; i++) {
                uint4 column = pack8(b[s][i]);
                sums[0][i] = mma32(a[s][0], a[s][1], column, sums[0][i]);
                sums[1][i] = mma32(a[s][2], a[s][3], column, sums[1][i]);
            }
    }
#pragma unroll
    for (uint i = 0; i < 8; i++) {
        uint row = first_row + i / 4 * 16 + g, column = first_column + i % 4 * 8 + 2 * t;
        float4 sum = sums[i / 4][i % 4];
        put(out, addend, row, column, sum.x);
        put(out, addend, row, column + 1, sum.y);
        put(out, addend, row + 8, column, sum.z);
        put(out, addend, row + 8, column + 1, sum.w);
    }
}
