// out = x * scale + bias, or f(x), times `up` if there is one. Serves scale, activations and gated units.
#include "runs.cl"
#include "activation.cl"

KERNEL(ITEMS) unary(Tensor x, Tensor up, Tensor out, uint function, float scale, float bias) {
    uint4 at = my_run(out);
    if (at.w >= out.ne[3]) return;
    float8 values = load_run(x, at, out.ne[0]);
    values = activate(function == 0 ? fma(values, scale, bias) : values, function);
    if (up.address != 0) values *= load_run(up, at, out.ne[0]);
    store_run(out, at, values);
}
