// Element-wise kernels give each work item a run of up to eight elements of one row.

// Where this item's run starts. Items past the end get a `w` of at least `t.ne[3]`.
INLINE uint4 my_run(Tensor t) {
    uint runs = (t.ne[0] + 7) / 8;
    uint id = get_global_id(0);
    uint4 at = nth_row(t, id / runs);
    at.x = id % runs * 8;
    return at;
}

INLINE float8 load_run(Tensor t, uint4 at, uint width) {
    ulong row = row_at(t, at.y, at.z, at.w);
    if (row == 0) return 0.0f;
    if (!t.is_half && t.nb[0] == 4 && at.x + 8 <= width) return vload8(0, GLOBAL(const float, row) + at.x);
    float run[8];
#pragma unroll
    for (uint i = 0; i < 8; i++) run[i] = at.x + i < width ? load(t, row, at.x + i) : 0.0f;
    return vload8(0, run);
}

INLINE void store_run(Tensor t, uint4 at, float8 values) {
    ulong row = row_at(t, at.y, at.z, at.w);
    if (row == 0) return;
    if (!t.is_half && t.nb[0] == 4 && at.x + 8 <= t.ne[0]) {
        vstore8(values, 0, GLOBAL(float, row) + at.x);
        return;
    }
    float run[8];
    vstore8(values, 0, run);
#pragma unroll
    for (uint i = 0; i < 8; i++)
        if (at.x + i < t.ne[0]) store(t, row, at.x + i, run[i]);
}
