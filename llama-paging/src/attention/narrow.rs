//! The kernel for few rows, as in generation. Lanes run along a key or value, which is used as it lies in the cache
//! if it is F16 or compact. Memory is a limit here, so a job takes neighbouring heads together.
//!
//! Converting from F16 costs as much as two multiplications, so `R` rows make a *bundle* that shares each conversion.
//! `N` is `8 / R`: the loops keep eight independent sums going.

use std::f32::consts::LOG2_E;

use super::problem::{Cover, Job, Problem, TILE};
use super::softmax::{self, NO_SCORE, exp2};
use super::tile::{Cells, Coded, PerCell as Scores, Prefetcher, Stored};
use crate::simd::{Floats, LANES, Simd};

/// A vector for each row of a bundle.
type Line<const R: usize> = [Floats; R];

/// The running softmax of a bundle.
struct Bundle<'a, const R: usize> {
    /// The same in every lane.
    greatest: &'a mut Line<R>,
    /// The weights, summed lane by lane.
    total: &'a mut Line<R>,
    queries: &'a mut [Line<R>],
    sums: &'a mut [Line<R>],
}

impl<'a, const R: usize> Bundle<'a, R> {
    #[inline(always)]
    fn new(problem: &Problem, lines: &'a mut [Line<R>]) -> Self {
        let ([greatest, total], rest) = lines.split_first_chunk_mut().expect("sized by `bundle_lines`");
        let (queries, sums) = rest.split_at_mut(problem.key_vectors);
        Self { greatest, total, queries, sums }
    }

    /// Turns a row's scores into weights, and returns what they shrink the earlier weights by.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, row: usize, scores: &mut Scores) -> S::Vector {
        let before = simd.load(&self.greatest[row]);
        let mut greatest = before;
        for score in scores.iter() {
            greatest = simd.max(greatest, simd.load(score));
        }
        let greatest = simd.splat(simd.store(greatest).into_iter().fold(NO_SCORE, |a, b| if b > a { b } else { a }));
        let decay = exp2(simd, simd.sub(before, greatest));
        let mut total = simd.mul(simd.load(&self.total[row]), decay);
        for score in scores {
            let weight = exp2(simd, simd.sub(simd.load(score), greatest));
            total = simd.add(total, weight);
            *score = simd.store(weight);
        }
        (self.greatest[row], self.total[row]) = (simd.store(greatest), simd.store(total));
        decay
    }
}

fn bundle_lines(problem: &Problem) -> usize {
    2 + problem.key_vectors + problem.value_vectors
}

/// The `R` that computes this many rows soonest.
pub(super) fn bundle_rows(rows: usize) -> usize {
    [4, 2, 1].into_iter().min_by_key(|bundle| rows.div_ceil(*bundle) * (bundle + 2)).unwrap_or(1)
}

pub(super) fn scratch_vectors(problem: &Problem, heads: usize, rows: usize) -> usize {
    TILE * (problem.key_vectors + problem.value_vectors)
        + heads * rows.next_multiple_of(bundle_rows(rows)) * bundle_lines(problem)
}

