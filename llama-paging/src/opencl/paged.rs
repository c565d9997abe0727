//! The memory of a paged buffer: slabs that exist while any of their extents is committed.
//!
//! A span of tensors is one slab. A KV tensor has several, and kernels find its blocks in a table,
//! where a block without memory has the address 0.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::allocation::{Allocation, Charge};
use super::error::{OpenClError, Result};
use super::gpu::Gpu;
use super::kv_codec;
use super::lane::Lane;
use super::slab::Slab;
use crate::error::Result as PagerResult;
use crate::layout::{BlockShape, Extent, Format, Span, SpanKind};
use crate::memory::{Capabilities, Fill, Memory, Release};
use crate::sync::lock;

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
    spans: Vec<SpanIndex>,
    /// The bytes that each slab covers, in order.
    slabs: Vec<Range<usize>>,
    /// The block tables of all spans, as kernels see them.
    tables: Option<(Charge, Allocation)>,
    state: Mutex<State>,
    _counted: Charge,
}

/// Where a span's slabs and blocks are listed.
struct SpanIndex {
    span: Span,
    slabs: Range<usize>,
    /// Its part of the block tables.
    entries: Range<usize>,
}

struct State {
    /// The slabs that exist, each with the bytes of it that are committed.
    slabs: Vec<Option<(Arc<Slab>, usize)>>,
    /// For each KV block, whether it is committed.
    present: Vec<bool>,
    /// The block tables as the device has them. `u64::MAX` is never an address, and stands for unknown.
    uploaded: Vec<u64>,
    resident: u64,
    damage: Option<OpenClError>,
}

