// The matrix product for one token or a few: a team reads a row of weights once for COLUMNS columns.
// With GATED, the result is multiplied by f(gate . x), which is a whole gated unit in one launch.
#include "product.cl"
#include "team.cl"
#include "activation.cl"

INLINE void partial_dots(ulong row, Tensor x, Routes routes, float *totals) {
    Dot sums[COLUMNS];
    ulong columns[COLUMNS];
#pragma unroll
    for (uint c = 0; c < COLUMNS; c++) {
        sums[c] = 0.0f;
        columns[c] = input_column(x, routes, get_group_id(1) * COLUMNS + c);
    }
    uint width = row != 0 ? x.ne[0] : 0;
#if COLUMNS == 1
#pragma unroll 4
#endif
    for (uint k = get_local_id(0) % TEAM * 8; k < width; k += TEAM * 8) {
        float8 weights = weights8(row, k);
#pragma unroll
        for (uint c = 0; c < COLUMNS; c++) sums[c] = dot_add(weights, aligned8(columns[c] + k * 4), sums[c]);
    }
#pragma unroll
    for (uint c = 0; c < COLUMNS; c++) totals[c] = dot_total(sums[c]);
}

// Leaves the team's sums with its first item.
INLINE void gather(float *totals, local float *shared) {
#if NVIDIA
#pragma unroll
    for (uint c = 0; c < COLUMNS; c++) totals[c] = team_reduce(totals[c], false, shared);
#elif TEAM > 1
    uint id = get_local_id(0);
    for (uint c = 0; c < COLUMNS; c++) shared[c * ITEMS + id] = totals[c];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id % TEAM == 0)
        for (uint c = 0; c < COLUMNS; c++)
            for (uint i = 1; i < TEAM; i++) totals[c] += shared[c * ITEMS + id + i];
#endif
}

KERNEL(ITEMS) mul_mat_vec(Tensor w, Tensor x, Tensor addend, Tensor out, Routes routes, Tensor gate, uint function) {
    local float shared[(1 + GATED) * COLUMNS * ITEMS];
    uint row = get_global_id(0) / TEAM;
    float totals[COLUMNS];
    partial_dots(weight_row(w, x, routes, row), x, routes, totals);
#if GATED
    float gates[8] = {0.0f};
    partial_dots(weight_row(gate, x, routes, row), x, routes, gates);
    gather(gates, shared + COLUMNS * ITEMS);
#endif
    gather(totals, shared);
    if (get_local_id(0) % TEAM != 0) return;
#if GATED
    vstore8(activate(vload8(0, gates), function), 0, gates);
#pragma unroll
    for (uint c = 0; c < COLUMNS; c++) totals[c] *= gates[c];
#endif
#pragma unroll
    for (uint c = 0; c < COLUMNS; c++) put(out, addend, routes, row, get_group_id(1) * COLUMNS + c, totals[c]);
}
