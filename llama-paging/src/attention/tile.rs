//! The keys or values of one head for a run of cells, however the cache holds them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::problem::{TILE, TILE_VECTORS, View};
use crate::codec::{GROUP, QuantLayout};
use crate::layout::BLOCK_TOKENS;
use crate::simd::{Floats, Halves, LANES, Simd};

const CACHE_LINE: usize = 64;
/// The vectors in a block of ggml's q8_0 or q4_0, which starts with their scale.
pub(super) const SCALED_VECTORS: usize = 4;

/// The vectors of a group that runs along a cell.
const STRIP: usize = GROUP / LANES;

/// The element types that the kernels take, by ggml's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    F16,
    Q8_0,
    Q4_0,
}

impl Element {
    /// The bytes of [`SCALED_VECTORS`] vectors.
    pub(super) const fn block_bytes(self) -> usize {
        match self {
            Self::F16 => 64,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
        }
    }
}

/// Where the blocks of one F16 tensor are while they are compact.
#[derive(Clone, Copy)]
pub(crate) struct CompactBlocks {
    pub layout: QuantLayout,
    /// The tensor's own first byte, and the bytes of each of its cells.
    pub plain: *const u8,
    pub cell_bytes: usize,
    /// The first block's compact place, and the distance to the next one's.
    pub first: *const u8,
    pub stride: usize,
    /// For each block, whether it is there.
    pub is_compact: *const AtomicBool,
}

/// Keys or values.
#[derive(Clone, Copy)]
pub(super) struct Cache {
    pub(super) view: View,
    pub(super) element: Element,
    pub(super) compact: Option<CompactBlocks>,
}

impl Cache {
    /// # Safety
    ///
    /// The cache has `vectors` at this place in each of [`TILE`] cells, which no one writes. If it has compact blocks,
    /// those cells are consecutive in one block, from a multiple of [`TILE`] on.
    #[inline(always)]
    pub(super) unsafe fn tile(&self, cell: usize, head: usize, stream: usize, vectors: usize) -> Tile {
        let data = self.view.at(cell, head, stream).cast_const();
        let plain = Tile { data, stride: self.view.strides[0], vectors, coding: Coding::Plain(self.element) };
        let Some(compact) = &self.compact else { return plain };
        let offset = data.addr() - compact.plain.addr();
        let (cell, column) = (offset / compact.cell_bytes, offset % compact.cell_bytes / 2);
        // SAFETY: the cell is one of the tensor's, so its block has a flag.
        if !unsafe { &*compact.is_compact.add(cell / BLOCK_TOKENS) }.load(Relaxed) {
            return plain;
        }
        let (layout, block) = (compact.layout, compact.first.wrapping_add(cell / BLOCK_TOKENS * compact.stride));
        let [steps, bases, data] = layout.offsets(cell % BLOCK_TOKENS, column).map(|offset| block.wrapping_add(offset));
        let [step_stride, _, stride] = layout.row_strides();
        let coding = Coding::Compact(Groups { steps, bases, step_stride, skipped: column % GROUP / LANES }, layout);
        Tile { data, stride, vectors, coding }
    }
}

#[derive(Clone, Copy)]
enum Coding {
    Plain(Element),
    Compact(Groups, QuantLayout),
}

/// The step and the base of a tile's first element, which those of its later groups follow.
#[derive(Clone, Copy)]
struct Groups {
    steps: *const u8,
    bases: *const u8,
    /// Where groups run along the cells: the bytes from one cell's steps to the next one's, and the vectors of the
    /// first group that lie before the tile.
    step_stride: usize,
    skipped: usize,
}

/// Only [`Cache::tile`] makes one, so its methods are safe.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    data: *const u8,
    stride: usize,
    vectors: usize,
    coding: Coding,
}

/// A vector in memory.
pub(super) trait Stored: Copy {
    fn load<S: Simd>(&self, simd: S) -> S::Vector;
}

