//! Cuts an attention into jobs, which threads take as they become free.
//!
//! A *part* is some rows of some KV heads of one stream. Where there are few parts, the cells are cut into *spans*
//! too. A job is one span of one part, and the spans' partial results are merged once all jobs are done.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::problem::{Job, Problem, TILE};
use super::{Thread, narrow, softmax, wide};
use crate::simd::{Backend, Floats, Simd, Task};

/// Enough jobs that threads finish together even if one loses its core for a while.
const JOBS: usize = 32;
/// Tiles that repay a job's start and the merging of its result.
const MIN_SPAN: usize = 8;
/// Beyond this, a panel is faster even if it is part empty.
const MAX_NARROW_ROWS: usize = 8;
/// The work buffer's regions start at multiples of this, so that threads share no cache line.
const ALIGN: usize = 128;

pub(super) struct Schedule {
    problem: Problem,
    wide: bool,
    heads: Cut,
    rows: Cut,
    tiles: Cut,
}

/// `0..len` in pieces of `step`.
#[derive(Clone, Copy)]
struct Cut {
    len: usize,
    step: usize,
}

impl Cut {
    /// At most `pieces` pieces, and at least one.
    fn into(len: usize, pieces: usize) -> Self {
        Self { len, step: len.div_ceil(pieces.max(1)) }
    }

    fn pieces(self) -> usize {
        self.len.div_ceil(self.step)
    }

    fn piece(self, index: usize) -> Range<usize> {
        index * self.step..self.len.min((index + 1) * self.step)
    }
}

impl Schedule {
    pub(super) fn new(problem: Problem) -> Self {
        let (rows, tiles) = (problem.queries * problem.group, problem.cells / TILE);
        let wide = rows > MAX_NARROW_ROWS;
        let rows = Cut { len: rows, step: rows.min(wide::MAX_ROWS) };
        let wanted = JOBS.div_ceil(problem.streams * rows.pieces());
        let spans = (tiles / MIN_SPAN).max(1);
        let heads = Cut::into(problem.kv_heads, if wide { problem.kv_heads } else { wanted / spans });
        Self { problem, wide, heads, rows, tiles: Cut::into(tiles, spans.min(wanted.div_ceil(heads.pieces()))) }
    }

    fn parts(&self) -> usize {
        self.problem.streams * self.heads.pieces() * self.rows.pieces()
    }

    fn jobs(&self) -> usize {
        self.parts() * self.tiles.pieces()
    }

    /// Vectors in one job's partial results.
    fn partial_vectors(&self) -> usize {
        aligned(self.heads.step * self.rows.step * self.problem.partial_vectors())
    }

    fn scratch_vectors(&self) -> usize {
        aligned(match self.wide {
            true => wide::scratch_vectors(&self.problem, self.rows.step),
            false => narrow::scratch_vectors(&self.problem, self.heads.step, self.rows.step),
        })
    }

    /// How often each thread waits for the others in [`Self::run`].
    pub(super) fn barriers(&self) -> usize {
        1 + usize::from(self.tiles.pieces() > 1)
    }

    /// The buffer holds the number of the next job, scratch for each thread, and partial results: for each job if they
    /// must wait to be merged, or else for each thread.
    pub(super) fn work_size(&self, threads: usize) -> usize {
        let partials = if self.tiles.pieces() > 1 { self.jobs() } else { threads };
        2 * ALIGN + (threads * self.scratch_vectors() + partials * self.partial_vectors()) * size_of::<Floats>()
    }