/// How many bytes of a KV tensor of `len` bytes the slab at `offset` covers.
fn slab_len(gpu: &Gpu, offset: usize, len: usize, block: usize) -> usize {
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

impl Paged {
    pub fn new(gpu: &Arc<Gpu>, spans: &[Span]) -> Result<Self> {
        let (mut indexed, mut slabs, mut entries) = (Vec::new(), Vec::new(), 0);
        for span in spans {
            let (first_slab, first_entry, Range { start, end }) = (slabs.len(), entries, span.range.clone());
            match span.kind {
                SpanKind::Tensors => slabs.push(start..end),
                SpanKind::Blocks { block_bytes, .. } | SpanKind::Compact { block_bytes, .. } => {
                    entries += (end - start).div_ceil(block_bytes);
                    let mut next = start;
                    while next < end {
                        slabs.push(next..next + slab_len(gpu, next - start, end - start, block_bytes));
                        next = slabs[slabs.len() - 1].end;
                    }
                }
            }
            indexed.push(SpanIndex {
                span: span.clone(),
                slabs: first_slab..slabs.len(),
                entries: first_entry..entries,
            });
        }
        let tables = (entries > 0).then(|| Allocation::new(gpu, entries * 8)).transpose()?;
        let tables = tables.map(|tables| (Charge::new(&gpu.overhead, tables.cost()), tables));
        let state = State {
            slabs: slabs.iter().map(|_| None).collect(),
            present: vec![false; entries],
            uploaded: vec![u64::MAX; entries],
            resident: 0,
            damage: None,
        };
        Ok(Self {
            gpu: gpu.clone(),
            spans: indexed,
            slabs,
            tables,
            state: Mutex::new(state),
            _counted: Charge::new(&gpu.paged_buffers, 1),
        })
    }

    fn span_of(&self, offset: usize) -> usize {
        self.spans.partition_point(|index| index.span.range.start <= offset).saturating_sub(1)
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

    fn slab(&self, index: usize) -> Option<Arc<Slab>> {
        lock(&self.state).slabs[index].as_ref().map(|(slab, _)| slab.clone())
    }

    /// The memory of a slab that is committed.
    fn allocation(&self, index: usize) -> Result<Arc<Allocation>> {
        let absent = || OpenClError::Unsupported("use memory that is not committed".to_owned());
        self.slab(index).ok_or_else(absent)?.get_or_allocate(&self.gpu).cloned()
    }

    /// Runs `transfer` on each part of an extent, with the bytes of the packed data that belong to it.
    fn each_part(
        &self,
        extent: Extent,
        mut transfer: impl FnMut(usize, Extent, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        // Strips that cross slabs are not packed slab by slab.
        let crosses = extent.ranges().last().is_some_and(|last| last.end > self.slabs[self.slab_of(extent.offset)].end);
        let pieces: Vec<_> = if crosses {
            extent.ranges().map(|range| Extent::contiguous(range.start, range.len())).collect()
        } else {
            vec![extent]
        };
        for (slab, part) in pieces.into_iter().flat_map(|piece| self.parts(piece)) {
            transfer(slab, part, done..done + part.bytes())?;
            done += part.bytes();
        }
        if done == extent.bytes() {
            Ok(())
        } else {
            Err(OpenClError::Unsupported(format!("find {extent:?} in a buffer")))
        }
    }

    fn zero(&self, extents: &[Extent]) -> Result<()> {
        let zero = |slab, part, _| self.allocation(slab)?.fill(&self.gpu.lane()?.queue, part, 0);
        extents.iter().try_for_each(|&extent| self.each_part(extent, zero))
    }

    /// Enters the blocks of an extent in the table, or takes them out.
    fn enter(&self, state: &mut State, extent: Extent, present: bool) {
        let SpanIndex { span, entries, .. } = &self.spans[self.span_of(extent.offset)];
        if let SpanKind::Blocks { block_bytes, .. } = span.kind {
            let first = entries.start + (extent.offset - span.range.start) / block_bytes;
            state.present[first..][..extent.len.div_ceil(block_bytes)].fill(present);
        }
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
        let SpanIndex { span: Span { range, kind }, slabs, entries } = &self.spans[self.span_of(offset)];
        let within = (offset - range.start) as u64;
        lock(&self.state).damage.clone().map_or(Ok(()), Err)?;
        let (&SpanKind::Blocks { block_bytes, .. }, Some((_, tables))) = (kind, &self.tables) else {
            let allocation = self.allocation(slabs.start)?;
            lane.holds(&allocation);
            return Ok(Place { address: allocation.address + within, ..Place::default() });
        };

        let (state, mut table) = (lock(&self.state), Vec::with_capacity(entries.len()));
        for index in slabs.clone() {
            let allocation = state.slabs[index].as_ref().and_then(|(slab, _)| slab.get());
            allocation.inspect(|allocation| lane.holds(allocation));
            for start in (0..self.slabs[index].len() as u64).step_by(block_bytes) {
                let present = allocation.filter(|_| state.present[entries.start + table.len()]);
                table.push(present.map_or(0, |allocation| allocation.address + start));
            }
        }
        if state.uploaded[entries.clone()] != table {
            // On another queue, so as not to wait for the kernels so far. They use no entry that has changed.
            let bytes: Vec<u8> = table.iter().flat_map(|entry| entry.to_le_bytes()).collect();
            // The engine asks for costs under its own lock, and must not wait for the driver.
            drop(state);
            tables.write(&self.gpu.lane()?.queue, Extent::contiguous(entries.start * 8, bytes.len()), &bytes)?;
            lock(&self.state).uploaded[entries.clone()].copy_from_slice(&table);
        }
        lane.uses(tables);
        Ok(Place { address: within, table: tables.address + entries.start as u64 * 8, block: block_bytes as u64 })
    }

    /// A block that is not committed reads as zeros, whatever its slab holds.
    fn blank_absent_blocks(&self, extent: Extent, out: &mut [u8]) {
        let SpanIndex { span, entries, .. } = &self.spans[self.span_of(extent.offset)];
        let SpanKind::Blocks { block_bytes, .. } = span.kind else { return };
        let state = lock(&self.state);
        for (range, strip) in extent.ranges().zip(out.chunks_mut(extent.len.max(1))) {
            let (start, end) = (range.start - span.range.start, range.end - span.range.start);
            let blocks = (start / block_bytes..end.div_ceil(block_bytes)).take_while(|block| *block < entries.len());
            for block in blocks.filter(|block| !state.present[entries.start + block]) {
                strip[start.max(block * block_bytes) - start..end.min((block + 1) * block_bytes) - start].fill(0);
            }
        }
    }

    /// Where committed blocks are, if the device is to run their codec and each is in one piece.
    fn codec_blocks(&self, blocks: impl Iterator<Item = Extent>) -> Result<Option<Vec<kv_codec::Block>>> {
        // With shared memory no bus is in the way, and the CPU is free while the device computes.
        let suits = |block: Extent, part: &Extent| !self.gpu.shares_memory && part.strips == 1 && part.len == block.len;
        let parts: Option<Vec<_>> =
            blocks.map(|block| self.parts(block).next().filter(|(_, part)| suits(block, part))).collect();
        let block =
            |(slab, part): (_, Extent)| Ok(kv_codec::Block { slab: self.allocation(slab)?, offset: part.offset });
        parts.map(|parts| parts.into_iter().map(block).collect()).transpose()
    }

    /// Transposed values have no table, so a block of them that holds no token has to hold zeros.
    fn clear_strips(&self, extents: &[Extent]) {
        let in_use = |extent: &Extent| self.slab(self.slab_of(extent.offset)).is_some_and(|slab| slab.get().is_some());
        let strips: Vec<_> = extents.iter().copied().filter(|extent| extent.strips > 1 && in_use(extent)).collect();
        if let Err(error) = self.zero(&strips) {
            lock(&self.state).damage = Some(error);
        }
    }
}

impl Memory for Paged {
    fn capabilities(&self) -> Capabilities {
        self.gpu.capabilities()
    }

    fn resident_bytes(&self) -> u64 {
        lock(&self.state).resident
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        self.missing(extents).iter().map(|(slab, _)| self.gpu.cost(self.slabs[*slab].len())).sum()
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> PagerResult<()> {
        let reserve = |(index, has_strips): (usize, bool)| {
            Ok((index, Slab::reserve(&self.gpu, self.slabs[index].len(), has_strips)?))
        };
        let fresh = self.missing(extents).into_iter().map(reserve).collect::<Result<Vec<_>>>()?;
        let mut state = lock(&self.state);
        for (index, slab) in fresh {
            state.resident += self.gpu.cost(self.slabs[index].len());
            state.slabs[index] = Some((Arc::new(slab), 0));
        }
        for &extent in extents {
            self.enter(&mut state, extent, true);
            for (index, part) in self.parts(extent) {
                state.slabs[index].iter_mut().for_each(|(_, committed)| *committed += part.bytes());
            }
        }
        drop(state);
        let filled = if fill == Fill::Zeros { self.zero(extents) } else { Ok(()) };
        Ok(filled.inspect_err(|_| self.release(extents, Release::Evicted))?)
    }

    fn release(&self, extents: &[Extent], why: Release) {
        let (mut freed, mut state) = (Vec::new(), lock(&self.state));
        for &extent in extents {
            self.enter(&mut state, extent, false);
            for (index, part) in self.parts(extent) {
                state.slabs[index]
                    .iter_mut()
                    .for_each(|(_, committed)| *committed = committed.saturating_sub(part.bytes()));
                if let Some(slab) = state.slabs[index].take_if(|(_, committed)| *committed == 0) {
                    state.resident -= self.gpu.cost(self.slabs[index].len());
                    freed.push(slab);
                }
            }
        }
        drop(state);
        if why != Release::Evicted {
            self.clear_strips(extents);
        }
    }

    fn forget(&self, extents: &[Extent]) {
        self.clear_strips(extents);
    }

    fn allocation_of(&self, offset: usize) -> usize {
        self.slab_of(offset)
    }

    fn slack(&self, offset: usize) -> u64 {
        let index = self.slab_of(offset);
        let committed = lock(&self.state).slabs[index].as_ref().map(|(_, committed)| *committed as u64);
        committed.map_or(0, |committed| self.gpu.cost(self.slabs[index].len()).saturating_sub(committed))
    }

    fn host_address(&self, offset: usize) -> Option<*mut u8> {
        let slab = Some(self.slab_of(offset)).filter(|_| self.gpu.shares_memory)?;
        // If there is no memory to be had, the transfer that the caller falls back on says so.
        self.allocation(slab).ok()?.host_address(offset - self.slabs[slab].start)
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> PagerResult<()> {
        self.each_part(extent, |slab, part, bytes| match self.slab(slab).as_deref().and_then(Slab::get) {
            Some(allocation) => allocation.read(&self.gpu.lane()?.queue, part, &mut out[bytes]),
            None => {
                out[bytes].fill(0);
                Ok(())
            }
        })?;
        self.blank_absent_blocks(extent, out);
        Ok(())
    }

    fn write(&self, extent: Extent, data: &[u8]) -> PagerResult<()> {
        Ok(self.each_part(extent, |slab, part, bytes| self.allocation(slab)?.upload(&self.gpu, part, &data[bytes]))?)
    }

    fn write_encoded(&self, blocks: &[(Extent, &[u8])], format: Format, shape: BlockShape) -> PagerResult<bool> {
        let targets = self.codec_blocks(blocks.iter().map(|(block, _)| *block))?;
        let Some((targets, (first, _))) = targets.zip(blocks.first()) else { return Ok(false) };
        let work: Vec<_> = targets.into_iter().zip(blocks.iter().map(|(_, encoded)| *encoded)).collect();
        Ok(kv_codec::decode(&self.gpu, &work, first.len, format, shape)?)
    }

    fn read_encoded(&self, block: Extent, format: Format, shape: BlockShape) -> PagerResult<Option<Vec<u8>>> {
        let Some(sources) = self.codec_blocks([block].into_iter())? else { return Ok(None) };
        Ok(kv_codec::encode(&self.gpu, &sources[0], block.len, format, shape)?)
    }
}
