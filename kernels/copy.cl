// Copies between tensors of one shape, with any strides, in F32 or F16.
#include "runs.cl"

KERNEL(ITEMS) copy(Tensor from, Tensor to) {
    uint4 at = my_run(from);
    if (at.w < from.ne[3]) store_run(to, at, load_run(from, at, from.ne[0]));
}