impl Stored for Halves {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Vector {
        simd.load_halves(self)
    }
}

impl Stored for Floats {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Vector {
        simd.load(self)
    }
}

/// The codes of a vector, without their step and base.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Codes<const BITS: usize>([u8; BITS]);

impl<const BITS: usize> Stored for Codes<BITS> {
    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Vector {
        QuantLayout::load_codes(simd, &self.0)
    }
}

/// A tile whose vectors can be loaded as they are.
#[derive(Clone, Copy)]
pub(super) struct Cells<'a, T> {
    data: *const u8,
    stride: usize,
    vectors: usize,
    lifetime: PhantomData<&'a [T]>,
}

impl<'a> Cells<'a, Floats> {
    #[inline(always)]
    pub(super) fn of(unpacked: &'a [Floats]) -> Self {
        let vectors = unpacked.len() / TILE;
        Self { data: unpacked.as_ptr().cast(), stride: vectors * size_of::<Floats>(), vectors, lifetime: PhantomData }
    }
}

impl<T> Cells<'_, T> {
    #[inline(always)]
    pub(super) fn cell(&self, cell: usize) -> &[T] {
        assert!(cell < TILE);
        // SAFETY: each constructor has this many vectors for each cell of a tile.
        unsafe { slice::from_raw_parts(self.data.add(cell * self.stride).cast(), self.vectors) }
    }
}

