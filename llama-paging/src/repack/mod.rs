//! The layouts into which ggml's CPU back end rearranges quantised weights, in vector code.
//!
//! Each takes the blocks at one place in 4 or 8 rows, and writes them as one, field after field. ggml's own code for
//! this is several times slower than flash. It still defines the layouts: one of these is used only where it gives
//! the same bytes.

#[cfg(test)]
mod tests;

use std::array::from_fn;
use std::ops::Range;

use crate::simd::{Backend, Bytes, Simd, Task};

/// The element types that have a layout here, by ggml's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Q4_0,
    Q8_0,
    Iq4Nl,
    Mxfp4,
    Q2K,
    Q4K,
    Q5K,
    Q6K,
}

impl Element {
    const fn block_bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q8_0 => 34,
            Self::Mxfp4 => 17,
            Self::Q2K => 84,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    element: Element,
    /// The rows that make a group.
    pub rows: usize,
    /// The bytes of codes that are taken from one row before the next.
    chunk: usize,
}

impl Layout {
    /// Those that ggml may choose for an element type, depending on the CPU.
    pub fn candidates(element: Element) -> impl Iterator<Item = Self> {
        let shapes: &[_] = match element {
            Element::Q2K | Element::Q4K | Element::Q5K | Element::Q6K => &[(8, 8), (8, 4)],
            _ => &[(8, 8), (4, 8), (4, 4)],
        };
        shapes.iter().map(move |&(rows, chunk)| Self { element, rows, chunk })
    }

    /// `source` and `out` are the same number of whole groups, whose rows have `row_bytes`.
    pub fn apply(self, backend: Backend, row_bytes: usize, source: &[u8], out: &mut [u8]) {
        assert!(source.len() == out.len() && out.len().is_multiple_of(self.rows * row_bytes));
        let groups = Groups { element: self.element, row_bytes, source, out };
        match (self.rows, self.chunk) {
            (4, 4) => backend.run(Shaped::<4, 4>(groups)),
            (4, _) => backend.run(Shaped::<4, 8>(groups)),
            (_, 4) => backend.run(Shaped::<8, 4>(groups)),
            _ => backend.run(Shaped::<8, 8>(groups)),
        }
    }
}

struct Groups<'a> {
    element: Element,
    row_bytes: usize,
    source: &'a [u8],
    out: &'a mut [u8],
}

struct Shaped<'a, const ROWS: usize, const CHUNK: usize>(Groups<'a>);

impl<const ROWS: usize, const CHUNK: usize> Task for Shaped<'_, ROWS, CHUNK> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // Each arm is a loop of its own, in which every offset is a constant.
        macro_rules! for_each_column {
            ($($element:ident => |$column:ident| $fields:expr,)+) => {
                match self.0.element {$(
                    Element::$element => {
                        const LEN: usize = Element::$element.block_bytes();
                        let Groups { row_bytes, source, out, .. } = self.0;
                        let groups = source.chunks_exact(ROWS * row_bytes).zip(out.chunks_exact_mut(ROWS * row_bytes));
                        for (group, out) in groups {
                            for (index, out) in out.chunks_exact_mut(ROWS * LEN).enumerate() {
                                let blocks = from_fn(|row| &group[row * row_bytes + index * LEN..][..LEN]);
                                let $column = Column::<S, ROWS> { simd, blocks, out };
                                $fields;
                            }
                        }
                    }
                )+}
            };
        }
        for_each_column! {
            Q4_0 => |column| column.whole(0..2).flipped::<CHUNK>(2..18, 0x88),
            Q8_0 => |column| column.whole(0..2).chunks::<CHUNK>(2..34),
            Iq4Nl => |column| column.whole(0..2).chunks::<CHUNK>(2..18),
            Mxfp4 => |column| column.whole(0..1).chunks::<CHUNK>(1..17),
            Q2K => |column| column.whole(80..82).whole(82..84).chunks::<2>(0..16).chunks::<CHUNK>(16..80),
            Q4K => |column| column.whole(0..2).whole(2..4).scales(4).chunks::<CHUNK>(16..144),
            Q5K => |column| column.whole(0..2).whole(2..4).scales(4).chunks::<CHUNK>(16..176),
            Q6K => |column| column.whole(208..210).chunks::<1>(192..208).chunks::<CHUNK>(0..192),
        }
    }
}

