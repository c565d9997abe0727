//! Which slabs of a paged buffer exist, and which bytes a new one would cover.
//!
//! The buffer is cut into groups that never change, and which the planner keeps or evicts whole. A group is one slab
//! until it is thinned. From then on its new slabs are small, so that a few blocks do not hold a large one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::gpu::Gpu;
use super::slab::Slab;
use crate::layout::{Extent, Span, SpanKind};

struct Group {
    bytes: Range<usize>,
    /// The length of its slabs once it is thinned.
    thin_len: usize,
    is_thinned: bool,
}

impl Group {
    fn slab_at(&self, offset: usize, is_thinned: bool) -> Range<usize> {
        let len = if is_thinned { self.thin_len } else { self.bytes.len() }.max(1);
        let start = offset - (offset - self.bytes.start) % len;
        start..(start + len).min(self.bytes.end)
    }
}

pub(super) struct Entry {
    pub bytes: Range<usize>,
    pub slab: Arc<Slab>,
    pub committed: usize,
}

pub(super) struct SlabMap {
    groups: Vec<Group>,
    /// By where they start.
    entries: BTreeMap<usize, Entry>,
}

/// How many bytes of a KV tensor of `len` bytes the group at `offset` covers.
fn group_len(gpu: &Gpu, offset: usize, len: usize, block: usize) -> usize {
    // Each plain buffer costs a return a third of a millisecond on NVIDIA. So slabs double up to this size,
    // leaving at most half unused, and later ones are a quarter of what came before.
    const LARGE: usize = 16 << 20;
    let (granule, rest) = (gpu.tuning.granule, len - offset);
    let grown = offset.min(LARGE.max(offset / 4)).max(block).next_multiple_of(granule);
    match grown / block * block {
        _ if gpu.shares_memory => block.min(rest),
        slab if slab + slab / 4 >= rest => rest,
        slab => slab,
    }
}

impl SlabMap {
    pub fn new(gpu: &Gpu, spans: &[Span]) -> Self {
        let mut groups = Vec::new();
        for Span { range, kind } in spans {
            let (SpanKind::Blocks { block_bytes, .. } | SpanKind::Compact { block_bytes, .. }) = *kind else {
                groups.push(Group { bytes: range.clone(), thin_len: range.len(), is_thinned: false });
                continue;
            };
            let (mut next, thin_len) = (range.start, group_len(gpu, 0, usize::MAX, block_bytes));
            while next < range.end {
                let end = next + group_len(gpu, next - range.start, range.len(), block_bytes);
                groups.push(Group { bytes: next..end, thin_len, is_thinned: false });
                next = end;
            }
        }
        Self { groups, entries: BTreeMap::new() }
    }

    pub fn group_of(&self, offset: usize) -> usize {
        self.groups.partition_point(|group| group.bytes.start <= offset).saturating_sub(1)
    }

    fn groups_in(&self, span: &Range<usize>) -> Range<usize> {
        self.group_of(span.start)..self.groups.partition_point(|group| group.bytes.start < span.end)
    }

    pub fn thin(&mut self, span: &Range<usize>) {
        let groups = self.groups_in(span);
        self.groups[groups].iter_mut().for_each(|group| group.is_thinned = true);
    }

    /// What all of a span takes from the device, before it is thinned or after.
    pub fn cost(&self, gpu: &Gpu, span: &Range<usize>, is_thinned: bool) -> u64 {
        let (mut cost, mut next) = (0, span.start);
        while next < span.end {
            let slab = self.groups[self.group_of(next)].slab_at(next, is_thinned);
            (cost, next) = (cost + gpu.cost(slab.len()), slab.end);
        }
        cost
    }

    /// Cuts an extent at the borders of slabs, whether they exist or not. Each part counts from its slab's start.
    pub fn parts(&self, extent: Extent) -> Vec<(Range<usize>, Extent)> {
        let (mut parts, mut next, end) = (Vec::new(), extent.offset, extent.offset + extent.len);
        while let Some(group) =
            self.groups.get(self.group_of(next)).filter(|group| next < end && group.bytes.contains(&next))
        {
            let slab = self.at(next).map_or_else(|| group.slab_at(next, group.is_thinned), |entry| entry.bytes.clone());
            let part = Extent { offset: next - slab.start, len: end.min(slab.end) - next, ..extent };
            next = slab.end;
            parts.push((slab, part));
        }
        parts
    }

    /// The slab that holds `offset`, if it exists.
    pub fn at(&self, offset: usize) -> Option<&Entry> {
        self.entries.range(..=offset).next_back().map(|(_, entry)| entry).filter(|entry| offset < entry.bytes.end)
    }

    /// The slabs that exist in a span or a group.
    pub fn within(&self, bytes: &Range<usize>) -> impl Iterator<Item = &Entry> {
        self.entries.range(bytes.clone()).map(|(_, entry)| entry)
    }

    pub fn beside(&self, offset: usize) -> impl Iterator<Item = &Entry> {
        self.within(&self.groups[self.group_of(offset)].bytes)
    }

    /// The slabs that `extents` need and that do not exist, each with whether it will hold strips.
    pub fn missing(&self, extents: &[Extent]) -> Vec<(Range<usize>, bool)> {
        let parts = extents.iter().flat_map(|&extent| self.parts(extent));
        let mut missing: Vec<_> = parts
            .filter(|(slab, _)| !self.entries.contains_key(&slab.start))
            .map(|(slab, part)| (slab, part.strips > 1))
            .collect();
        missing.sort_unstable_by_key(|(slab, _)| slab.start);
        missing.dedup_by_key(|(slab, _)| slab.start);
        missing
    }

    pub fn insert(&mut self, bytes: Range<usize>, slab: Slab) {
        self.entries.insert(bytes.start, Entry { bytes, slab: Arc::new(slab), committed: 0 });
    }

    /// Its slabs exist.
    pub fn commit(&mut self, extent: Extent) {
        for (slab, part) in self.parts(extent) {
            self.entries.entry(slab.start).and_modify(|entry| entry.committed += part.bytes());
        }
    }

    /// Takes out the slabs in which nothing is left.
    pub fn release(&mut self, extent: Extent) -> Vec<Entry> {
        let parts = self.parts(extent);
        let emptied = |(slab, part): (Range<usize>, Extent)| {
            let entry = self.entries.get_mut(&slab.start)?;
            entry.committed = entry.committed.saturating_sub(part.bytes());
            if entry.committed == 0 { self.entries.remove(&slab.start) } else { None }
        };
        parts.into_iter().filter_map(emptied).collect()
    }
}
