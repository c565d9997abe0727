// What the matrix products share. Each computes out[column][row] = w[row] . x[column] + addend for one matrix of the
// batch, chosen by the third dimension of the launch. A work-group has COLUMNS columns.
//
// With ROUTED, `w` has a matrix for each expert, and a column is a pick: one of the experts that a token uses.
// The columns of a work-group have all picked the same one.
#include "weights.cl"
#include "routes.cl"

#if ROUTED

INLINE uint pick_in(Routes routes, uint column) {
    return COLUMNS == 1 ? column : GLOBAL(const uint, routes.sorted)[column];
}

INLINE uint first_pick(Routes routes) {
    return pick_in(routes, get_group_id(1) * COLUMNS);
}

// PoCL can hang on a return before a barrier, so an unused work-group goes on, with no weights.
INLINE bool is_unused(Routes routes) {
    return first_pick(routes) == NO_PICK;
}

INLINE ulong weight_row(Tensor w, Tensor x, Routes routes, uint row) {
    return is_unused(routes) ? 0 : row_at(w, min(row, w.ne[1] - 1), expert_of(routes, first_pick(routes)), 0);
}

// Columns without a pick read the last one's, and `put` drops their results.
INLINE ulong input_column(Tensor x, Routes routes, uint column) {
    uint pick = min(pick_in(routes, column), routes.picks - 1);
    return x.address + pick % routes.used * x.nb[1] + pick / routes.used * x.nb[2];
}

INLINE void put(Tensor out, Tensor addend, Routes routes, uint row, uint column, float value) {
    uint pick = pick_in(routes, column);
    if (row < out.ne[0] && pick != NO_PICK) GLOBAL(float, out.address)[pick * out.ne[0] + row] = value;
}

#else

INLINE bool is_unused(Routes routes) {
    return false;
}

// `w` may have fewer matrices than `x`, as keys have fewer heads than queries.
INLINE ulong weight_row(Tensor w, Tensor x, Routes routes, uint row) {
    uint batch = get_group_id(2), i2 = 0, i3 = 0;
    if (batch != 0) {
        i2 = batch % x.ne[2] / (x.ne[2] / w.ne[2]);
        i3 = batch / x.ne[2] / (x.ne[3] / w.ne[3]);
    }
    return row_at(w, min(row, w.ne[1] - 1), i2, i3);
}

// Where this launch's matrix starts in `t`, which is shaped like `x` or broadcasts to it.
INLINE ulong matrix_of(Tensor t, Tensor x) {
    uint batch = get_group_id(2);
    return batch == 0 ? t.address : t.address + batch % x.ne[2] * t.nb[2] + batch / x.ne[2] * t.nb[3];
}

// Columns past the edge read the last one, and `put` drops their results.
INLINE ulong input_column(Tensor x, Routes routes, uint column) {
    return matrix_of(x, x) + min(column, x.ne[1] - 1) * x.nb[1];
}

INLINE void put(Tensor out, Tensor addend, Routes routes, uint row, uint column, float value) {
    if (row >= out.ne[0] || column >= out.ne[1]) return;
    if (addend.address != 0) value += GLOBAL(const float, matrix_of(addend, out) + column * addend.nb[1])[row];
    GLOBAL(float, matrix_of(out, out) + column * out.nb[1])[row] = value;
}

#endif
