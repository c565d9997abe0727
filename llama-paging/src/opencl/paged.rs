//! The memory of a paged buffer: slabs that exist while any of their extents is committed.
//!
//! A span of tensors is one slab. A KV tensor has several, and kernels find its blocks in a table,
//! where a block without memory has the address 0.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::allocation::{Allocation, Charge};
use super::error::{OpenClError, Result};
use super::gpu::Gpu;
use super::lane::Lane;
use super::{kv_codec, lock};
use crate::codec::{BlockShape, Format};
use crate::error::Result as PagerResult;
use crate::memory::{Extent, Fill, Memory, Release, Span, SpanKind, Staging};

/// Where a kernel finds a byte of a buffer: the first three fields of `Tensor` in `kernels/tensor.cl`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Place {
    pub address: u64,
    pub table: u64,
    pub block: u64,
}

pub(super) struct Paged {
    gpu: Arc<Gpu>,
    spans: Vec<Region>,
    /// The bytes that each slab covers, in order.
    slabs: Vec<Range<usize>>,
    /// The block tables of all spans, as kernels see them.
    tables: Option<(Charge, Allocation)>,
    state: Mutex<State>,
}

struct Region {
    span: Span,
    slabs: Range<usize>,
    /// Its part of the block tables.
    entries: Range<usize>,
}

struct State {
    slabs: Vec<Option<Slab>>,
    entries: Vec<u64>,
    /// For each span, whether the device's table is behind `entries`.
    stale: Vec<bool>,
    resident: u64,
    damage: Option<OpenClError>,
}

struct Slab {
    allocation: Arc<Allocation>,
    committed: usize,
}

/// How many bytes of a KV tensor the slab at `offset` covers.
fn slab_len(gpu: &Gpu, offset: usize, block: usize) -> usize {
    if gpu.shares_memory {
        return block;
    }
    // A plain buffer costs a round trip to the device, so slabs grow, leaving at most a fifth unused.
    let granule = gpu.tuning.granule;
    ((offset / 4 / granule).max(1) * granule).max(block.next_multiple_of(granule)) / block * block
}

impl Paged {
    pub fn new(gpu: &Arc<Gpu>, spans: &[Span]) -> Result<Self> {
        let (mut regions, mut slabs, mut entries) = (Vec::new(), Vec::new(), 0);
        for span in spans {
            let (first_slab, first_entry, Range { start, end }) = (slabs.len(), entries, span.range.clone());
            match span.kind {
                SpanKind::Tensors => slabs.push(start..end),
                SpanKind::Blocks { block_bytes } => {
                    entries += (end - start).div_ceil(block_bytes);
                    let mut next = start;
                    while next < end {
                        slabs.push(next..end.min(next + slab_len(gpu, next - start, block_bytes)));
                        next = slabs[slabs.len() - 1].end;
                    }
                }
            }
            regions.push(Region { span: span.clone(), slabs: first_slab..slabs.len(), entries: first_entry..entries });
        }
        let tables = (entries > 0).then(|| Allocation::new(gpu, entries * 8)).transpose()?;
        let tables = tables.map(|tables| (Charge::new(&gpu.overhead, tables.cost()), tables));
        let state = State {
            slabs: slabs.iter().map(|_| None).collect(),
            entries: vec![0; entries],
            stale: vec![true; spans.len()],
            resident: 0,
            damage: None,
        };
        Ok(Self { gpu: gpu.clone(), spans: regions, slabs, tables, state: Mutex::new(state) })
    }

    fn span_of(&self, offset: usize) -> usize {
        self.spans.partition_point(|region| region.span.range.start <= offset).saturating_sub(1)
    }

    fn slab_of(&self, offset: usize) -> usize {
        self.slabs.partition_point(|slab| slab.start <= offset).saturating_sub(1)
    }

    /// Cuts an extent at the borders of slabs. Each part counts from its slab's start.
    fn parts(&self, extent: Extent) -> impl Iterator<Item = (usize, Extent)> {
        let end = extent.offset + extent.len;
        let slabs = self.slabs.iter().enumerate().skip(self.slab_of(extent.offset));
        slabs.take_while(move |(_, slab)| slab.start < end).map(move |(index, slab)| {
            let start = extent.offset.max(slab.start);
            (index, Extent { offset: start - slab.start, len: end.min(slab.end).saturating_sub(start), ..extent })
        })
    }

    fn allocation(&self, slab: usize) -> Option<Arc<Allocation>> {
        lock(&self.state).slabs[slab].as_ref().map(|slab| slab.allocation.clone())
    }

