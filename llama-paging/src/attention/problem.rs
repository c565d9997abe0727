//! The operands of one attention, and the part of it that one job computes.

use std::ops::Range;
use std::slice;

use super::tile::{Cache, Tile};
use crate::simd::{Floats, Halves, LANES};

/// Cells that the kernels take at a time.
pub(super) const TILE: usize = 32;
/// Vectors that hold one number for each cell of a tile.
pub(super) const TILE_VECTORS: usize = TILE / LANES;

/// A tensor whose rows are contiguous.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub(super) data: *mut u8,
    /// Bytes from one token, head and stream to the next.
    pub(super) strides: [usize; 3],
}

impl View {
    #[inline(always)]
    pub(super) fn at(self, token: usize, head: usize, stream: usize) -> *mut u8 {
        self.data.wrapping_add(token * self.strides[0] + head * self.strides[1] + stream * self.strides[2])
    }
}

/// `out = softmax(cap(scale * q k) + mask) v`, where each `group` of query heads shares one head of `k` and `v`.
///
/// A *row* is one query of one head of a group: row `r` is query `r / group` and head `r % group`.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    /// F32.
    pub(super) q: View,
    pub(super) k: Cache,
    pub(super) v: Cache,
    /// F16: for each query, a number for each cell.
    pub(super) mask: Option<View>,
    /// F32: for each head, the score of one more cell, whose value is zero.
    pub(super) sinks: Option<View>,
    /// F32.
    pub(super) out: View,
    pub(super) key_vectors: usize,
    pub(super) value_vectors: usize,
    pub(super) queries: usize,
    /// A multiple of [`TILE`].
    pub(super) cells: usize,
    pub(super) kv_heads: usize,
    pub(super) group: usize,
    pub(super) streams: usize,
    pub(super) scale: f32,
    /// `cap(x)` is `softcap * tanh(x / softcap)`, or `x` if this is zero.
    pub(super) softcap: f32,
}

impl Problem {
    /// Vectors in a row's result over some of the cells: one that starts with the greatest score and the sum of the
    /// weights, then the weighted sum of the values.
    pub(super) fn partial_vectors(&self) -> usize {
        1 + self.value_vectors
    }
}

/// What the mask does to a tile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cover {
    Hidden,
    Open,
    Mixed,
}

/// Some rows of some KV heads, over some tiles. Only [`Job::new`] makes one, so its accessors are safe.
pub(super) struct Job<'a> {
    pub(super) problem: &'a Problem,
    stream: usize,
    heads: Range<usize>,
    rows: Range<usize>,
    tiles: Range<usize>,
}

impl<'a> Job<'a> {
    /// # Safety
    ///
    /// The problem's views hold what its sizes say, the ranges lie within those, and no one writes to the inputs.
    pub(super) unsafe fn new(problem: &'a Problem, stream: usize, [heads, rows, tiles]: [Range<usize>; 3]) -> Self {
        Self { problem, stream, heads, rows, tiles }
    }

    // These count from the job's own start, and so do the arguments of the functions below.
    pub(super) fn heads(&self) -> usize {
        self.heads.len()
    }

    pub(super) fn rows(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn tiles(&self) -> usize {
        self.tiles.len()
    }

    /// The token and the query head of a row.
    #[inline(always)]
    fn place(&self, head: usize, row: usize) -> (usize, usize) {
        assert!(head < self.heads() && row < self.rows());
        let (group, row) = (self.problem.group, self.rows.start + row);
        (row / group, (self.heads.start + head) * group + row % group)
    }

    #[inline(always)]
    pub(super) fn query(&self, head: usize, row: usize) -> &'a [Floats] {
        let (token, head) = self.place(head, row);
        // SAFETY: `place` checks the indices, and `new` has the promise that the view holds them.
        unsafe { slice::from_raw_parts(self.problem.q.at(token, head, self.stream).cast(), self.problem.key_vectors) }
    }

    pub(super) fn sink(&self, head: usize, row: usize) -> Option<f32> {
        let (_, head) = self.place(head, row);
        // SAFETY: as in `query`.
        self.problem.sinks.map(|sinks| unsafe { sinks.data.cast::<f32>().add(head).read() })
    }

    /// Where a row's result goes.
    pub(super) fn out(&self, head: usize, row: usize) -> *mut [Floats] {
        let (token, head) = self.place(head, row);
        let data = self.problem.out.at(token, head, self.stream);
        std::ptr::slice_from_raw_parts_mut(data.cast(), self.problem.value_vectors)
    }

    #[inline(always)]
    pub(super) fn mask(&self, row: usize, tile: usize) -> &'a [Halves; TILE_VECTORS] {
        self.query_mask(self.place(0, row).0, tile)
    }

    #[inline(always)]
    fn query_mask(&self, token: usize, tile: usize) -> &'a [Halves; TILE_VECTORS] {
        assert!(token < self.problem.queries && tile < self.tiles());
        let Some(mask) = self.problem.mask else { return &[[0; 2 * LANES]; TILE_VECTORS] };
        // SAFETY: the indices are checked, and `new` has the promise that the view holds them.
        unsafe { &*mask.at(token, 0, self.stream).cast::<[Halves; TILE_VECTORS]>().add(self.tiles.start + tile) }
    }

    #[inline(always)]
    pub(super) fn cover(&self, rows: Range<usize>, tile: usize) -> Cover {
        const MINUS_INFINITY: u128 = 0xfc00_fc00_fc00_fc00_fc00_fc00_fc00_fc00;
        let (mut any, mut visible) = (0, 0);
        for token in self.place(0, rows.start).0..self.place(0, rows.end - 1).0 + 1 {
            for halves in self.query_mask(token, tile) {
                any |= u128::from_le_bytes(*halves);
                visible |= u128::from_le_bytes(*halves) ^ MINUS_INFINITY;
            }
        }
        match (any, visible) {
            (0, _) => Cover::Open,
            (_, 0) => Cover::Hidden,
            _ => Cover::Mixed,
        }
    }

    #[inline(always)]
    pub(super) fn keys(&self, head: usize, tile: usize) -> Tile {
        self.tile(&self.problem.k, self.problem.key_vectors, head, tile)
    }

    #[inline(always)]
    pub(super) fn values(&self, head: usize, tile: usize) -> Tile {
        self.tile(&self.problem.v, self.problem.value_vectors, head, tile)
    }

    /// The keys that are needed after these: the next head's, or the next tile's. The last are followed by themselves.
    #[inline(always)]
    pub(super) fn next_keys(&self, head: usize, tile: usize) -> Tile {
        if head + 1 < self.heads() { self.keys(head + 1, tile) } else { self.keys(0, (tile + 1).min(self.tiles() - 1)) }
    }

    #[inline(always)]
    fn tile(&self, cache: &Cache, vectors: usize, head: usize, tile: usize) -> Tile {
        assert!(head < self.heads() && tile < self.tiles());
        // SAFETY: the indices are checked, and `new` has the promise that the cache holds them.
        unsafe { cache.tile((self.tiles.start + tile) * TILE, self.heads.start + head, self.stream, vectors) }
    }
}
