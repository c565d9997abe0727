// Copies quantised rows to a tensor of the same shape, in F32 or F16.
#include "runs.cl"
#include "weights.cl"

KERNEL(64) dequantise(Tensor from, Tensor to) {
    uint4 at = my_run(from);
    if (at.w >= from.ne[3]) return;
    ulong row = row_at(from, at.y, at.z, at.w);
    store_run(to, at, row != 0 ? weights8(row, at.x) : (float8)0.0f);
}