    /// Runs `transfer` on each part of an extent, with the bytes of the packed data that belong to it.
    fn each_part(
        &self,
        extent: Extent,
        mut transfer: impl FnMut(&Lane, Option<&Allocation>, Extent, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (lane, mut done) = (self.gpu.lane()?, 0);
        // Strips that cross slabs are not packed slab by slab.
        let crosses = extent.ranges().last().is_some_and(|last| last.end > self.slabs[self.slab_of(extent.offset)].end);
        let pieces: Vec<_> = if crosses {
            extent.ranges().map(|range| Extent::contiguous(range.start, range.len())).collect()
        } else {
            vec![extent]
        };
        for (slab, part) in pieces.into_iter().flat_map(|piece| self.parts(piece)) {
            transfer(&lane, self.allocation(slab).as_deref(), part, done..done + part.bytes())?;
            done += part.bytes();
        }
        if done == extent.bytes() {
            Ok(())
        } else {
            Err(OpenClError::Unsupported(format!("find {extent:?} in a buffer")))
        }
    }

    fn zero(&self, extents: &[Extent]) -> Result<()> {
        extents.iter().try_for_each(|&extent| {
            self.each_part(extent, |lane, slab, part, _| slab.map_or(Ok(()), |slab| slab.fill(&lane.queue, part, 0)))
        })
    }

    /// Enters the blocks of an extent in the table, or takes them out.
    fn enter(&self, state: &mut State, extent: Extent, present: bool) {
        let span = self.span_of(extent.offset);
        let Region { span: Span { range, kind: SpanKind::Blocks { block_bytes } }, entries, .. } = &self.spans[span]
        else {
            return;
        };
        for offset in (extent.offset..extent.offset + extent.len).step_by(*block_bytes) {
            let index = self.slab_of(offset);
            let slab = state.slabs[index].as_ref().filter(|_| present);
            let address = slab.map_or(0, |slab| slab.allocation.address + (offset - self.slabs[index].start) as u64);
            state.entries[entries.start + (offset - range.start) / block_bytes] = address;
        }
        state.stale[span] = true;
    }

    /// The slabs that `extents` need and that do not exist, each with whether it will hold strips.
    fn missing(&self, extents: &[Extent]) -> Vec<(usize, bool)> {
        let state = lock(&self.state);
        let parts = extents.iter().flat_map(|&extent| self.parts(extent));
        let mut missing: Vec<_> = parts
            .filter(|(slab, _)| state.slabs[*slab].is_none())
            .map(|(slab, part)| (slab, part.strips > 1))
            .collect();
        missing.sort_unstable();
        missing.dedup_by_key(|(slab, _)| *slab);
        missing
    }

    /// Where the next kernel of `lane` finds `offset`. Brings the device's block table up to date.
    pub fn place(&self, lane: &mut Lane, offset: usize) -> Result<Place> {
        let span = self.span_of(offset);
        let Region { span: Span { range, kind }, slabs, entries } = &self.spans[span];
        let (mut state, within) = (lock(&self.state), (offset - range.start) as u64);
        state.damage.clone().map_or(Ok(()), Err)?;
        let (SpanKind::Blocks { block_bytes }, Some((_, tables))) = (kind, &self.tables) else {
            let absent = || OpenClError::Unsupported("compute on memory that is not restored".to_owned());
            let allocation = &state.slabs[slabs.start].as_ref().ok_or_else(absent)?.allocation;
            lane.holds(allocation);
            return Ok(Place { address: allocation.address + within, ..Place::default() });
        };
        if state.stale[span] {
            // On another queue, so as not to wait for the kernels so far: a table changes only between pieces
            // of a graph, or in entries that the piece does not use.
            let bytes: Vec<u8> = state.entries[entries.clone()].iter().flat_map(|entry| entry.to_le_bytes()).collect();
            tables.write(&self.gpu.lane()?.queue, Extent::contiguous(entries.start * 8, bytes.len()), &bytes)?;
            state.stale[span] = false;
        }
        lane.uses(tables);
        state.slabs[slabs.clone()].iter().flatten().for_each(|slab| lane.holds(&slab.allocation));
        Ok(Place { address: within, table: tables.address + entries.start as u64 * 8, block: *block_bytes as u64 })
    }

    /// A block that is not committed reads as zeros, whatever its slab holds.
    fn blank_absent_blocks(&self, extent: Extent, out: &mut [u8]) {
        let Region { span, entries, .. } = &self.spans[self.span_of(extent.offset)];
        let SpanKind::Blocks { block_bytes } = span.kind else { return };
        let state = lock(&self.state);
        for (range, strip) in extent.ranges().zip(out.chunks_mut(extent.len.max(1))) {
            let (start, end) = (range.start - span.range.start, range.end - span.range.start);
            let blocks = (start / block_bytes..end.div_ceil(block_bytes)).take_while(|block| *block < entries.len());
            for block in blocks.filter(|block| state.entries[entries.start + block] == 0) {
                strip[start.max(block * block_bytes) - start..end.min((block + 1) * block_bytes) - start].fill(0);
            }
        }
    }

    /// The device's address of a committed block, if it is in one piece.
    fn block_address(&self, block: Extent) -> Option<u64> {
        let (slab, part) = self.parts(block).next().filter(|(_, part)| part.strips == 1 && part.len == block.len)?;
        Some(self.allocation(slab)?.address + part.offset as u64)
    }

    /// Transposed values have no table, so a block of them that holds no token has to hold zeros.
    fn clear_strips(&self, extents: &[Extent]) {
        let strips: Vec<_> = extents.iter().copied().filter(|extent| extent.strips > 1).collect();
        if let Err(error) = self.zero(&strips) {
            lock(&self.state).damage = Some(error);
        }
    }
}

impl Memory for Paged {
    fn resident_bytes(&self) -> u64 {
        lock(&self.state).resident
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        self.missing(extents).iter().map(|(slab, _)| self.gpu.cost(self.slabs[*slab].len())).sum()
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> PagerResult<()> {
        // Allocations are slow, and graphs go on meanwhile: only the pager's lock is held.
        let mut fresh = Vec::new();
        for (slab, has_strips) in self.missing(extents) {
            let allocation = Allocation::new(&self.gpu, self.slabs[slab].len())?;
            if has_strips {
                allocation.fill(&self.gpu.lane()?.queue, Extent::contiguous(0, allocation.len), 0)?;
            }
            fresh.push((slab, Arc::new(allocation)));
        }
        let mut state = lock(&self.state);
        for (slab, allocation) in fresh {
            state.resident += allocation.cost();
            state.slabs[slab] = Some(Slab { allocation, committed: 0 });
        }
        for (slab, part) in extents.iter().flat_map(|&extent| self.parts(extent)) {
            state.slabs[slab].iter_mut().for_each(|slab| slab.committed += part.bytes());
        }
        drop(state);
        if fill == Fill::Zeros
            && let Err(error) = self.zero(extents)
        {
            self.release(extents, Release::Evicted);
            return Err(error.into());
        }
        let mut state = lock(&self.state);
        extents.iter().for_each(|&extent| self.enter(&mut state, extent, true));
        Ok(())
    }

    fn release(&self, extents: &[Extent], why: Release) {
        let mut freed = Vec::new();
        let mut state = lock(&self.state);
        for &extent in extents {
            self.enter(&mut state, extent, false);
            for (index, part) in self.parts(extent) {
                state.slabs[index].iter_mut().for_each(|slab| slab.committed -= part.bytes().min(slab.committed));
                freed.extend(state.slabs[index].take_if(|slab| slab.committed == 0));
            }
        }
        state.resident -= freed.iter().map(|slab| slab.allocation.cost()).sum::<u64>();
        drop(state);
        if why == Release::Emptied {
            self.clear_strips(extents);
        }
    }

    fn forget(&self, extents: &[Extent]) {
        self.clear_strips(extents);
    }

    fn allocation_of(&self, offset: usize) -> usize {
        self.slab_of(offset)
    }

    fn host_address(&self, offset: usize) -> Option<*mut u8> {
        let slab = self.slab_of(offset);
        self.allocation(slab)?.host_address(offset - self.slabs[slab].start)
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> PagerResult<()> {
        self.each_part(extent, |lane, slab, part, bytes| match slab {
            Some(slab) => slab.read(&lane.queue, part, &mut out[bytes]),
            None => {
                out[bytes].fill(0);
                Ok(())
            }
        })?;
        self.blank_absent_blocks(extent, out);
        Ok(())
    }

    fn write(&self, extent: Extent, data: &[u8]) -> PagerResult<()> {
        let absent = || OpenClError::Unsupported("write to memory that is not committed".to_owned());
        Ok(self.each_part(extent, |lane, slab, part, bytes| {
            slab.ok_or_else(absent)?.write(&lane.queue, part, &data[bytes])
        })?)
    }

    fn staging(&self, len: usize) -> Option<Staging> {
        if self.gpu.shares_memory { None } else { Some(Box::new(self.gpu.pinned.borrow(len).ok()?)) }
    }

    fn write_encoded(&self, blocks: &[(Extent, &[u8])], format: Format, shape: BlockShape) -> PagerResult<bool> {
        // With shared memory no bus is in the way, and the CPU is free while the device computes.
        let addressed = blocks.iter().map(|&(block, encoded)| Some((self.block_address(block)?, encoded)));
        match (addressed.collect::<Option<Vec<_>>>(), blocks.first()) {
            (Some(addressed), Some((first, _))) if !self.gpu.shares_memory => {
                Ok(kv_codec::decode(&self.gpu, &addressed, first.len, format, shape)?)
            }
            _ => Ok(false),
        }
    }

    fn read_encoded(&self, block: Extent, format: Format, shape: BlockShape) -> PagerResult<Option<Vec<u8>>> {
        match self.block_address(block).filter(|_| !self.gpu.shares_memory) {
            Some(address) => Ok(kv_codec::encode(&self.gpu, address, block.len, format, shape)?),
            None => Ok(None),
        }
    }

    fn is_device(&self) -> bool {
        true
    }
}
