// out = x / rms(x), times `weight` and plus `addend` if there are such. One work-group to a row.
#include "team.cl"

KERNEL(TEAM) rms_norm(Tensor x, Tensor weight, Tensor addend, Tensor out, float epsilon) {
    local float shared[TEAM];
    uint4 at = nth_row(x, get_group_id(0));
    ulong from = row_at(x, at.y, at.z, at.w), to = row_at(out, at.y, at.z, at.w);
    ulong weights = row_at(weight, at.y, at.z, at.w), addends = row_at(addend, at.y, at.z, at.w);
    float scale = rms_scale(x, from, epsilon, shared);
    // Four loads before the first store: the compiler cannot know that they do not overlap.
    for (uint first = get_local_id(0); first < x.ne[0]; first += 4 * TEAM) {
        float values[4];
#pragma unroll
        for (uint n = 0; n < 4; n++) {
            uint i = first + n * TEAM;
            if (i >= x.ne[0]) continue;
            values[n] = GLOBAL(const float, from)[i] * scale;
            if (weights != 0) values[n] *= GLOBAL(const float, weights)[i];
            if (addends != 0) values[n] += GLOBAL(const float, addends)[i];
        }
#pragma unroll
        for (uint n = 0; n < 4; n++)
            if (first + n * TEAM < x.ne[0]) GLOBAL(float, to)[first + n * TEAM] = values[n];
    }
}
