//! The kernel for many rows. A lane is a row, so the softmax needs no sums across lanes, and both products are the
//! same loop: numbers of the tile, one at a time, times a panel of 16 rows.

use std::f32::consts::LOG2_E;

use super::problem::{Cover, Job, Problem, TILE};
use super::softmax::{self, NO_SCORE, exp2};
use super::tile::Prefetcher;
use crate::simd::{Floats, LANES, Simd};

/// Rows in a panel.
pub(super) const PANEL: usize = 2 * LANES;
/// Rows in a job. Their queries and sums stay in the second-level cache.
pub(super) const MAX_ROWS: usize = 8 * PANEL;

/// One number for each row of a panel.
type Line = [Floats; 2];

/// The running softmax of a panel.
struct Panel<'a> {
    /// A line for each element of a key.
    queries: &'a mut [Line],
    /// A line for each element of a value.
    sums: &'a mut [Line],
    /// A line for each cell of the tile: first its score, then its weight.
    scores: &'a mut [Line],
    greatest: &'a mut Line,
    total: &'a mut Line,
    /// What the tile in hand shrinks the earlier weights by.
    decay: &'a mut Line,
}

impl<'a> Panel<'a> {
    fn lines(problem: &Problem) -> usize {
        (problem.key_vectors + problem.value_vectors) * LANES + TILE + 3
    }

    #[inline(always)]
    fn new(problem: &Problem, lines: &'a mut [Line]) -> Self {
        let ([greatest, total, decay], rest) = lines.split_first_chunk_mut().expect("sized by `lines`");
        let (scores, rest) = rest.split_at_mut(TILE);
        let (queries, sums) = rest.split_at_mut(problem.key_vectors * LANES);
        Self { queries, sums, scores, greatest, total, decay }
    }

    /// Turns the scores into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S) {
        for half in 0..2 {
            let before = simd.load(&self.greatest[half]);
            let mut greatest = [before; 4];
            for lines in self.scores.as_chunks::<4>().0 {
                for (greatest, line) in greatest.iter_mut().zip(lines) {
                    *greatest = simd.max(*greatest, simd.load(&line[half]));
                }
            }
            let greatest = simd.max(simd.max(greatest[0], greatest[1]), simd.max(greatest[2], greatest[3]));
            let decay = exp2(simd, simd.sub(before, greatest));
            let mut total = simd.mul(simd.load(&self.total[half]), decay);
            for line in self.scores.iter_mut() {
                let weight = exp2(simd, simd.sub(simd.load(&line[half]), greatest));
                total = simd.add(total, weight);
                line[half] = simd.store(weight);
            }
            self.greatest[half] = simd.store(greatest);
            self.total[half] = simd.store(total);
            self.decay[half] = simd.store(decay);
        }
    }
}

fn tile_vectors(problem: &Problem) -> usize {
    TILE * problem.key_vectors.max(problem.value_vectors)
}

pub(super) fn scratch_vectors(problem: &Problem, rows: usize) -> usize {
    tile_vectors(problem) + 2 * rows.div_ceil(PANEL) * Panel::lines(problem)
}

