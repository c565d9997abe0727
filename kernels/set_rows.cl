// Scatters rows by index: how keys and values enter the cache, through its block table.
#include "runs.cl"

KERNEL(ITEMS) set_rows(Tensor from, Tensor indices, Tensor to) {
    uint4 at = my_run(from);
    if (at.w >= from.ne[3]) return;
    uint row = index_of(indices, at);
    if (row < to.ne[1]) store_run(to, (uint4)(at.x, row, at.zw), load_run(from, at, from.ne[0]));
}
