// The matrix product for batches. A work-group of 256 computes 64 rows by 64 columns, 32 terms at a
// time from 17 KiB of local memory, and each item keeps 4 by 4 sums.
#include "product.cl"

#define PITCH 17 // float4s between terms: one more than a tile's width, to spread the banks

INLINE void stage(local float4 *tile, uint term, uint line, float8 values) {
    float terms[8];
    vstore8(values, 0, terms);
#pragma unroll
    for (uint i = 0; i < 8; i++) ((local float *)(tile + (term + i) * PITCH))[line] = terms[i];
}

KERNEL(256) mul_mat_tiled(Tensor w, Tensor x, Tensor addend, Tensor out) {
    local float4 weights[32 * PITCH], inputs[32 * PITCH];
    uint id = get_local_id(0), line = id / 4, term = id % 4 * 8;
    uint first_row = get_group_id(0) * 64, first_column = get_group_id(1) * 64;
    ulong row = weight_row(w, x, first_row + line), column = input_column(x, first_column + line);
    float4 sums[4] = {(float4)0.0f, (float4)0.0f, (float4)0.0f, (float4)0.0f};
    for (uint start = 0; start < x.ne[0]; start += 32) {
        uint k = start + term;
        stage(weights, term, line, k < x.ne[0] && row != 0 ? weights8(row, k) : (float8)0.0f);
        stage(inputs, term, line, k < x.ne[0] ? aligned8(column + k * 4) : (float8)0.0f);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint i = 0; i < 32; i++) {
            float4 a = weights[i * PITCH + id % 16], b = inputs[i * PITCH + id / 16];
            sums[0] = fma(a, (float4)b.x, sums[0]);
            sums[1] = fma(a, (float4)b.y, sums[1]);
            sums[2] = fma(a, (float4)b.z, sums[2]);
            sums[3] = fma(a, (float4)b.w, sums[3]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    float results[16];
#pragma unroll
    for (uint c = 0; c < 4; c++) vstore4(sums[c], c, results);
    for (uint i = 0; i < 16; i++)
        put(out, addend, first_row + id % 16 * 4 + i % 4, first_column + id / 16 * 4 + i / 4, results[i]);
}