impl Tile {
    /// `None` if it has to be unpacked.
    #[inline(always)]
    pub(super) fn as_halves(&self) -> Option<Cells<'_, Halves>> {
        let Self { data, stride, vectors, coding } = *self;
        matches!(coding, Coding::Plain(Element::F16)).then_some(Cells { data, stride, vectors, lifetime: PhantomData })
    }

    /// The tile as codes of this many bits, if that is what it has, and its groups run `down` or else along.
    #[inline(always)]
    pub(super) fn as_codes<const BITS: usize>(&self, down: bool) -> Option<Coded<'_, BITS>> {
        let Coding::Compact(groups, layout) = self.coding else { return None };
        (layout.bits() == BITS && layout.runs_down() == down).then_some(Coded { tile: self, groups, down })
    }

    /// Converts it to `f32`, one cell after another. A compact block skips the rounding to F16 that decoding ends with.
    #[inline(always)]
    pub(super) fn unpack<'a, S: Simd>(&self, simd: S, into: &'a mut [Floats]) -> &'a [Floats] {
        let into = &mut into[..TILE * self.vectors];
        match self.coding {
            Coding::Plain(Element::F16) => {
                for (cell, into) in into.chunks_exact_mut(self.vectors).enumerate() {
                    for (into, from) in into.iter_mut().zip(self.codes(cell, 0..self.vectors)) {
                        *into = simd.store(simd.load_halves(from));
                    }
                }
            }
            Coding::Plain(Element::Q8_0) => self.unpack_scaled::<S, { Element::Q8_0.block_bytes() }>(simd, into),
            Coding::Plain(Element::Q4_0) => self.unpack_scaled::<S, { Element::Q4_0.block_bytes() }>(simd, into),
            Coding::Compact(groups, layout) => match (layout.bits(), layout.runs_down()) {
                (8, down) => Coded::<8> { tile: self, groups, down }.unpack(simd, into),
                (_, down) => Coded::<4> { tile: self, groups, down }.unpack(simd, into),
            },
        }
        into
    }

    /// Some of a cell's vectors or blocks, which have `LEN` bytes each.
    #[inline(always)]
    fn codes<const LEN: usize>(&self, cell: usize, range: Range<usize>) -> &[[u8; LEN]] {
        // SAFETY: the callers keep to the tile's cells and vectors, and take `LEN` from its coding.
        unsafe { slice::from_raw_parts(self.data.add(cell * self.stride + range.start * LEN).cast(), range.len()) }
    }

    #[inline(always)]
    fn unpack_scaled<S: Simd, const LEN: usize>(&self, simd: S, into: &mut [Floats]) {
        const LOW_HALVES: u64 = 0x0f0f_0f0f_0f0f_0f0f;
        for block in 0..self.vectors / SCALED_VECTORS {
            // SAFETY: each cell has this block.
            let scales = unsafe { gather(simd, self.data.add(block * LEN), self.stride) };
            for (cell, into) in into.chunks_exact_mut(self.vectors).enumerate() {
                let codes = self.codes::<LEN>(cell, block..block + 1)[0][2..].as_chunks::<LANES>().0;
                let scale = simd.splat(scales.as_flattened()[cell]);
                for (index, into) in into[block * SCALED_VECTORS..][..SCALED_VECTORS].iter_mut().enumerate() {
                    let code = if codes.len() == SCALED_VECTORS {
                        simd.load_signed_bytes(&codes[index])
                    } else {
                        // The low halves of the bytes are the first 16 elements, and a code of 8 is zero.
                        let halves = (u64::from_le_bytes(codes[index % 2]) >> (index / 2 * 4)) & LOW_HALVES;
                        simd.sub(simd.load_bytes(&halves.to_le_bytes()), simd.splat(8.0))
                    };
                    *into = simd.store(simd.mul(code, scale));
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetcher(&self) -> Prefetcher {
        let len = match self.coding {
            Coding::Plain(element) => self.vectors * element.block_bytes() / SCALED_VECTORS,
            Coding::Compact(_, layout) => self.vectors * layout.bits(),
        };
        Prefetcher { cell: self.data, offset: 0, len, stride: self.stride, left: TILE }
    }
}

/// A tile of a compact block. An element is `code * step + base`.
pub(super) struct Coded<'a, const BITS: usize> {
    tile: &'a Tile,
    groups: Groups,
    down: bool,
}

/// A number for each cell of a tile.
pub(super) type PerCell = [Floats; TILE_VECTORS];

impl<const BITS: usize> Coded<'_, BITS> {
    /// These vectors of each cell.
    #[inline(always)]
    pub(super) fn cells(&self, vectors: Range<usize>) -> Cells<'_, Codes<BITS>> {
        assert!(vectors.end <= self.tile.vectors);
        let data = self.tile.data.wrapping_add(vectors.start * BITS);
        Cells { data, stride: self.tile.stride, vectors: vectors.len(), lifetime: PhantomData }
    }

    /// Where groups run down: the steps and the bases of one vector of every cell, since a tile lies within one band.
    #[inline(always)]
    pub(super) fn of_vector<S: Simd>(&self, simd: S, index: usize) -> [S::Vector; 2] {
        assert!(self.down && index < self.tile.vectors);
        // SAFETY: each of the tile's channels has a step and a base, one after another.
        let [step, base] =
            [self.groups.steps, self.groups.bases].map(|all| unsafe { &*all.cast::<Halves>().add(index) });
        [simd.load_halves(step), simd.load_halves(base)]
    }

    /// Where groups run along: how many each cell has some of.
    #[inline(always)]
    pub(super) fn groups(&self) -> usize {
        (self.groups.skipped + self.tile.vectors).div_ceil(STRIP)
    }

    /// The vectors of one of those, and its steps and bases.
    #[inline(always)]
    pub(super) fn of_group<S: Simd>(&self, simd: S, group: usize) -> (Range<usize>, PerCell, PerCell) {
        assert!(!self.down && group < self.groups());
        let Groups { steps, bases, step_stride, skipped } = self.groups;
        let own = (group * STRIP).saturating_sub(skipped)..((group + 1) * STRIP - skipped).min(self.tile.vectors);
        // SAFETY: each cell has a step and a base for every group that its part of the tile touches.
        unsafe {
            (own, gather(simd, steps.add(2 * group), step_stride), gather(simd, bases.add(2 * group), step_stride))
        }
    }

    /// Cells can be a page apart, and would push each other out of the cache, so a whole line of each is taken at once.
    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, into: &mut [Floats]) {
        let (tile, vectors) = (self.tile, self.tile.vectors);
        if self.down {
            for first in (0..vectors).step_by(STRIP) {
                let (own, mut numbers) = (first..(first + STRIP).min(vectors), [[simd.splat(0.0); 2]; STRIP]);
                for (index, numbers) in own.clone().zip(&mut numbers) {
                    *numbers = self.of_vector(simd, index);
                }
                for (cell, into) in into.chunks_exact_mut(vectors).enumerate() {
                    decode::<S, BITS>(simd, tile.codes(cell, own.clone()), &numbers, &mut into[own.clone()]);
                }
            }
            return;
        }
        for group in 0..self.groups() {
            let (own, steps, bases) = self.of_group(simd, group);
            for (cell, into) in into.chunks_exact_mut(vectors).enumerate() {
                let numbers = [simd.splat(steps.as_flattened()[cell]), simd.splat(bases.as_flattened()[cell])];
                decode::<S, BITS>(simd, tile.codes(cell, own.clone()), &[numbers; STRIP], &mut into[own.clone()]);
            }
        }
    }
}

