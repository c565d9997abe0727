//! The arithmetic of a running softmax. Scores are kept in units of log 2, so that a weight is a power of two.

use std::f32::consts::{LN_2, LOG2_E};

use super::problem::Problem;
use crate::simd::{Floats, Simd};

/// The greatest score before any is seen. It is finite, so that a difference of two is never NaN.
pub(super) const NO_SCORE: f32 = f32::MIN;

/// What queries are multiplied by, so that their products with keys are scores or ready for [`cap`].
pub(super) fn query_factor(problem: &Problem) -> f32 {
    problem.scale * LOG2_E * if problem.softcap == 0.0 { 1.0 } else { 2.0 / problem.softcap }
}

/// Turns products into scores, if the model caps them: tanh(x) is 1 - 2 / (exp(2x) + 1).
#[inline(always)]
pub(super) fn cap<S: Simd>(simd: S, problem: &Problem, products: &mut [Floats]) {
    if problem.softcap == 0.0 {
        return;
    }
    let limit = problem.softcap * LOG2_E;
    for product in products {
        let power = exp2(simd, simd.min(simd.splat(64.0), simd.load(product)));
        let gap = simd.div(simd.splat(2.0 * limit), simd.add(power, simd.splat(1.0)));
        *product = simd.store(simd.sub(simd.splat(limit), gap));
    }
}

/// Two to the power of `x`, to 4 parts in a million, for `x` up to 127. From -127 down it is exactly zero.
#[inline(always)]
pub(super) fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to a whole number and leaves it in the low bits, with the exponent's bias added.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const TAYLOR: [f32; 6] = {
        let (mut terms, mut power) = ([1.0; 6], 1);
        while power < terms.len() {
            terms[power] = terms[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    let x = simd.max(simd.splat(-127.0), x);
    let whole = simd.add(x, simd.splat(ROUNDER));
    let fraction = simd.sub(x, simd.sub(whole, simd.splat(ROUNDER)));
    let mut power = simd.splat(TAYLOR[5]);
    for term in TAYLOR[..5].iter().rev() {
        power = simd.mul_add(power, fraction, simd.splat(*term));
    }
    simd.mul(power, simd.shift_to_exponent(whole))
}

/// Writes a row's result from its partial results, in their order. A row that sees no cell is zero.
#[inline(always)]
pub(super) fn merge<'a, S: Simd>(
    simd: S,
    partials: impl Iterator<Item = &'a [Floats]> + Clone,
    sink: Option<f32>,
    out: &mut [Floats],
) {
    let sink = sink.map_or(f32::NEG_INFINITY, |sink| sink * LOG2_E);
    let greatest = partials.clone().fold(sink.max(NO_SCORE), |greatest, partial| greatest.max(partial[0][0]));
    let mut total = (sink - greatest).exp2();
    out.fill(Floats::default());
    for partial in partials {
        let weight = (partial[0][0] - greatest).exp2();
        total += weight * partial[0][1];
        for (out, value) in out.iter_mut().zip(&partial[1..]) {
            *out = simd.store(simd.mul_add(simd.load(value), simd.splat(weight), simd.load(out)));
        }
    }
    let factor = simd.splat(if total == 0.0 { 0.0 } else { 1.0 / total });
    for out in out {
        *out = simd.store(simd.mul(simd.load(out), factor));
    }
}