/// One block of each row of a group, and what is still to be written for them. Each method writes a field.
struct Column<'a, S, const ROWS: usize> {
    simd: S,
    blocks: [&'a [u8]; ROWS],
    out: &'a mut [u8],
}

impl<S: Simd, const ROWS: usize> Column<'_, S, ROWS> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.out.split_off_mut(..bytes.len()).expect("the fields fill the blocks").copy_from_slice(bytes);
    }

    /// One row's bytes after another's.
    #[inline(always)]
    fn whole(mut self, field: Range<usize>) -> Self {
        for block in self.blocks {
            self.put(&block[field.clone()]);
        }
        self
    }

    /// `CHUNK` bytes of each row in turn.
    #[inline(always)]
    fn chunks<const CHUNK: usize>(self, field: Range<usize>) -> Self {
        self.flipped::<CHUNK>(field, 0)
    }

    /// The same, with some bits of each byte inverted.
    #[inline(always)]
    fn flipped<const CHUNK: usize>(mut self, field: Range<usize>, bits: u8) -> Self {
        for start in field.step_by(size_of::<Bytes>()) {
            let mut rows = [Bytes::default(); ROWS];
            for (row, block) in rows.iter_mut().zip(self.blocks) {
                row.copy_from_slice(&block[start..start + size_of::<Bytes>()]);
                row.iter_mut().for_each(|byte| *byte ^= bits);
            }
            self.put(self.interleave::<CHUNK>(rows).as_flattened());
        }
        self
    }

    /// A block has 12 bytes for its 8 scales and 8 minimums of six bits. The result has 12 for each of the 8 places,
    /// which hold that place's scale and minimum of all 8 rows in the same way.
    #[inline(always)]
    fn scales(mut self, start: usize) -> Self {
        const LOW_6: u32 = 0x3f3f_3f3f;
        const LOW_4: u32 = 0x0f0f_0f0f;
        const BITS_4_5: u32 = LOW_6 & !LOW_4;
        #[inline(always)]
        fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
            from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
        }

        let mut rows = [Bytes::default(); ROWS];
        for (row, block) in rows.iter_mut().zip(self.blocks) {
            let [scales, minimums, rest] = words(&block[start..]);
            let late_scales = (scales >> 2) & BITS_4_5 | rest & LOW_4;
            let late_minimums = (minimums >> 2) & BITS_4_5 | (rest >> 4) & LOW_4;
            let unpacked = [scales & LOW_6, late_scales, minimums & LOW_6, late_minimums];
            row.copy_from_slice(unpacked.map(u32::to_le_bytes).as_flattened());
        }
        let by_place = self.interleave::<1>(rows);
        let (scales, minimums) = by_place.as_flattened().split_at(ROWS * 8);
        for (scales, minimums) in scales.chunks_exact(8).zip(minimums.chunks_exact(8)) {
            let ([scales, late_scales], [minimums, late_minimums]) = (words(scales), words(minimums));
            self.put(&(scales | (late_scales & BITS_4_5) << 2).to_le_bytes());
            self.put(&(minimums | (late_minimums & BITS_4_5) << 2).to_le_bytes());
            self.put(&(late_scales & LOW_4 | (late_minimums & LOW_4) << 4).to_le_bytes());
        }
        self
    }

    /// Each round is a perfect shuffle of the chunks, and doubles the number of rows that alternate.
    #[inline(always)]
    fn interleave<const CHUNK: usize>(&self, mut rows: [Bytes; ROWS]) -> [Bytes; ROWS] {
        for _ in 0..ROWS.ilog2() {
            let before = rows;
            for (index, pair) in rows.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                *pair = self.simd.zip::<CHUNK>(before[index], before[index + ROWS / 2]);
            }
        }
        rows
    }
}
