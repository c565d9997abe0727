use llama_cpp_sys_2::*;

use super::harness::{agrees, fuses, op};
use super::{both, is_real_gpu, is_simulated, native, portable};
use crate::opencl::tuning::Style;

const TYPES: [ggml_type; 9] = [
    GGML_TYPE_F16,
    GGML_TYPE_Q4_K,
    GGML_TYPE_F32,
    GGML_TYPE_BF16,
    GGML_TYPE_Q8_0,
    GGML_TYPE_Q4_0,
    GGML_TYPE_Q5_0,
    GGML_TYPE_Q5_K,
    GGML_TYPE_Q6_K,
];

/// The CPU rounds the other operand to the weights' own precision, or to eight bits.
fn tolerance(kind: ggml_type) -> f32 {
    match kind {
        GGML_TYPE_F32 => 1e-5,
        GGML_TYPE_F16 => 2e-3,
        _ => 2.5e-2,
    }
}

#[test]
fn every_weight_type_for_one_token_and_for_ragged_batches() {
    let large = [(300, 3072, 1), (300, 3072, 8), (300, 3072, 131)];
    let shapes =
        [(37, 768, 1), (5, 512, 11), (67, 256, 26)].into_iter().chain(large.into_iter().filter(|_| is_real_gpu()));
    // PoCL takes a second for each variant, and the styles share the code that reads weights.
    let portable_types = if is_real_gpu() || is_simulated() { &TYPES[..] } else { &TYPES[..2] };
    for (rows, depth, tokens) in shapes {
        for (device, types) in [(native(), &TYPES[..]), (portable(), portable_types)] {
            for &kind in types {
                agrees(device, &format!("type {kind}, {rows}x{depth}x{tokens}"), tolerance(kind), |b| {
                    let (weights, x) = (b.random(kind, [depth, rows, 1, 1]), b.floats([depth, tokens, 1, 1]));
                    op!(b, ggml_mul_mat(weights, x))
                });
            }
        }
    }
}

#[test]
fn rows_that_end_inside_a_tile() {
    for device in both() {
        for (depth, tokens) in [(8, 1), (296, 3), (40, 70), (96, 33), (192, 65)] {
            agrees(device, &format!("depth {depth}"), 2e-3, |b| {
                let (weights, x) = (b.random(GGML_TYPE_F16, [depth, 9, 1, 1]), b.floats([depth, tokens, 1, 1]));
                op!(b, ggml_mul_mat(weights, x))
            });
        }
    }
}

#[test]
fn paged_keys_times_grouped_queries() {
    for device in both() {
        for tokens in [1, 25] {
            agrees(device, "keys", 4e-3, |b| {
                let cache = b.cache(16, 3, 1, &[1]);
                let keys = op!(b, ggml_view_3d(cache, 8, 530, 2, 32, 16, 0));
                let queries = b.floats([8, tokens, 4, 1]);
                op!(b, ggml_mul_mat(keys, queries))
            });
        }
    }
}

#[test]
fn a_residual_or_a_bias_joins_the_product() {
    for device in both() {
        for (tokens, addends) in [(1, 1), (3, 3), (30, 30), (30, 1)] {
            fuses(device, "sum", 2e-3, 1, |b| {
                let (weights, x) = (b.random(GGML_TYPE_F16, [128, 21, 1, 1]), b.floats([128, tokens, 1, 1]));
                let (product, addend) = (op!(b, ggml_mul_mat(weights, x)), b.floats([21, addends, 1, 1]));
                op!(b, ggml_add(product, addend))
            });
        }
    }
}

#[test]
fn a_gated_unit_is_one_launch_on_a_gpu() {
    for device in both() {
        let launches = if device.gpu().tuning.style == Style::Vector { 3 } else { 1 };
        for (tokens, function) in [(1, GGML_GLU_OP_SWIGLU), (1, GGML_GLU_OP_GEGLU), (5, GGML_GLU_OP_SWIGLU)] {
            fuses(device, "gated unit", 1e-2, launches, |b| {
                let x = b.floats([128, tokens, 1, 1]);
                let [gate, up] = [(); 2].map(|()| b.random(GGML_TYPE_F16, [128, 45, 1, 1]));
                let [gate, up] = [gate, up].map(|weights| op!(b, ggml_mul_mat(weights, x)));
                op!(b, ggml_glu_split(gate, up, function))
            });
        }
    }
}

#[test]
fn a_product_that_is_needed_again_is_stored() {
    fuses(native(), "two uses", 5e-3, 3, |b| {
        let (weights, x) = (b.random(GGML_TYPE_F16, [64, 20, 1, 1]), b.floats([64, 1, 1, 1]));
        let (product, addend) = (op!(b, ggml_mul_mat(weights, x)), b.floats([20, 1, 1, 1]));
        let sum = op!(b, ggml_add(product, addend));
        op!(b, ggml_mul(sum, product))
    });
}