/// Writes the partial result of each row of each head of a job.
#[inline(always)]
pub(super) fn run<S: Simd, const R: usize, const N: usize>(
    simd: S,
    job: &Job,
    scratch: &mut [Floats],
    partials: &mut [Floats],
) {
    let (problem, bundles, len) = (job.problem, job.rows().div_ceil(R), bundle_lines(job.problem));
    let (unpacked_keys, scratch) = scratch.split_at_mut(TILE * problem.key_vectors);
    let (unpacked_values, scratch) = scratch.split_at_mut(TILE * problem.value_vectors);
    let lines = &mut scratch.as_chunks_mut::<R>().0[..job.heads() * bundles * len];
    // The last row repeats to fill the last bundle.
    let row_of = |bundle: usize, row: usize| (R * bundle + row).min(job.rows() - 1);

    lines.fill([Floats::default(); R]);
    let factor = simd.splat(softmax::query_factor(problem));
    for (index, lines) in lines.chunks_exact_mut(len).enumerate() {
        let bundle = Bundle::new(problem, lines);
        *bundle.greatest = [[NO_SCORE; LANES]; R];
        for row in 0..R {
            let query = job.query(index / bundles, row_of(index % bundles, row));
            for (line, vector) in bundle.queries.iter_mut().zip(query) {
                line[row] = simd.store(simd.mul(simd.load(vector), factor));
            }
        }
    }

    for tile in 0..job.tiles() {
        let cover = job.cover(0..job.rows(), tile);
        if cover == Cover::Hidden {
            continue;
        }
        for (head, lines) in lines.chunks_exact_mut(bundles * len).enumerate() {
            let (keys, values) = (job.keys(head, tile), job.values(head, tile));
            let (mut values_ahead, mut keys_ahead) = (values.prefetcher(), job.next_keys(head, tile).prefetcher());
            for (index, lines) in lines.chunks_exact_mut(len).enumerate() {
                let mut bundle = Bundle::new(problem, lines);
                let (queries, ahead) = (&*bundle.queries, &mut values_ahead);
                let mut scores = if let Some(keys) = keys.as_halves() {
                    score::<S, _, R, N>(simd, keys, queries, ahead)
                } else if let Some(keys) = keys.as_codes::<8>(true) {
                    score_codes::<S, 8, R, N>(simd, keys, queries, unpacked_keys, ahead)
                } else if let Some(keys) = keys.as_codes::<4>(true) {
                    score_codes::<S, 4, R, N>(simd, keys, queries, unpacked_keys, ahead)
                } else {
                    let keys = if index == 0 { keys.unpack(simd, unpacked_keys) } else { &*unpacked_keys };
                    score::<S, _, R, N>(simd, Cells::of(keys), queries, ahead)
                };
                softmax::cap(simd, problem, scores.as_flattened_mut());
                let mut decay = [simd.splat(1.0); R];
                for (row, scores) in scores.iter_mut().enumerate() {
                    if cover == Cover::Mixed {
                        for (score, mask) in scores.iter_mut().zip(job.mask(row_of(index, row), tile)) {
                            let bias = simd.load_halves(mask);
                            *score = simd.store(simd.mul_add(bias, simd.splat(LOG2_E), simd.load(score)));
                        }
                    }
                    decay[row] = bundle.weigh(simd, row, scores);
                }
                let (sums, ahead) = (bundle.sums, &mut keys_ahead);
                if let Some(values) = values.as_halves() {
                    accumulate::<S, _, R, N>(simd, values, &scores, decay, sums, ahead);
                } else if let Some(values) = values.as_codes::<8>(false) {
                    accumulate_codes::<S, 8, R, N>(simd, values, &scores, decay, sums, ahead);
                } else if let Some(values) = values.as_codes::<4>(false) {
                    accumulate_codes::<S, 4, R, N>(simd, values, &scores, decay, sums, ahead);
                } else {
                    let values = if index == 0 { values.unpack(simd, unpacked_values) } else { &*unpacked_values };
                    accumulate::<S, _, R, N>(simd, Cells::of(values), &scores, decay, sums, ahead);
                }
            }
        }
    }

    let partials = partials.chunks_exact_mut(problem.partial_vectors()).take(job.heads() * job.rows());
    for (index, partial) in partials.enumerate() {
        let (head, row) = (index / job.rows(), index % job.rows());
        let bundle = Bundle::new(problem, &mut lines[(head * bundles + row / R) * len..][..len]);
        (partial[0][0], partial[0][1]) = (bundle.greatest[row % R][0], bundle.total[row % R].iter().sum());
        for (vector, line) in partial[1..].iter_mut().zip(bundle.sums) {
            *vector = line[row % R];
        }
    }
}

/// The products of a bundle's queries with a tile's keys, `N` keys at a time.
#[inline(always)]
fn score<S: Simd, T: Stored, const R: usize, const N: usize>(
    simd: S,
    keys: Cells<T>,
    queries: &[Line<R>],
    ahead: &mut Prefetcher,
) -> [Scores; R] {
    let mut scores = [Scores::default(); R];
    for first in (0..TILE).step_by(N) {
        let cells: [_; N] = std::array::from_fn(|cell| &keys.cell(first + cell)[..queries.len()]);
        let mut sums = [simd.splat(0.0); LANES];
        for (index, line) in queries.iter().enumerate() {
            if index % R == 0 {
                ahead.step(simd);
            }
            for (cell, key) in cells.iter().enumerate() {
                let key = key[index].load(simd);
                for (row, query) in line.iter().enumerate() {
                    sums[row * N + cell] = simd.mul_add(key, simd.load(query), sums[row * N + cell]);
                }
            }
        }
        for (scores, products) in scores.iter_mut().zip(simd.store(simd.sums(sums)).as_chunks::<N>().0) {
            scores.as_flattened_mut()[first..first + N].copy_from_slice(products);
        }
    }
    scores
}

