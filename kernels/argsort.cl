// The order of each row's elements, for rows as short as a router's. An item counts those that come before its own.

// Integers in the order of the floats. NaNs have places too, so the result is always a permutation.
INLINE int ordinal(ulong row, uint i, uint descending) {
    int bits = GLOBAL(const int, row)[i], rising = bits < 0 ? bits ^ INT_MAX : bits;
    return descending ? ~rising : rising;
}

KERNEL(64) argsort(Tensor x, Tensor out, uint descending) {
    uint mine = get_global_id(0) % x.ne[0], place = 0;
    uint4 at = nth_row(x, get_global_id(0) / x.ne[0]);
    if (at.w >= x.ne[3]) return;
    ulong row = row_at(x, at.y, at.z, at.w);
    int own = ordinal(row, mine, descending);
    for (uint i = 0; i < x.ne[0]; i++) {
        int other = ordinal(row, i, descending);
        place += other < own || (other == own && i < mine);
    }
    GLOBAL(uint, row_at(out, at.y, at.z, at.w))[place] = mine;
}
