// What the matrix products share. Each computes out[column][row] = w[row] . x[column] + addend for
// one matrix of the batch, chosen by the third dimension of the launch.
#include "weights.cl"

// `w` may have fewer matrices than `x`, as keys have fewer heads than queries.
INLINE ulong weight_row(Tensor w, Tensor x, uint row) {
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
INLINE ulong input_column(Tensor x, uint column) {
    return matrix_of(x, x) + min(column, x.ne[1] - 1) * x.nb[1];
}

INLINE void put(Tensor out, Tensor addend, uint row, uint column, float value) {
    if (row >= out.ne[0] || column >= out.ne[1]) return;
    if (addend.address != 0) value += GLOBAL(const float, matrix_of(addend, out) + column * addend.nb[1])[row];
    GLOBAL(float, matrix_of(out, out) + column * out.nb[1])[row] = value;
}
