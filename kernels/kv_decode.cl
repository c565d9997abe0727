// Decodes Q8 or Q4 blocks into the cache. An item makes eight elements; the second dimension is the block.
#include "kv_layout.cl"

KERNEL(64) kv_decode(Layout layout, ulong destinations, ulong blocks, uint encoded_bytes) {
    uint element = get_global_id(0) * 8;
    ulong encoded = blocks + get_group_id(1) * encoded_bytes, codes = codes_of(layout, encoded, element);
    uint8 steps;
    if (layout.bits == 8) steps = convert_uint8(*GLOBAL(const uchar8, codes));
    else steps = ((uint8)*GLOBAL(const uint, codes) >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28)) & 15u;
    float8 values = fma(convert_float8(steps), numbers_for(layout, encoded, element),
                        numbers_for(layout, bases_of(layout, encoded), element));
    ulong to = GLOBAL(const ulong, destinations)[get_group_id(1)] + element * 2;
#if NVIDIA
    *GLOBAL(uint4, to) = pack8(values);
#else
    vstorea_half8_rte(values, 0, GLOBAL(half, to));
#endif
}
