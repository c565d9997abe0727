// Reductions over a team: TEAM neighbouring work items. Every item of the work-group must call them,
// every item gets its team's result, and the order of the terms is fixed.

INLINE float join(float a, float b, bool largest) {
    return largest ? fmax(a, b) : a + b;
}

// `shared` has a float for each item of the work-group.
INLINE float team_reduce(float value, bool largest, local float *shared) {
#if NVIDIA
#pragma unroll
    for (uint lanes = 16; lanes > 0; lanes /= 2) value = join(value, shuffle_xor(value, lanes), largest);
    const uint step = 32;
#else
    const uint step = 1;
#endif
#if TEAM > (NVIDIA ? 32 : 1)
    uint id = get_local_id(0), first = id / TEAM * TEAM;
    shared[id] = value;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    value = shared[first];
    for (uint i = step; i < TEAM; i += step) value = join(value, shared[first + i], largest);
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return value;
}

// What a row is multiplied by to have a root mean square of one.
INLINE float rms_scale(Tensor x, ulong row, float epsilon, local float *shared) {
    float sum = 0.0f;
#pragma unroll 4
    for (uint i = get_local_id(0); i < x.ne[0]; i += TEAM) {
        float value = GLOBAL(const float, row)[i];
        sum = fma(value, value, sum);
    }
    return rsqrt(team_reduce(sum, false, shared) / x.ne[0] + epsilon);
}
