// How attention reads keys and values. KEY_TYPE and VALUE_TYPE are ggml's numbers for their element types.
//
// Unless KEY_BITS or VALUE_BITS is 0, some blocks are compact: in the pager's format of that many bits, and with an odd
// address in the table. Their elements are rounded to F16 as they are read, to the bits of a decoded block.
#include "kv_layout.cl"

#define ABSENT 0 // the block has no memory, and reads as zeros
#define PLAIN 1
#define COMPACT 2

// One head's keys or values, from some cell to the end of its block.
typedef struct {
    uint form;
    uint type;
    uint pitch;
    ulong start; // of the first row, or of a compact block
    Layout layout;
    uint row, column; // of the first element, in a compact block
} Rows;

INLINE Rows rows_at(Tensor t, uint cell, uint kv_head, uint stream, uint type, uint bits, uint down) {
    Rows rows = {PLAIN, type, t.nb[1], 0, {0, 0, down, bits}, cell % BLOCK_TOKENS, 0};
    if (bits == 0) {
        rows.start = row_at(t, cell, kv_head, stream);
        if (rows.start == 0) rows.form = ABSENT;
        return rows;
    }
    ulong offset = t.address + cell * t.nb[1] + kv_head * t.nb[2] + stream * t.nb[3], index = offset / t.block;
    ulong entry = GLOBAL(const ulong, t.table)[index];
    uint within = offset - index * t.block, columns = t.block / (2 * BLOCK_TOKENS);
    rows.form = entry == 0 ? ABSENT : entry % 2 == 0 ? PLAIN : COMPACT;
    rows.start = entry % 2 == 0 ? entry + within : entry - 1;
    rows.column = within / 2 - rows.row * columns;
    rows.layout.columns = columns;
    rows.layout.groups = down ? BLOCK_TOKENS / GROUP * columns : BLOCK_TOKENS * ((columns + GROUP - 1) / GROUP);
    return rows;
}

INLINE Rows keys_at(Tensor k, uint cell, uint kv_head, uint stream) {
    return rows_at(k, cell, kv_head, stream, KEY_TYPE, KEY_BITS, KEYS_RUN_DOWN);
}

INLINE Rows values_at(Tensor v, uint cell, uint kv_head, uint stream) {
    return rows_at(v, cell, kv_head, stream, VALUE_TYPE, VALUE_BITS, VALUES_RUN_DOWN);
}

// Runs `reads` in a copy for each form, so that no branch comes between one load and the next.
#define BY_FORM(rows, reads)                                    \
    if ((rows).layout.bits != 0 && (rows).form == COMPACT) {    \
        (rows).form = COMPACT, reads;                           \
    } else if ((rows).form == PLAIN) {                          \
        (rows).form = PLAIN, reads;                             \
    } else {                                                    \
        (rows).form = ABSENT, reads;                            \
    }

INLINE bool is_compact(Rows rows) {
    return rows.layout.bits != 0 && rows.form == COMPACT;
}

// Elements k to k + 7 of the n-th of the rows.
INLINE float8 cached8(Rows rows, uint n, uint k) {
    if (is_compact(rows)) {
        ushort8 halves;
        vstorea_half8_rte(decoded8(rows.layout, rows.start, rows.row + n, rows.column + k), 0, (half *)&halves);
        return vloada_half8(0, (half *)&halves);
    }
    return rows.form == PLAIN ? elements8(rows.type, rows.start + n * rows.pitch, k) : (float8)0.0f;
}

#if NVIDIA
// The same as halves, for the matrix units.
INLINE uint4 cached_halves(Rows rows, uint n, uint k) {
    if (is_compact(rows)) return pack8(decoded8(rows.layout, rows.start, rows.row + n, rows.column + k));
    return rows.form == PLAIN ? halves8(rows.type, rows.start + n * rows.pitch, k) : (uint4)0;
}
#endif
