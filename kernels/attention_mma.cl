// Attention for few queries on NVIDIA's matrix units. Each warp reads its cells straight into registers.
#include "warp_attention.cl"

INLINE void read_keys(Cells *cells, Rows keys, uint n) {
#pragma unroll
    for (uint i = 0; i < HEAD / 16; i++)
        cells->keys[i % 2][i / 2] = cached_halves(keys, n + i % 2 * 2, 8 * T + i / 2 * 32);
}

INLINE void read_values(Cells *cells, Rows values, uint n, uint first_element) {
#pragma unroll
    for (uint i = 0; i < WIDTH / 16; i++)
        cells->values[i % 4][i / 4] = cached_halves(values, n + i % 4, first_element + 8 * G + i / 4 * 64);
}

KERNEL(128) attention_mma(Tensor q, Tensor k, Tensor v, Tensor mask, Plan plan) {
    uint task = get_global_id(0) / 32, tasks = plan.tiles * (HEAD / WIDTH), kv_head = task / tasks;
    if (kv_head >= k.ne[2]) return;
    Warp w;
    begin(&w, q, mask, plan, task % tasks, kv_head);
    uint cell = get_group_id(1) * plan.split_tokens, last = min(cell + plan.split_tokens, k.ne[1]);
    uint4 next_bias = mask_at(&w, cell);
    while (cell < last) {
        uint block_end = min((cell / BLOCK_TOKENS + 1) * BLOCK_TOKENS, last);
        Rows keys = keys_at(k, cell + KEY_CELL, kv_head, get_group_id(2));
        Rows values = values_at(v, cell + 4 * T, kv_head, get_group_id(2));
        for (uint n = 0; cell < block_end; cell += 16, n += 16) {
            uint4 bias = next_bias;
            if (cell + 16 < last) next_bias = mask_at(&w, cell + 16);
            if (!any_visible(bias)) continue;
            Cells cells;
            BY_FORM(keys, read_keys(&cells, keys, n))
            BY_FORM(values, read_values(&cells, values, n, w.first_element))
            attend(&w, &cells, bias, plan);
        }
    }
    end(&w, plan);
}
