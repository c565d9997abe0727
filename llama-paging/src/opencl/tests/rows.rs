use llama_cpp_sys_2::*;

use super::both;
use super::harness::{Builder, Tensor, agrees, fuses, op};

const NEIGHBOURS: i32 = LLAMA_ROPE_TYPE_NORM;
const HALVES: i32 = LLAMA_ROPE_TYPE_NEOX;

fn rotate(b: &mut Builder, x: Tensor, dims: i32, mode: i32) -> Tensor {
    let positions = b.integers(GGML_TYPE_I32, &[0, 700, 41]);
    op!(b, ggml_rope_ext(x, positions, std::ptr::null_mut(), dims, mode, 4096, 1e4, 1.0, 0.0, 1.0, 32.0, 1.0))
}

fn weighted_norm(b: &mut Builder, shape: [usize; 4]) -> Tensor {
    let (x, weight) = (b.floats(shape), b.floats([shape[0], 1, 1, 1]));
    let normal = op!(b, ggml_rms_norm(x, 1e-2));
    op!(b, ggml_mul(normal, weight))
}

#[test]
fn rms_norm_takes_in_its_weight_and_a_residual() {
    for device in both() {
        for shape in [[70, 3, 2, 1], [1100, 2, 1, 1]] {
            fuses(device, "norm", 1e-5, 1, |b| weighted_norm(b, shape));
            fuses(device, "norm and sum", 1e-5, 1, |b| {
                let (normal, residual) = (weighted_norm(b, shape), b.floats(shape));
                op!(b, ggml_add(normal, residual))
            });
        }
    }
}

#[test]
fn rope_in_both_pairings_with_part_of_a_head_and_with_yarn() {
    for device in both() {
        for mode in [NEIGHBOURS, HALVES] {
            for dims in [128, 48] {
                agrees(device, "rope", 2e-3, |b| {
                    let x = b.floats([128, 2, 3, 1]);
                    rotate(b, x, dims, mode)
                });
            }
            agrees(device, "YaRN", 2e-3, |b| {
                let (x, positions) = (b.floats([64, 2, 2, 1]), b.integers(GGML_TYPE_I32, &[3, 900]));
                let divisors: Vec<_> = (0..32).map(|pair| 1.0 + pair as f32 / 4.0).collect();
                let divisors = b.values(GGML_TYPE_F32, [32, 1, 1, 1], &divisors);
                op!(b, ggml_rope_ext(x, positions, divisors, 64, mode, 512, 1e4, 0.25, 1.0, 0.9, 32.0, 1.0))
            });
        }
    }
}

#[test]
fn a_key_is_normed_rotated_and_stored_in_one_launch() {
    for device in both() {
        for has_norm in [true, false] {
            fuses(device, "key", 3e-3, 1, |b| {
                let key = if has_norm { weighted_norm(b, [64, 2, 3, 1]) } else { b.floats([64, 2, 3, 1]) };
                let key = rotate(b, key, 64, HALVES);
                let key = op!(b, ggml_view_2d(key, 128, 3, 512, 0));
                let (cache, cells) = (b.cache(128, 3, 1, &[1]), b.integers(GGML_TYPE_I64, &[767, 0, 255]));
                op!(b, ggml_set_rows(cache, key, cells))
            });
        }
    }
}

#[test]
fn a_context_shift_rotates_paged_keys_in_place() {
    for device in both() {
        agrees(device, "shift", 3e-3, |b| {
            let cache = b.cache(16, 3, 1, &[1]);
            let keys = op!(b, ggml_view_3d(cache, 4, 2, 768, 16, 32, 0));
            let shifts: Vec<_> = (0..768).map(|cell| -(cell % 50)).collect();
            let (shifts, none) = (b.integers(GGML_TYPE_I32, &shifts), std::ptr::null_mut());
            op!(b, ggml_rope_ext_inplace(keys, shifts, none, 4, HALVES, 4096, 1e4, 1.0, 0.0, 1.0, 32.0, 1.0))
        });
    }
}

#[test]
fn soft_max_with_a_mask() {
    for device in both() {
        agrees(device, "softmax", 1e-4, |b| {
            let bias: Vec<_> = (0..3 * 77).map(|cell| if cell % 5 == 0 { f32::NEG_INFINITY } else { 0.0 }).collect();
            let (x, mask) = (b.floats([77, 3, 2, 1]), b.values(GGML_TYPE_F32, [77, 3, 1, 1], &bias));
            op!(b, ggml_soft_max_ext(x, mask, 3.0, 0.0))
        });
    }
}
