use llama_cpp_sys_2::*;

use super::harness::{Builder, Tensor, agrees, fuses, op};
use super::{both, is_real_gpu, native, portable};

const EXPERTS: usize = 5;
const USED: usize = 2;

/// The first two of each token's three ids. Expert 3 has most tokens, some of them twice, and expert 2 has none.
fn picks(b: &mut Builder, tokens: usize) -> Tensor {
    let ids: Vec<_> = (0..tokens).flat_map(|token| [3, [0, 1, 4, 3][token % 7 % 4], 2]).collect();
    let ids = b.integers(GGML_TYPE_I32, &ids);
    op!(b, ggml_view_2d(ids, USED as i64, tokens as i64, 12, 0))
}

#[test]
fn each_token_is_multiplied_by_its_own_experts() {
    let types = [(GGML_TYPE_F16, 72, 3e-3), (GGML_TYPE_F16, 128, 3e-3), (GGML_TYPE_Q4_K, 256, 2.5e-2)];
    for (kind, depth, tolerance) in types.into_iter().take(if is_real_gpu() { 3 } else { 1 }) {
        // The picks alone, sorted for the kernel for few tokens, and sorted for tiles.
        for (tokens, inputs) in [(1, 1), (3, USED), (9, 1), (70, USED)] {
            // A CPU's own kernels have no tiles.
            for device in both().into_iter().skip(usize::from(tokens > 9 && !is_real_gpu())) {
                agrees(device, &format!("type {kind}, {tokens} tokens"), tolerance, |b| {
                    let (weights, x) = (b.random(kind, [depth, 19, EXPERTS, 1]), b.floats([depth, inputs, tokens, 1]));
                    let ids = picks(b, tokens);
                    op!(b, ggml_mul_mat_id(weights, x, ids))
                });
            }
        }
    }
}

#[test]
fn the_gated_units_of_a_token_are_one_launch() {
    fuses(portable(), "gated experts", 1e-2, 1, |b| {
        let (x, ids) = (b.floats([64, 1, 1, 1]), picks(b, 1));
        let [gate, up] = [(); 2].map(|()| b.random(GGML_TYPE_F16, [64, 19, EXPERTS, 1]));
        let [gate, up] = [gate, up].map(|weights| op!(b, ggml_mul_mat_id(weights, x, ids)));
        op!(b, ggml_glu_split(gate, up, GGML_GLU_OP_SWIGLU))
    });
}

#[test]
fn scores_are_sorted_either_way() {
    for order in [GGML_SORT_ORDER_ASC, GGML_SORT_ORDER_DESC] {
        agrees(native(), "argsort", 0.0, |b| {
            let scores = b.floats([70, 3, 2, 1]);
            op!(b, ggml_argsort(scores, order))
        });
    }
}

#[test]
fn equal_scores_and_nans_still_give_each_expert_once() {
    let mut order = super::harness::run(Some(native()), false, &|b| {
        let scores = b.values(GGML_TYPE_F32, [6, 1, 1, 1], &[0.5, f32::NAN, 0.5, f32::NEG_INFINITY, f32::NAN, 0.5]);
        op!(b, ggml_argsort(scores, GGML_SORT_ORDER_DESC))
    })
    .unwrap();
    order.sort_by(f32::total_cmp);
    assert_eq!(order, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
}

#[test]
fn the_weights_of_the_best_experts_are_normalised() {
    agrees(native(), "router", 1e-5, |b| {
        let scores = b.floats([12, 9, 1, 1]);
        let (best, scores) = (op!(b, ggml_argsort_top_k(scores, 3)), op!(b, ggml_reshape_3d(scores, 1, 12, 9)));
        let weights = op!(b, ggml_get_rows(scores, best));
        let weights = op!(b, ggml_reshape_2d(weights, 3, 9));
        let sums = op!(b, ggml_sum_rows(weights));
        let sums = op!(b, ggml_clamp(sums, 1.9, 2.3));
        op!(b, ggml_div(weights, sums))
    });
}
