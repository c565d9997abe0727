// softmax(x * scale + mask), one work-group to a row. Used only where flash attention is off.
#include "team.cl"

INLINE float score(ulong row, Tensor mask, ulong mask_row, uint i, float scale) {
    return fma(GLOBAL(const float, row)[i], scale, mask_row != 0 ? load(mask, mask_row, i) : 0.0f);
}

KERNEL(TEAM) soft_max(Tensor x, Tensor mask, Tensor out, float scale) {
    local float shared[TEAM];
    uint4 at = nth_row(x, get_group_id(0));
    ulong from = row_at(x, at.y, at.z, at.w), mask_row = row_at(mask, at.y, at.z % mask.ne[2], at.w % mask.ne[3]);
    global float *to = GLOBAL(float, row_at(out, at.y, at.z, at.w));
    uint id = get_local_id(0);
    float top = -FLT_MAX, sum = 0.0f;
    for (uint i = id; i < x.ne[0]; i += TEAM) top = fmax(top, score(from, mask, mask_row, i, scale));
    top = team_reduce(top, true, shared);
    for (uint i = id; i < x.ne[0]; i += TEAM) {
        float share = exp(score(from, mask, mask_row, i, scale) - top);
        to[i] = share;
        sum += share;
    }
    sum = team_reduce(sum, false, shared);
    for (uint i = id; i < x.ne[0]; i += TEAM) to[i] = sum > 0.0f ? to[i] / sum : 0.0f;
}
