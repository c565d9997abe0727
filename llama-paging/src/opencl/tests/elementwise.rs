use llama_cpp_sys_2::*;

use super::harness::{agrees, op, run};
use super::{both, native};
use crate::opencl::OpenClError;
use crate::sync::lock;

const SHAPE: [usize; 4] = [21, 4, 3, 2];

#[test]
fn sums_and_products_broadcast() {
    for other in [SHAPE, [21, 1, 1, 1], [1, 4, 1, 1], [21, 2, 3, 1]] {
        agrees(native(), "(x + y) * y", 0.0, |b| {
            let (x, y) = (b.floats(SHAPE), b.floats(other));
            let sum = op!(b, ggml_add(x, y));
            op!(b, ggml_mul(sum, y))
        });
    }
}

#[test]
fn activations_and_scale() {
    for function in
        [GGML_UNARY_OP_SILU, GGML_UNARY_OP_GELU, GGML_UNARY_OP_TANH, GGML_UNARY_OP_RELU, GGML_UNARY_OP_SIGMOID]
    {
        // Far enough out for `exp` to overflow. The CPU's GELU is a table of F16.
        for scale in [4.0, 200.0] {
            agrees(
                native(),
                &format!("function {function}"),
                if function == GGML_UNARY_OP_GELU { 3e-3 } else { 1e-5 },
                |b| {
                    let x = b.floats(SHAPE);
                    let x = op!(b, ggml_scale_bias(x, scale, 0.5));
                    op!(b, ggml_unary(x, function))
                },
            );
        }
    }
}

#[test]
fn gated_units_in_one_tensor() {
    for (function, swapped) in [(GGML_GLU_OP_SWIGLU, false), (GGML_GLU_OP_REGLU, true)] {
        agrees(native(), "gated unit", 1e-5, |b| {
            let x = b.floats([38, 3, 1, 1]);
            op!(b, ggml_glu(x, function, swapped))
        });
    }
}

#[test]
fn copies_permute_reshape_and_convert() {
    agrees(native(), "copy", 0.0, |b| {
        let x = b.floats(SHAPE);
        let x = op!(b, ggml_permute(x, 1, 2, 0, 3));
        let x = op!(b, ggml_cont_2d(x, 63, 8));
        op!(b, ggml_cast(x, GGML_TYPE_F16))
    });
}

#[test]
fn rows_are_gathered() {
    agrees(native(), "get_rows", 0.0, |b| {
        let (table, rows) = (b.floats([21, 9, 1, 1]), b.integers(GGML_TYPE_I32, &[8, 0, 3, 3]));
        op!(b, ggml_get_rows(table, rows))
    });
}

#[test]
fn rows_are_scattered_through_the_block_table() {
    for device in both() {
        for kind in [GGML_TYPE_I64, GGML_TYPE_I32] {
            agrees(device, "set_rows", 0.0, |b| {
                let (cache, rows) = (b.cache(24, 4, 1, &[2]), b.floats([24, 5, 1, 1]));
                let cells = b.integers(kind, &[1023, 255, 256, 0, 770]);
                op!(b, ggml_set_rows(cache, rows, cells))
            });
        }
    }
}

#[test]
fn rows_are_quantised_as_the_cpu_does_it() {
    for (device, kind) in both().into_iter().zip([GGML_TYPE_Q8_0, GGML_TYPE_Q4_0]) {
        // One step of Q8_0 is over ten times the tolerance.
        agrees(device, "set_rows", 1e-3, |b| {
            let (cache, rows) = (b.cache_of(kind, 96, 3, 1, &[1]), b.floats([96, 4, 1, 1]));
            let all_but_one = b.values(GGML_TYPE_F32, [1, 4, 1, 1], &[1.0, 0.0, -3.0, 0.5]);
            let (rows, cells) = (op!(b, ggml_mul(rows, all_but_one)), b.integers(GGML_TYPE_I64, &[767, 255, 512, 0]));
            op!(b, ggml_set_rows(cache, rows, cells))
        });
        agrees(device, "out of the cache and back", 1e-3, |b| {
            let cache = b.cache_of(kind, 128, 2, 1, &[0]);
            // SAFETY: the tensor is alive.
            let row = unsafe { (*cache).nb[1] };
            let heads = op!(b, ggml_view_3d(cache, 64, 2, 512, row / 2, row, 0));
            let floats = op!(b, ggml_cast(heads, GGML_TYPE_F32));
            let floats = op!(b, ggml_scale(floats, -2.0));
            op!(b, ggml_cpy(floats, heads))
        });
    }
}

#[test]
fn a_write_that_has_no_kernel_fails_the_graph() {
    let result = run(Some(native()), false, &|b| {
        let (cache, rows) = (b.random(GGML_TYPE_Q5_1, [32, 4, 1, 1]), b.floats([32, 1, 1, 1]));
        let cells = b.integers(GGML_TYPE_I64, &[2]);
        op!(b, ggml_set_rows(cache, rows, cells))
    });
    let error = lock(&native().gpu().last_error).clone();
    assert!(
        result.is_none() && matches!(&error, Some(OpenClError::Unsupported(what)) if what.contains("q5_1")),
        "{error:?}"
    );
}
