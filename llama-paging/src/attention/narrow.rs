//! The kernel for few rows, as in generation. Lanes run along a key or value, which is used as it lies in the cache,
//! for two rows at a time. Memory is the limit here, so a job takes neighbouring heads together.

use std::f32::consts::LOG2_E;

use super::problem::{Cover, Job, Prefetcher, Problem, TILE, TILE_VECTORS, Tile};
use super::softmax::{self, NO_SCORE, exp2};
use crate::codec::simd::{Floats, LANES, Simd};

/// A vector for each of two rows.
type Pair = [Floats; 2];
/// For each of two rows, a number for each cell of a tile.
type Scores = [[Floats; TILE_VECTORS]; 2];

/// The state of two rows is their greatest scores, in every lane; their weights, summed lane by lane; their queries;
/// and their weighted sums of values.
fn state_pairs(problem: &Problem) -> usize {
    2 + problem.key_vectors + problem.value_vectors
}

#[inline(always)]
fn split<'a>(problem: &Problem, state: &'a mut [Pair]) -> (&'a mut [Pair; 2], &'a mut [Pair], &'a mut [Pair]) {
    let (softmax, rest) = state.split_first_chunk_mut().expect("sized by `state_pairs`");
    let (queries, sums) = rest.split_at_mut(problem.key_vectors);
    (softmax, queries, sums)
}

pub(super) fn scratch_vectors(problem: &Problem, heads: usize, rows: usize) -> usize {
    2 * heads * rows.div_ceil(2) * state_pairs(problem)
}

/// Writes the partial result of each row of each head of a job.
#[inline(always)]
pub(super) fn run<S: Simd>(simd: S, job: &Job, scratch: &mut [Floats], partials: &mut [Floats]) {
    let (problem, pairs, len) = (job.problem, job.rows().div_ceil(2), state_pairs(job.problem));
    let states = scratch[..scratch_vectors(problem, job.heads(), job.rows())].as_chunks_mut::<2>().0;
    // An odd row out is paired with itself.
    let row_of = |pair: usize, side: usize| (2 * pair + side).min(job.rows() - 1);

    states.fill(Pair::default());
    let factor = simd.splat(softmax::query_factor(problem));
    for (index, state) in states.chunks_exact_mut(len).enumerate() {
        let ([greatest, _], queries, _) = split(problem, state);
        *greatest = [[NO_SCORE; LANES]; 2];
        for side in 0..2 {
            for (pair, vector) in queries.iter_mut().zip(job.query(index / pairs, row_of(index % pairs, side))) {
                pair[side] = simd.store(simd.mul(simd.load(vector), factor));
            }
        }
    }

    for tile in 0..job.tiles() {
        let cover = job.cover(0..job.rows(), tile);
        if cover == Cover::Hidden {
            continue;
        }
        for (head, states) in states.chunks_exact_mut(pairs * len).enumerate() {
            let (keys, values) = (job.keys(head, tile), job.values(head, tile));
            let (mut values_ahead, mut keys_ahead) = (values.prefetcher(), job.next_keys(head, tile).prefetcher());
            for (pair, state) in states.chunks_exact_mut(len).enumerate() {
                let ([greatest, total], queries, sums) = split(problem, state);
                let mut scores = score(simd, keys, queries, &mut values_ahead);
                softmax::cap(simd, problem, scores.as_flattened_mut());
                let mut decay = [simd.splat(1.0); 2];
                for (side, scores) in scores.iter_mut().enumerate() {
                    if cover == Cover::Mixed {
                        for (score, mask) in scores.iter_mut().zip(job.mask(row_of(pair, side), tile)) {
                            let bias = simd.load_halves(mask);
                            *score = simd.store(simd.mul_add(bias, simd.splat(LOG2_E), simd.load(score)));
                        }
                    }
                    decay[side] = weigh(simd, scores, &mut greatest[side], &mut total[side]);
                }
                let (fours, ones) = sums.as_chunks_mut::<4>();
                for (index, sums) in fours.iter_mut().enumerate() {
                    accumulate(simd, values, 4 * index, &scores, decay, sums, &mut keys_ahead);
                }
                for (index, sums) in ones.as_chunks_mut::<1>().0.iter_mut().enumerate() {
                    accumulate(simd, values, 4 * fours.len() + index, &scores, decay, sums, &mut keys_ahead);
                }
            }
        }
    }

    let partials = partials.chunks_exact_mut(problem.partial_vectors()).take(job.heads() * job.rows());
    for (index, partial) in partials.enumerate() {
        let (head, row) = (index / job.rows(), index % job.rows());
        let ([greatest, total], _, sums) = split(problem, &mut states[(head * pairs + row / 2) * len..][..len]);
        (partial[0][0], partial[0][1]) = (greatest[row % 2][0], total[row % 2].iter().sum());
        for (vector, pair) in partial[1..].iter_mut().zip(sums) {
            *vector = pair[row % 2];
        }
    }
}

