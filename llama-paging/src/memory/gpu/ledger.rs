//! How much of each chunk of a buffer is in use. A chunk is the step by which a span's memory grows.

use std::ops::Range;

use crate::layout::{Extent, Span, SpanKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    pub range: Range<usize>,
    /// Its bytes that are committed, and those that are evicted KV.
    pub committed: usize,
    pub evicted: usize,
}

/// A span and its chunks, which are sorted and cover it.
#[derive(Clone)]
pub(super) struct SpanUse {
    pub index: usize,
    pub span: Span,
    pub chunks: Vec<Chunk>,
}

impl SpanUse {
    /// The index of the last chunk that has anything committed.
    pub fn last_committed(&self) -> Option<usize> {
        self.chunks.iter().rposition(|chunk| chunk.committed > 0)
    }

    pub fn chunk_at(&self, offset: usize) -> usize {
        self.chunks.partition_point(|chunk| chunk.range.end <= offset)
    }

    /// Passes each chunk under an extent, and the extent's bytes in it.
    fn count(&mut self, extent: Extent, change: &impl Fn(&mut Chunk, usize)) {
        if self.span.kind == SpanKind::Tensors {
            return change(&mut self.chunks[0], extent.bytes());
        }
        let (first, end) = (self.chunk_at(extent.offset), extent.end() + self.span.kind.overread());
        for chunk in self.chunks[first..].iter_mut().take_while(|chunk| chunk.range.start < end) {
            change(chunk, end.min(chunk.range.end) - extent.offset.max(chunk.range.start));
        }
    }
}

pub(super) struct Ledger(Vec<SpanUse>);

impl Ledger {
    /// `cut` gives a span's chunks: a single one, unless it is of blocks.
    pub fn new(spans: &[Span], cut: impl Fn(&Span) -> Vec<Range<usize>>) -> Self {
        let unused = |(index, span): (usize, &Span)| {
            let chunks = cut(span).into_iter().map(|range| Chunk { range, committed: 0, evicted: 0 }).collect();
            SpanUse { index, span: span.clone(), chunks }
        };
        Self(spans.iter().enumerate().map(unused).collect())
    }

    pub fn spans(&self) -> &[SpanUse] {
        &self.0
    }

    pub fn span_at(&self, offset: usize) -> &SpanUse {
        &self.0[self.0.partition_point(|used| used.span.range.start <= offset) - 1]
    }

    /// The spans under sorted `extents`, as they would be after `change`.
    pub fn with(&self, extents: &[Extent], change: impl Fn(&mut Chunk, usize)) -> Vec<SpanUse> {
        let mut changed: Vec<SpanUse> = Vec::new();
        for &extent in extents {
            let span = self.span_at(extent.offset);
            let position = changed.iter().rposition(|known| known.index == span.index).unwrap_or_else(|| {
                changed.push(span.clone());
                changed.len() - 1
            });
            changed[position].count(extent, &change);
        }
        changed
    }

    pub fn set(&mut self, spans: &[SpanUse]) {
        spans.iter().for_each(|span| self.0[span.index].chunks.clone_from(&span.chunks));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_counts_in_each_chunk_that_it_or_its_margin_reaches() {
        let committed = |block_bytes, block: usize| {
            let span = Span { range: 0..12_288, kind: SpanKind::Blocks { block_bytes, streams: 1 } };
            let ledger = Ledger::new(&[span], |_| vec![0..4096, 4096..8192, 8192..12_288]);
            let extent = Extent::contiguous(block * block_bytes, block_bytes);
            let after = ledger.with(&[extent], |chunk, bytes| chunk.committed += bytes);
            after[0].chunks.iter().map(|chunk| chunk.committed).collect::<Vec<_>>()
        };
        assert_eq!(committed(2048, 1), [2048, 0, 0]);
        assert_eq!(committed(1800, 1), [2296, 528, 0]);
        assert_eq!(committed(1800, 4), [0, 992, 1832]);
    }
}
