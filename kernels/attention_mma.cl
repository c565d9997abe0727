// Attention for few queries on NVIDIA's matrix units. Each warp reads its cells straight into registers.
#include "warp_attention.cl"

KERNEL(128) attention_mma(Tensor q, Tensor k, Tensor v, Tensor mask, Plan plan) {
    uint task = get_global_id(0) / 32, tasks = plan.tiles * (HEAD / WIDTH), kv_head = task / tasks;
    if (kv_head >= k.ne[2]) return;
    Warp w;
    begin(&w, q, mask, plan, task % tasks, kv_head);
    uint cell = get_group_id(1) * plan.split_tokens, last = min(cell + plan.split_tokens, k.ne[1]);
    uint k_pitch = k.nb[1], v_pitch = v.nb[1];
    uint4 next_bias = mask_at(&w, cell);
    while (cell < last) {
        uint block_end = min((cell / BLOCK_TOKENS + 1) * BLOCK_TOKENS, last);
        ulong keys = row_at(k, cell + KEY_CELL, kv_head, get_group_id(2));
        ulong values = row_at(v, cell + 4 * T, kv_head, get_group_id(2));
        bool has_keys = keys != 0, has_values = values != 0;
        keys += 16 * T;
        values += 2 * w.first_element + 16 * G;
        for (; cell < block_end; cell += 16, keys += 16 * k_pitch, values += 16 * v_pitch) {
            uint4 bias = next_bias;
            if (cell + 16 < last) next_bias = mask_at(&w, cell + 16);
            if (!any_visible(bias)) continue;
            Cells cells;
#pragma unroll
            for (uint i = 0; i < HEAD / 16; i++)
                cells.keys[i % 2][i / 2] =
                    has_keys ? *GLOBAL(const uint4, keys + i % 2 * 2 * k_pitch + i / 2 * 64) : (uint4)0;
#pragma unroll
            for (uint i = 0; i < WIDTH / 16; i++)
                cells.values[i % 4][i / 4] =
                    has_values ? *GLOBAL(const uint4, values + i % 4 * v_pitch + i / 4 * 128) : (uint4)0;
            attend(&w, &cells, bias, plan);
        }
    }
    end(&w, plan);
}
