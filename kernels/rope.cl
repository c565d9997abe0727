// Rotary position embedding, one work-group to a head of a token. With NORM the head first gets an RMS
// norm and its weight. With `cells`, token i goes to row cells[i] of `out`, which is the cache.
#include "team.cl"

// Mirrors `Rotation` on the host.
typedef struct {
    uint dims;
    uint split_halves; // pairs are (i, i + dims / 2), and not neighbours
    float ratio;       // between the frequencies of successive pairs
    float interpolation;
    float extrapolation; // YaRN's share of the original frequency, up to pair `ramp_start`
    float ramp_start;
    float ramp_length;
    float magnitude;
} Rotation;

KERNEL(TEAM) rope(Tensor x, Tensor weight, Tensor positions, Tensor divisors, Tensor cells, Tensor out, Rotation r,
                  float epsilon) {
    local float shared[TEAM];
    uint4 at = nth_row(x, get_group_id(0));
    ulong from = row_at(x, at.y, at.z, at.w);
    uint token = cells.address != 0 ? *GLOBAL(const uint, cells.address + at.z * cells.nb[0]) : at.z;
    float position = GLOBAL(const int, positions.address)[at.z];
#if NORM
    float scale = rms_scale(x, from, epsilon, shared);
#endif
    ulong to = token < out.ne[2] ? row_at(out, at.y, token, at.w) : 0;
    uint pairs = from != 0 && to != 0 ? x.ne[0] / 2 : 0;
    for (uint pair = get_local_id(0); pair < pairs; pair += TEAM) {
        bool turns = pair < r.dims / 2;
        uint2 i = turns && r.split_halves ? (uint2)(pair, pair + r.dims / 2) : (uint2)(2 * pair, 2 * pair + 1);
        float2 v = (float2)(load(x, from, i.x), load(x, from, i.y));
#if NORM
        v = v * scale * (float2)(GLOBAL(const float, weight.address)[i.x], GLOBAL(const float, weight.address)[i.y]);
#endif
        if (turns) {
            float angle = position * pown(r.ratio, (int)pair);
            if (divisors.address != 0) angle /= GLOBAL(const float, divisors.address)[pair];
            float kept = r.extrapolation * (1.0f - clamp((pair - r.ramp_start) / r.ramp_length, 0.0f, 1.0f));
            angle *= fma(r.interpolation, 1.0f - kept, kept);
            float c = cos(angle) * r.magnitude, s = sin(angle) * r.magnitude;
            v = (float2)(fma(v.x, c, -(v.y * s)), fma(v.x, s, v.y * c));
        }
        store(out, to, i.x, v.x);
        store(out, to, i.y, v.y);
    }
}