    /// # Safety
    ///
    /// The problem's views hold what its sizes say, and the work buffer has [`Self::work_size`] bytes. All threads
    /// call this, and nothing else writes to any of these or reads the output or the buffer meanwhile.
    pub(super) unsafe fn run(&self, backend: Backend, thread: &Thread) {
        let start = thread.work.wrapping_add(thread.work.addr().wrapping_neg() % ALIGN);
        let scratch = start.wrapping_add(ALIGN).cast::<Floats>();
        let partials = scratch.wrapping_add(thread.count * self.scratch_vectors());
        let (spans, len) = (self.tiles.pieces(), self.partial_vectors());
        // SAFETY: the counter and this thread's scratch are aligned, lie in the buffer and overlap nothing else.
        let (next, scratch) = unsafe {
            let scratch = scratch.add(thread.index * self.scratch_vectors());
            (AtomicUsize::from_ptr(start.cast()), slice::from_raw_parts_mut(scratch, self.scratch_vectors()))
        };
        if thread.index == 0 {
            next.store(0, Ordering::Relaxed);
        }
        (thread.barrier)();

        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= self.jobs() {
                break;
            }
            tracing::trace!(job = index, thread = thread.index, "attention");
            let slot = if spans > 1 { index } else { thread.index };
            // SAFETY: the views and the work buffer are as large as the problem says, and only this thread has this job or this slot.
            let (job, partials) = unsafe {
                (self.job(index / spans, index % spans), slice::from_raw_parts_mut(partials.add(slot * len), len))
            };
            let work = Work { job: &job, scratch, partials };
            match (self.wide, narrow::bundle_rows(job.rows())) {
                (true, _) => backend.run(Wide(work)),
                (false, 1) => backend.run(Narrow::<1, 8>(work)),
                (false, 2) => backend.run(Narrow::<2, 4>(work)),
                (false, _) => backend.run(Narrow::<4, 2>(work)),
            }
            if spans == 1 {
                backend.run(Merge { job, partials, len, share: (0, 1) });
            }
        }

        if spans > 1 {
            (thread.barrier)();
            for part in 0..self.parts() {
                // SAFETY: the views are as large as the problem says, and after the barrier the partial results are only read.
                let (job, partials) = unsafe {
                    (self.job(part, 0), slice::from_raw_parts(partials.add(part * spans * len), spans * len))
                };
                backend.run(Merge { job, partials, len, share: (thread.index, thread.count) });
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn job(&self, part: usize, span: usize) -> Job<'_> {
        let (heads, rest) = (part % self.heads.pieces(), part / self.heads.pieces());
        // Late rows see the most cells, so they go first.
        let (rows, stream) = (self.rows.pieces() - 1 - rest % self.rows.pieces(), rest / self.rows.pieces());
        assert!(stream < self.problem.streams);
        // SAFETY: the views are as large as the problem says, and a piece of a cut lies within its length.
        unsafe {
            Job::new(&self.problem, stream, [self.heads.piece(heads), self.rows.piece(rows), self.tiles.piece(span)])
        }
    }
}

fn aligned(vectors: usize) -> usize {
    vectors.next_multiple_of(ALIGN / size_of::<Floats>())
}

struct Work<'a> {
    job: &'a Job<'a>,
    scratch: &'a mut [Floats],
    partials: &'a mut [Floats],
}

struct Wide<'a>(Work<'a>);

impl Task for Wide<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        wide::run(simd, self.0.job, self.0.scratch, self.0.partials);
    }
}

struct Narrow<'a, const R: usize, const N: usize>(Work<'a>);

impl<const R: usize, const N: usize> Task for Narrow<'_, R, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        narrow::run::<S, R, N>(simd, self.0.job, self.0.scratch, self.0.partials);
    }
}

/// Writes the output of a part.
struct Merge<'a> {
    job: Job<'a>,
    /// `len` vectors for each span.
    partials: &'a [Floats],
    len: usize,
    /// The first row to write, and the step to the next. No other thread has these rows.
    share: (usize, usize),
}

impl Task for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { job, partials, len, share: (first, step) } = self;
        let vectors = job.problem.partial_vectors();
        for index in (first..job.heads() * job.rows()).step_by(step) {
            let (head, row) = (index / job.rows(), index % job.rows());
            let partials = partials.chunks_exact(len).map(|span| &span[index * vectors..][..vectors]);
            // SAFETY: the job's output is valid, and only this thread has this row.
            softmax::merge(simd, partials, job.sink(head, row), unsafe { &mut *job.out(head, row) });
        }
    }
}
