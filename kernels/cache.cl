// How attention reads keys and values. KEY_TYPE and VALUE_TYPE are ggml's numbers for their element types.
#include "weights.cl"

// One head's keys or values, from some cell to the end of its block.
typedef struct {
    ulong start; // 0 if the block has no memory, and so reads as zeros
    uint pitch;
    uint type;
} Rows;

INLINE Rows keys_at(Tensor k, uint cell, uint kv_head, uint stream) {
    Rows rows = {row_at(k, cell, kv_head, stream), k.nb[1], KEY_TYPE};
    return rows;
}

INLINE Rows values_at(Tensor v, uint cell, uint kv_head, uint stream) {
    Rows rows = {row_at(v, cell, kv_head, stream), v.nb[1], VALUE_TYPE};
    return rows;
}

// Elements k to k + 7 of the n-th of the rows.
INLINE float8 cached8(Rows rows, uint n, uint k) {
    return rows.start != 0 ? elements8(rows.type, rows.start + n * rows.pitch, k) : (float8)0.0f;
}

#if NVIDIA
// The same as halves, for the matrix units.
INLINE uint4 cached_halves(Rows rows, uint n, uint k) {
    return rows.start != 0 ? halves8(rows.type, rows.start + n * rows.pitch, k) : (uint4)0;
}
#endif
