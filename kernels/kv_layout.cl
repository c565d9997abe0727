// The Q8 and Q4 formats of KV blocks, as src/codec/quant.rs defines them: steps, bases, then codes.

#define GROUP 64u

// Mirrors `Layout` on the host. A block has BLOCK_TOKENS rows.
typedef struct {
    uint columns;
    uint groups;
    uint down; // groups run down the columns, and not along the rows
    uint bits;
} Layout;

// The steps or the bases of the eight elements from `element` on.
INLINE float8 numbers_for(Layout layout, ulong numbers, uint element) {
    uint row = element / layout.columns, column = element % layout.columns;
    global const half *all = GLOBAL(const half, numbers);
    if (layout.down) return vloada_half8(0, all + row / GROUP * layout.columns + column);
    return vload_half(row * ((layout.columns + GROUP - 1) / GROUP) + column / GROUP, all);
}

INLINE ulong bases_of(Layout layout, ulong encoded) {
    return encoded + 2 * layout.groups;
}

INLINE ulong codes_of(Layout layout, ulong encoded, uint element) {
    return encoded + 4 * layout.groups + element / 8 * layout.bits;
}
