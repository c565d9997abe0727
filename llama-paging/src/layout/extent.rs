//! Ranges of a buffer's bytes.

use std::ops::Range;

use super::{BlockShape, Format};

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

    /// The offset after its last byte.
    pub fn end(&self) -> usize {
        self.offset + (self.strips - 1) * self.stride + self.len
    }

    /// The part of it within `range`, which it overlaps. One with strips lies wholly within.
    pub fn within(self, range: &Range<usize>) -> Self {
        let start = self.offset.max(range.start);
        if self.strips == 1 { Self::contiguous(start, self.end().min(range.end) - start) } else { self }
    }

    /// Cuts it into pieces of at most `limit` bytes, each with where it starts in the packed data.
    pub fn pieces(self, limit: usize) -> impl Iterator<Item = (Self, usize)> {
        let together = (limit / self.len.max(1)).max(1);
        (0..self.strips).step_by(together).flat_map(move |strip| {
            (0..self.len).step_by(limit).map(move |within| {
                let (len, strips) = (limit.min(self.len - within), together.min(self.strips - strip));
                (
                    Self { offset: self.offset + strip * self.stride + within, len, strips, ..self },
                    strip * self.len + within,
                )
            })
        })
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

impl Span {
    pub fn extent(&self) -> Extent {
        Extent::contiguous(self.range.start, self.range.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpanKind {
    /// The tensors of one layer, or one tensor outside the layers, or all the small tensors that
    /// stay resident, or one tensor of transposed values.
    Tensors,
    /// One KV tensor, which starts at the span's start. Extents are whole blocks, and each stream fills from its start.
    Blocks { block_bytes: usize, streams: usize },
    /// The compact places of the blocks of span number `of`, in the same order. Such spans follow all the others, and
    /// hold no tensor. A block is committed in at most one of its two places.
    Compact { of: usize, block_bytes: usize, format: Format, shape: BlockShape },
}

impl SpanKind {
    /// How far CUDA's attention may read past a block. It does so only in quantised KV, whose blocks have no round size.
    pub fn overread(self) -> usize {
        if matches!(self, Self::Blocks { block_bytes, .. } if !block_bytes.is_power_of_two()) { 1024 } else { 0 }
    }
}

/// Joins each extent with those that follow it in every strip.
pub(crate) fn joined(extents: &[Extent]) -> Vec<Extent> {
    let mut joined: Vec<Extent> = Vec::new();
    for extent in extents {
        match joined.last_mut() {
            Some(last)
                if (last.offset + last.len, last.strips) == (extent.offset, extent.strips)
                    && (last.strips == 1 || last.stride == extent.stride) =>
            {
                last.len += extent.len;
            }
            _ => joined.push(*extent),
        }
    }
    joined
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

#[cfg(test)]
mod tests {
    use super::Extent;

    #[test]
    fn pieces_take_whole_strips_or_parts_of_one() {
        let pieces = |extent: Extent| -> Vec<_> {
            extent.pieces(10).map(|(piece, at)| (piece.offset, piece.len, piece.strips, at)).collect()
        };
        assert_eq!(pieces(Extent { offset: 1, len: 4, strips: 3, stride: 50 }), [(1, 4, 2, 0), (101, 4, 1, 8)]);
        assert_eq!(pieces(Extent::contiguous(5, 23)), [(5, 10, 1, 0), (15, 10, 1, 10), (25, 3, 1, 20)]);
    }
}
