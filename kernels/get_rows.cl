// Gathers rows by index.
#include "runs.cl"

KERNEL(ITEMS) get_rows(Tensor from, Tensor indices, Tensor out) {
    uint4 at = my_run(out);
    if (at.w >= out.ne[3]) return;
    uint row = *GLOBAL(const uint, row_at(indices, at.z, at.w, 0) + at.y * indices.nb[0]);
    store_run(out, at, row < from.ne[1] ? load_run(from, (uint4)(at.x, row, at.zw), out.ne[0]) : (float8)NAN);
}
