// Writes F32 rows as Q8_0 or Q4_0: to the rows that `indices` names, or else to their own. An item to 32 elements,
// which share a step.
#include "weights.cl"

// The element that is furthest from zero, or the first of those.
INLINE float peak_of(global const float *x) {
    float peak = 0.0f;
    for (uint i = 0; i < 32; i++) peak = fabs(x[i]) > fabs(peak) ? x[i] : peak;
    return peak;
}

KERNEL(64) quantise(Tensor from, Tensor indices, Tensor to) {
    uint groups = from.ne[0] / 32, group = get_global_id(0) % groups;
    uint4 at = nth_row(from, get_global_id(0) / groups);
    if (at.w >= from.ne[3]) return;
    uint row = indices.address != 0 ? index_of(indices, at) : at.y;
    ulong source = row_at(from, at.y, at.z, at.w), target = row < to.ne[1] ? row_at(to, row, at.z, at.w) : 0;
    if (source == 0 || target == 0) return;
    global const float *x = GLOBAL(const float, source) + group * 32;
    target += group * (TYPE == Q8_0 ? 34 : 18);
    global uchar *codes = GLOBAL(uchar, target + 2);
    // Q4_0 gives the peak the code -8, whatever its sign, since that has no opposite.
    float peak = peak_of(x), step = TYPE == Q8_0 ? fabs(peak) / 127.0f : peak * -0.125f;
    float per_step = step != 0.0f ? 1.0f / step : 0.0f;
    vstore_half_rte(step, 0, GLOBAL(half, target));
#if TYPE == Q8_0
    for (uint i = 0; i < 4; i++) vstore8(as_uchar8(convert_char8_sat(rint(vload8(i, x) * per_step))), i, codes);
#else
    uchar16 low = convert_uchar16_sat(fmin(vload16(0, x) * per_step + 8.5f, 15.0f));
    uchar16 high = convert_uchar16_sat(fmin(vload16(1, x) * per_step + 8.5f, 15.0f));
    vstore16(low | high << (uchar16)4, 0, codes);
#endif
}