/// Decodes up to a strip of vectors, given the step and the base of each.
#[inline(always)]
fn decode<S: Simd, const BITS: usize>(
    simd: S,
    codes: &[[u8; BITS]],
    numbers: &[[S::Vector; 2]; STRIP],
    into: &mut [Floats],
) {
    // A loop of a fixed length is unrolled.
    if let (Some(codes), Some(into)) = (codes.first_chunk::<STRIP>(), into.first_chunk_mut::<STRIP>()) {
        for index in 0..STRIP {
            into[index] = simd.store(simd.mul_add(
                QuantLayout::load_codes(simd, &codes[index]),
                numbers[index][0],
                numbers[index][1],
            ));
        }
        return;
    }
    for ((into, codes), &[step, base]) in into.iter_mut().zip(codes).zip(numbers) {
        *into = simd.store(simd.mul_add(QuantLayout::load_codes(simd, codes), step, base));
    }
}

/// One F16 for each cell of a tile.
///
/// # Safety
///
/// There are that many, `stride` bytes apart.
#[inline(always)]
unsafe fn gather<S: Simd>(simd: S, first: *const u8, stride: usize) -> PerCell {
    let (mut halves, mut floats) = ([Halves::default(); TILE_VECTORS], [Floats::default(); TILE_VECTORS]);
    for (cell, half) in halves.as_flattened_mut().as_chunks_mut::<2>().0.iter_mut().enumerate() {
        // SAFETY: the cell is one of the tile's.
        *half = unsafe { first.add(cell * stride).cast::<[u8; 2]>().read() };
    }
    for (floats, halves) in floats.iter_mut().zip(&halves) {
        *floats = simd.store(simd.load_halves(halves));
    }
    floats
}

/// Fetches a tile a little at a time during other work. A head's cells lie too far apart for the CPU to foresee.
pub(super) struct Prefetcher {
    cell: *const u8,
    offset: usize,
    len: usize,
    stride: usize,
    left: usize,
}

impl Prefetcher {
    /// Asks for the next two cache lines.
    #[inline(always)]
    pub(super) fn step<S: Simd>(&mut self, simd: S) {
        if self.left == 0 {
            return;
        }
        simd.prefetch(self.cell.wrapping_add(self.offset));
        simd.prefetch(self.cell.wrapping_add(self.offset + CACHE_LINE));
        self.offset += 2 * CACHE_LINE;
        if self.offset >= self.len {
            (self.cell, self.offset, self.left) = (self.cell.wrapping_add(self.stride), 0, self.left - 1);
        }
    }
}
