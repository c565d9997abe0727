// The Q8 and Q4 formats of KV blocks, as src/codec/quant.rs defines them: steps, bases, then codes.
#include "weights.cl"

#define GROUP 64u

// Mirrors `Layout` on the host. A block has BLOCK_TOKENS rows.
typedef struct {
    uint columns;
    uint groups;
    uint down; // groups run down the columns, and not along the rows
    uint bits;
} Layout;

// The steps or the bases of the eight elements from `column` on.
INLINE float8 numbers_for(Layout layout, ulong numbers, uint row, uint column) {
    if (layout.down) return elements8(F16, numbers, row / GROUP * layout.columns + column);
    return half_at(numbers + 2 * (row * ((layout.columns + GROUP - 1) / GROUP) + column / GROUP));
}

INLINE ulong bases_of(Layout layout, ulong encoded) {
    return encoded + 2 * layout.groups;
}

INLINE ulong codes_of(Layout layout, ulong encoded, uint element) {
    return encoded + 4 * layout.groups + element / 8 * layout.bits;
}

// The eight elements from `column` on, before they are rounded to F16.
INLINE float8 decoded8(Layout layout, ulong encoded, uint row, uint column) {
    ulong codes = codes_of(layout, encoded, row * layout.columns + column);
    uint8 steps;
    if (layout.bits == 8) steps = convert_uint8(as_uchar8(*GLOBAL(const uint2, codes)));
    else steps = ((uint8)*GLOBAL(const uint, codes) >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28)) & 15u;
    return fma(convert_float8(steps), numbers_for(layout, encoded, row, column),
               numbers_for(layout, bases_of(layout, encoded), row, column));
}
