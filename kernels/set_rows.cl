// Scatters rows by index: how keys and values enter the cache, through its block table.
#include "runs.cl"

KERNEL(ITEMS) set_rows(Tensor from, Tensor indices, Tensor to) {
    uint4 at = my_run(from);
    if (at.w >= from.ne[3]) return;
    // The low word serves for 32-bit and 64-bit indices alike.
    ulong list = row_at(indices, at.z % indices.ne[1], at.w % indices.ne[2], 0);
    uint row = *GLOBAL(const uint, list + at.y * indices.nb[0]);
    if (row < to.ne[1]) store_run(to, (uint4)(at.x, row, at.zw), load_run(from, at, from.ne[0]));
}