/// The products of two queries with a tile's keys.
#[inline(always)]
fn score<S: Simd>(simd: S, keys: Tile, queries: &[Pair], ahead: &mut Prefetcher) -> Scores {
    let mut scores = Scores::default();
    for first in (0..TILE).step_by(4) {
        let len = queries.len();
        let cell = |index: usize| &keys.cell(first + index)[..len];
        let cells = [cell(0), cell(1), cell(2), cell(3)];
        let mut sums = [simd.splat(0.0); LANES];
        for (index, pair) in queries.iter().enumerate() {
            if index % 2 == 0 {
                ahead.step(simd);
            }
            let pair = [simd.load(&pair[0]), simd.load(&pair[1])];
            for (cell, key) in cells.iter().enumerate() {
                let key = simd.load_halves(&key[index]);
                sums[cell] = simd.mul_add(key, pair[0], sums[cell]);
                sums[4 + cell] = simd.mul_add(key, pair[1], sums[4 + cell]);
            }
        }
        let products = simd.store(simd.sums(sums));
        scores[0].as_flattened_mut()[first..first + 4].copy_from_slice(&products[..4]);
        scores[1].as_flattened_mut()[first..first + 4].copy_from_slice(&products[4..]);
    }
    scores
}

/// Turns a row's scores into weights, and returns what they shrink the earlier weights by.
#[inline(always)]
fn weigh<S: Simd>(
    simd: S,
    scores: &mut [Floats; TILE_VECTORS],
    greatest: &mut Floats,
    total: &mut Floats,
) -> S::Vector {
    let before = simd.load(greatest);
    let mut top = before;
    for score in scores.iter() {
        top = simd.max(top, simd.load(score));
    }
    let top = simd.splat(simd.store(top).into_iter().fold(NO_SCORE, |a, b| if b > a { b } else { a }));
    let decay = exp2(simd, simd.sub(before, top));
    let mut sum = simd.mul(simd.load(total), decay);
    for score in scores {
        let weight = exp2(simd, simd.sub(simd.load(score), top));
        sum = simd.add(sum, weight);
        *score = simd.store(weight);
    }
    (*greatest, *total) = (simd.store(top), simd.store(sum));
    decay
}

/// Adds a tile's weighted values to `N` vectors of both rows' sums, from vector `first` on.
#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    values: Tile,
    first: usize,
    weights: &Scores,
    decay: [S::Vector; 2],
    out: &mut [Pair; N],
    ahead: &mut Prefetcher,
) {
    let mut sums = [decay; N];
    for (sums, out) in sums.iter_mut().zip(out.iter()) {
        *sums = [simd.mul(sums[0], simd.load(&out[0])), simd.mul(sums[1], simd.load(&out[1]))];
    }
    for cell in 0..TILE {
        if cell % 2 == 0 {
            ahead.step(simd);
        }
        let weights = [simd.splat(weights[0].as_flattened()[cell]), simd.splat(weights[1].as_flattened()[cell])];
        for (sums, value) in sums.iter_mut().zip(&values.cell(cell)[first..first + N]) {
            let value = simd.load_halves(value);
            *sums = [simd.mul_add(value, weights[0], sums[0]), simd.mul_add(value, weights[1], sums[1])];
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        *out = [simd.store(sums[0]), simd.store(sums[1])];
    }
}