/// Writes the partial result of each row of a job of one head.
#[inline(always)]
pub(super) fn run<S: Simd>(simd: S, job: &Job, scratch: &mut [Floats], partials: &mut [Floats]) {
    let (problem, lines) = (job.problem, Panel::lines(job.problem));
    let (unpacked, panels) = scratch[..scratch_vectors(problem, job.rows())].split_at_mut(tile_vectors(problem));
    let panels = panels.as_chunks_mut::<2>().0;
    let rows_of = |panel: usize| panel * PANEL..job.rows().min((panel + 1) * PANEL);

    panels.fill(Line::default());
    let factor = softmax::query_factor(problem);
    for (index, panel) in panels.chunks_exact_mut(lines).enumerate() {
        let panel = Panel::new(problem, panel);
        *panel.greatest = [[NO_SCORE; LANES]; 2];
        for row in rows_of(index) {
            for (line, element) in panel.queries.iter_mut().zip(job.query(0, row).as_flattened()) {
                line.as_flattened_mut()[row % PANEL] = element * factor;
            }
        }
    }

    for tile in 0..job.tiles() {
        let mut covers = [Cover::Hidden; MAX_ROWS / PANEL];
        for (index, cover) in covers.iter_mut().enumerate().take(job.rows().div_ceil(PANEL)) {
            *cover = job.cover(rows_of(index), tile);
        }
        if covers.iter().all(|cover| *cover == Cover::Hidden) {
            continue;
        }

        let keys = job.keys(0, tile).unpack(simd, unpacked).as_flattened();
        let mut ahead = job.values(0, tile).prefetcher();
        for (index, panel) in panels.chunks_exact_mut(lines).enumerate().filter(|(i, _)| covers[*i] != Cover::Hidden) {
            let mut panel = Panel::new(problem, panel);
            multiply::<S, false>(simd, keys, panel.queries, None, panel.scores, &mut ahead);
            softmax::cap(simd, problem, panel.scores.as_flattened_mut());
            if covers[index] == Cover::Mixed {
                for row in rows_of(index) {
                    for (lines, mask) in panel.scores.chunks_exact_mut(LANES).zip(job.mask(row, tile)) {
                        for (line, bias) in lines.iter_mut().zip(simd.store(simd.load_halves(mask))) {
                            line.as_flattened_mut()[row % PANEL] += bias * LOG2_E;
                        }
                    }
                }
            }
            panel.weigh(simd);
        }

        let values = job.values(0, tile).unpack(simd, unpacked).as_flattened();
        let mut ahead = job.next_keys(0, tile).prefetcher();
        for (panel, _) in panels.chunks_exact_mut(lines).zip(covers).filter(|(_, cover)| *cover != Cover::Hidden) {
            let panel = Panel::new(problem, panel);
            multiply::<S, true>(simd, values, panel.scores, Some(panel.decay), panel.sums, &mut ahead);
        }
    }

    for (row, partial) in partials.chunks_exact_mut(problem.partial_vectors()).enumerate().take(job.rows()) {
        let (panel, lane) = (Panel::new(problem, &mut panels[row / PANEL * lines..][..lines]), row % PANEL);
        (partial[0][0], partial[0][1]) = (panel.greatest.as_flattened()[lane], panel.total.as_flattened()[lane]);
        for (element, line) in partial[1..].as_flattened_mut().iter_mut().zip(&*panel.sums) {
            *element = line.as_flattened()[lane];
        }
    }
}

/// `out = out * decay + matrix * lines`, or just the product if there is no `decay`. The matrix has a row for each
/// line of `out` and a column for each of `lines`, both multiples of eight, and is stored by columns if `TRANSPOSED`.
#[inline(always)]
fn multiply<S: Simd, const TRANSPOSED: bool>(
    simd: S,
    matrix: &[f32],
    lines: &[Line],
    decay: Option<&Line>,
    out: &mut [Line],
    ahead: &mut Prefetcher,
) {
    let strides = if TRANSPOSED { (1, out.len()) } else { (lines.len(), 1) };
    // Six lines fill the registers. The rest is none, one or two fours.
    let sixes = out.len() - [0, 4, 8][out.len() % 3];
    let (first, rest) = out.split_at_mut(sixes);
    for (index, out) in first.as_chunks_mut::<6>().0.iter_mut().enumerate() {
        multiply_strip(simd, &matrix[6 * index * strides.0..], strides, lines, decay, out, ahead);
    }
    for (index, out) in rest.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        multiply_strip(simd, &matrix[(sixes + 4 * index) * strides.0..], strides, lines, decay, out, ahead);
    }
}

#[inline(always)]
fn multiply_strip<S: Simd, const N: usize>(
    simd: S,
    matrix: &[f32],
    (row_stride, column_stride): (usize, usize),
    lines: &[Line],
    decay: Option<&Line>,
    out: &mut [Line; N],
    ahead: &mut Prefetcher,
) {
    assert!((N - 1) * row_stride + (lines.len() - 1) * column_stride < matrix.len());
    let mut sums = [[simd.splat(0.0); 2]; N];
    if let Some(decay) = decay {
        for row in 0..N {
            for half in 0..2 {
                sums[row][half] = simd.mul(simd.load(&out[row][half]), simd.load(&decay[half]));
            }
        }
    }
    let mut column = matrix.as_ptr();
    for lines in lines.as_chunks::<8>().0 {
        ahead.step(simd);
        for line in lines {
            let line = [simd.load(&line[0]), simd.load(&line[1])];
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the assertion above covers the last row of the last column.
                let number = simd.splat(unsafe { column.add(row * row_stride).read() });
                *sums = [simd.mul_add(number, line[0], sums[0]), simd.mul_add(number, line[1], sums[1])];
            }
            column = column.wrapping_add(column_stride);
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        *out = [simd.store(sums[0]), simd.store(sums[1])];
    }
}