/// The same for compact keys. Their steps go into the queries, and their bases add the same to every score.
#[inline(always)]
fn score_codes<S: Simd, const BITS: usize, const R: usize, const N: usize>(
    simd: S,
    keys: Coded<BITS>,
    queries: &[Line<R>],
    scratch: &mut [Floats],
    ahead: &mut Prefetcher,
) -> [Scores; R] {
    let (scaled, mut offsets) = (&mut scratch.as_chunks_mut::<R>().0[..queries.len()], [simd.splat(0.0); LANES]);
    for (index, (line, scaled)) in queries.iter().zip(&mut *scaled).enumerate() {
        let [step, base] = keys.of_vector(simd, index);
        for row in 0..R {
            scaled[row] = simd.store(simd.mul(simd.load(&line[row]), step));
            offsets[row] = simd.mul_add(simd.load(&line[row]), base, offsets[row]);
        }
    }
    let mut scores = score::<S, _, R, N>(simd, keys.cells(0..queries.len()), scaled, ahead);
    for (scores, offset) in scores.iter_mut().zip(simd.store(simd.sums(offsets))) {
        for score in scores {
            *score = simd.store(simd.add(simd.load(score), simd.splat(offset)));
        }
    }
    scores
}

/// [`accumulate`] for compact values. A group's steps go into the weights, and its bases add the same to all its sums.
#[inline(always)]
fn accumulate_codes<S: Simd, const BITS: usize, const R: usize, const N: usize>(
    simd: S,
    values: Coded<BITS>,
    weights: &[Scores; R],
    decay: [S::Vector; R],
    sums: &mut [Line<R>],
    ahead: &mut Prefetcher,
) {
    for group in 0..values.groups() {
        let (vectors, steps, bases) = values.of_group(simd, group);
        let (mut scaled, mut offsets) = (*weights, [simd.splat(0.0); LANES]);
        for (scaled, offset) in scaled.iter_mut().zip(&mut offsets) {
            for (weight, (step, base)) in scaled.iter_mut().zip(steps.iter().zip(&bases)) {
                *offset = simd.mul_add(simd.load(weight), simd.load(base), *offset);
                *weight = simd.store(simd.mul(simd.load(weight), simd.load(step)));
            }
        }
        let (sums, offsets) = (&mut sums[vectors.clone()], simd.store(simd.sums(offsets)));
        accumulate::<S, _, R, N>(simd, values.cells(vectors), &scaled, decay, sums, ahead);
        for line in sums {
            for (sum, offset) in line.iter_mut().zip(offsets) {
                *sum = simd.store(simd.add(simd.load(sum), simd.splat(offset)));
            }
        }
    }
}

/// Adds a tile's weighted values to a bundle's sums.
#[inline(always)]
fn accumulate<S: Simd, T: Stored, const R: usize, const N: usize>(
    simd: S,
    values: Cells<T>,
    weights: &[Scores; R],
    decay: [S::Vector; R],
    sums: &mut [Line<R>],
    ahead: &mut Prefetcher,
) {
    let (strips, rest) = sums.as_chunks_mut::<N>();
    for (index, sums) in strips.iter_mut().enumerate() {
        accumulate_strip(simd, values, N * index, weights, decay, sums, ahead);
    }
    for (index, sums) in rest.as_chunks_mut::<1>().0.iter_mut().enumerate() {
        accumulate_strip(simd, values, N * strips.len() + index, weights, decay, sums, ahead);
    }
}

/// The same for `N` lines of the sums, from line `first` on.
#[inline(always)]
fn accumulate_strip<S: Simd, T: Stored, const R: usize, const N: usize>(
    simd: S,
    values: Cells<T>,
    first: usize,
    weights: &[Scores; R],
    decay: [S::Vector; R],
    out: &mut [Line<R>; N],
    ahead: &mut Prefetcher,
) {
    let mut sums = [decay; N];
    for (sums, line) in sums.iter_mut().zip(out.iter()) {
        for (sum, vector) in sums.iter_mut().zip(line) {
            *sum = simd.mul(*sum, simd.load(vector));
        }
    }
    for cells in (0..TILE).step_by(R) {
        ahead.step(simd);
        for cell in cells..cells + R {
            for (sums, value) in sums.iter_mut().zip(&values.cell(cell)[first..first + N]) {
                let value = value.load(simd);
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = simd.mul_add(value, simd.splat(weights.as_flattened()[cell]), *sum);
                }
            }
        }
    }
    for (line, sums) in out.iter_mut().zip(sums) {
        for (vector, sum) in line.iter_mut().zip(sums) {
            *vector = simd.store(sum);
        }
    }
}
