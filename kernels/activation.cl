// Activation functions, numbered as `Activation` on the host. Always eight wide: a driver's scalar
// and vector `exp` may round differently, and fused kernels must agree with separate ones.

INLINE float8 activate(float8 x, uint function) {
    if (function == 0) return x;
    if (function == 1) return fmax(x, 0.0f);
    if (function == 2) return tanh(x);
    if (function == 5) return 1.0f / (1.0f + exp(-x));
    // SiLU, and GELU's tanh form, are both x times a logistic function.
    float8 slope = function == 3 ? x : 1.5957691216f * x * fma(0.044715f * x, x, 1.0f);
    return x / (1.0f + exp(-slope));
}
