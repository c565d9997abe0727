//! Ranges of a buffer's bytes.

use std::ops::Range;

/// Layers and KV tensors start at multiples of this, and no unit of weights crosses one.
pub(crate) const FRAME: usize = crate::os::HUGE_PAGE;

/// Bytes of a buffer: `strips` runs of `len` bytes, `stride` apart. Only a block of transposed
/// values has more than one strip. Data for an extent is passed with its strips packed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub offset: usize,
    pub len: usize,
    pub strips: usize,
    pub stride: usize,
}

impl Extent {
    pub fn contiguous(offset: usize, len: usize) -> Self {
        Self { offset, len, strips: 1, stride: len }
    }

    pub fn bytes(&self) -> usize {
        self.len * self.strips
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.strips).map(move |strip| {
            let start = self.offset + strip * self.stride;
            start..start + self.len
        })
    }
}

/// A part of a buffer's address space. Spans are sorted and disjoint, and start on 4 KiB boundaries.
/// No tensor crosses a span, and no committed extent does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub range: Range<usize>,
    pub kind: SpanKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpanKind {
    /// The tensors of one layer, or one tensor outside the layers, or all the small tensors that
    /// stay resident, or one tensor of transposed values.
    Tensors,
    /// One KV tensor, which starts at the span's start. Extents are whole blocks of this size.
    Blocks { block_bytes: usize },
}

/// Sorts ranges, and joins those that touch or overlap.
pub(crate) fn merged<T: Copy + Ord>(ranges: impl IntoIterator<Item = Range<T>>) -> Vec<Range<T>> {
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let touches = next.start <= run.end;
        if touches {
            run.end = run.end.max(next.end);
        }
        touches
    });
    ranges
}
