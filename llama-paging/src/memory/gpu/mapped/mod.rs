//! A device with virtual memory. A buffer's addresses are reserved once, and physical memory comes and goes under them.
//!
//! Attention reads masked cells, so blocks that hold nothing and lie within its reach all share one granule of zeros.

mod lanes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use llama_cpp_sys_2::ggml_backend_buffer_t;

pub(in crate::memory) use lanes::Lane;
pub(super) use lanes::Lanes;

use super::ledger::SpanUse;
use super::paged::{Backing, Surplus};
use super::shell;
use super::stock::StockBuffer;
use crate::error::Result;
use crate::layout::{Extent, Span, SpanKind};
use crate::sync::lock;

/// The most granules in a chunk of KV. Mapping costs as much for one as for this many.
const MAX_CHUNK_GRANULES: usize = 16;
/// The granules in a span of a compute buffer.
const SCRATCH_GRANULES: usize = 4;

/// A driver's calls. Ranges are of the device's addresses, in whole granules.
pub(in crate::memory) trait Driver: Send + Sync {
    /// The least that can be mapped. It divides [`FRAME`](crate::layout::FRAME).
    fn granule(&self) -> usize;

    /// Returns the first of `len` addresses that have no memory.
    fn reserve(&self, len: usize) -> Result<usize>;

    fn unreserve(&self, addresses: Range<usize>) -> Result<()>;

    /// Physical memory, which holds anything. It lasts until it is both released and unmapped.
    fn create(&self, len: usize) -> Result<u64>;

    fn release(&self, memory: u64) -> Result<()>;

    /// Puts all of `memory` under addresses that have none.
    fn map(&self, addresses: Range<usize>, memory: u64) -> Result<()>;

    /// Lets kernels and transfers reach addresses that have been mapped.
    fn allow(&self, addresses: Range<usize>, write: bool) -> Result<()>;

    /// The range is made of whole mappings.
    fn unmap(&self, addresses: Range<usize>) -> Result<()>;

    /// It is complete when it returns.
    fn zero(&self, addresses: &[Extent]) -> Result<()>;

    /// A lane of one granule.
    fn new_lane(&self) -> Result<Box<dyn Lane>>;
}

pub(super) fn scratch_spans(size: usize, granule: usize) -> Vec<Span> {
    let (len, step) = (size.next_multiple_of(granule), SCRATCH_GRANULES * granule);
    (0..len).step_by(step).map(|start| Span { range: start..len.min(start + step), kind: SpanKind::Tensors }).collect()
}

/// What is under a chunk's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Under {
    Nothing,
    Zeros,
    Own,
}

/// Physical memory, which its mappings keep alive once this is dropped.
struct Physical {
    lanes: Arc<Lanes>,
    handle: u64,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let Err(error) = self.lanes.driver.release(self.handle) {
            tracing::error!(%error, "cannot release a device's memory");
        }
    }
}

pub(super) struct Mapped {
    stand_in: Arc<StockBuffer>,
    lanes: Arc<Lanes>,
    /// The last granule is where the shared zeros are written.
    addresses: Range<usize>,
    is_kv: bool,
    /// The chunks that are mapped, by their start. It is never held across a driver's call.
    mapped: Mutex<BTreeMap<usize, (usize, Under)>>,
    /// KV has them for as long as it has any memory, so that giving a block back never needs more.
    zeros: Mutex<Option<Physical>>,
    /// Reads share it. Unmapping has it alone, since a block that holds nothing may be read while its chunk goes.
    reads: RwLock<()>,
    resident: AtomicU64,
}

impl Mapped {
    pub fn new(stand_in: Arc<StockBuffer>, lanes: Arc<Lanes>, spans: &[Span], is_kv: bool) -> Result<Self> {
        let granule = lanes.driver.granule();
        let len = spans.last().map_or(0, |span| span.range.end).next_multiple_of(granule) + granule;
        let base = lanes.driver.reserve(len)?;
        lanes.add_user();
        let (mapped, zeros, reads, resident) = Default::default();
        Ok(Self { stand_in, lanes, addresses: base..base + len, is_kv, mapped, zeros, reads, resident })
    }

    fn driver(&self) -> &dyn Driver {
        &*self.lanes.driver
    }

    fn absolute(&self, range: &Range<usize>) -> Range<usize> {
        self.addresses.start + range.start..self.addresses.start + range.end
    }

    fn on_device(&self, extent: Extent) -> Extent {
        Extent { offset: self.addresses.start + extent.offset, ..extent }
    }

    fn zeros_range(&self) -> Range<usize> {
        self.addresses.len() - self.driver().granule()..self.addresses.len()
    }

    /// The chunks that are not as their use calls for: each with what is under it, and what should be.
    fn changes(&self, spans: &[SpanUse]) -> Vec<(Range<usize>, Under, Under)> {
        let (mapped, mut changes) = (lock(&self.mapped), Vec::new());
        for span in spans {
            let (last, one_stream) =
                (span.last_committed(), matches!(span.span.kind, SpanKind::Blocks { streams: 1, .. }));
            for (index, chunk) in span.chunks.iter().enumerate() {
                // A graph reads one stream up to a block that is committed, and restores all that is evicted before it.
                let may_be_read = |last| self.is_kv && (!one_stream || (index < last && chunk.evicted == 0));
                let wanted = match () {
                    () if chunk.committed > 0 => Under::Own,
                    () if last.is_some_and(may_be_read) => Under::Zeros,
                    () => Under::Nothing,
                };
                let now = mapped.get(&chunk.range.start).map_or(Under::Nothing, |&(_, under)| under);
                changes.extend((now != wanted).then(|| (chunk.range.clone(), now, wanted)));
            }
        }
        changes
    }

    fn note(&self, range: &Range<usize>, under: Under) {
        let mut mapped = lock(&self.mapped);
        let old = if under == Under::Nothing {
            mapped.remove(&range.start)
        } else {
            mapped.insert(range.start, (range.end, under))
        };
        let size_if = |is_own: bool| if is_own { range.len() as u64 } else { 0 };
        self.resident.fetch_add(size_if(under == Under::Own), Relaxed);
        self.resident.fetch_sub(size_if(old.is_some_and(|(_, old)| old == Under::Own)), Relaxed);
    }

    fn create(&self, len: usize) -> Result<Physical> {
        Ok(Physical { handle: self.driver().create(len)?, lanes: self.lanes.clone() })
    }

    /// Maps `memory` again and again over a range, or leaves the range with nothing.
    fn map(&self, range: &Range<usize>, memory: &Physical, len: usize, under: Under) -> Result<()> {
        let (addresses, mut end) = (self.absolute(range), self.addresses.start + range.start);
        let mut map_all = || {
            while end < addresses.end {
                self.driver().map(end..end + len, memory.handle)?;
                end += len;
            }
            self.driver().allow(addresses.clone(), under == Under::Own)?;
            let fresh_kv = self.is_kv && under == Under::Own;
            if fresh_kv { self.driver().zero(&[Extent::contiguous(addresses.start, len)]) } else { Ok(()) }
        };
        match map_all() {
            Ok(()) => self.note(range, under),
            Err(error) if end == addresses.start => return Err(error),
            Err(error) => return self.driver().unmap(addresses.start..end).and(Err(error)),
        }
        Ok(())
    }

    fn unmap(&self, range: &Range<usize>) -> Result<()> {
        let _alone = self.reads.write().unwrap_or_else(PoisonError::into_inner);
        self.driver().unmap(self.absolute(range)).map(|()| self.note(range, Under::Nothing))
    }

    fn apply(&self, changes: &[(Range<usize>, Under, Under)], zeros: &mut Option<Physical>) -> Result<()> {
        let granule = self.driver().granule();
        if self.is_kv && zeros.is_none() && changes.iter().any(|change| change.2 != Under::Nothing) {
            let memory = self.create(granule)?;
            self.map(&self.zeros_range(), &memory, granule, Under::Own)?;
            *zeros = Some(memory);
        }
        let unmaps = changes.iter().any(|change| change.1 != Under::Nothing);
        let _paused = unmaps.then(|| self.stand_in.buffer_type.pause()).transpose()?;
        for (range, now, wanted) in changes {
            // If the card is full, zeros that a graph may be about to read stay where they are.
            let own = (*wanted == Under::Own).then(|| self.create(range.len())).transpose()?;
            if *now != Under::Nothing {
                self.unmap(range)?;
            }
            match (own, &*zeros) {
                (Some(own), _) => self.map(range, &own, range.len(), Under::Own)?,
                (None, Some(zeros)) if *wanted == Under::Zeros => self.map(range, zeros, granule, Under::Zeros)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The parts of an extent that have memory of their own. One with strips lies within a chunk.
    fn owned_parts(&self, extent: Extent) -> Vec<Extent> {
        let mapped = lock(&self.mapped);
        let before_end = mapped.range(..extent.end()).rev().take_while(|(_, (end, _))| *end > extent.offset);
        let owned = before_end.filter(|(_, (_, under))| *under == Under::Own);
        owned.map(|(&start, &(end, _))| extent.within(&(start..end))).collect()
    }
}

impl Backing for Mapped {
    fn outer_buffer(&self, len: usize) -> ggml_backend_buffer_t {
        shell::new(&self.stand_in, self.addresses.start, len)
    }

    /// Chunks of KV grow with their distance from the start of a stream, so at most half of its memory is unused.
    fn cut(&self, span: &Span) -> Vec<Range<usize>> {
        let granule = self.driver().granule();
        let end = span.range.end.next_multiple_of(granule);
        let SpanKind::Blocks { block_bytes, streams } = span.kind else {
            return std::iter::once(span.range.start..end).collect();
        };
        let stream_bytes = span.range.len() / block_bytes / streams * block_bytes;
        let (mut chunks, mut start) = (Vec::new(), span.range.start);
        while start < end {
            let within = (start - span.range.start) % stream_bytes;
            let to_next_stream = (stream_bytes - within) / granule;
            let granules = (within / granule).min(MAX_CHUNK_GRANULES).min(to_next_stream).max(1);
            chunks.push(start..end.min(start + granules * granule));
            start += granules * granule;
        }
        chunks
    }

    fn chunks_with(&self, _: &SpanUse, chunk: usize) -> Range<usize> {
        chunk..chunk + 1
    }

    fn allocated(&self, span: &SpanUse, offset: usize) -> usize {
        span.chunks[span.chunk_at(offset)].range.len()
    }

    fn resident_bytes(&self) -> u64 {
        self.resident.load(Relaxed)
    }

    fn growth(&self, spans: &[SpanUse]) -> u64 {
        let fresh =
            self.changes(spans).into_iter().filter(|change| change.2 == Under::Own).map(|change| change.0.len());
        let needs_zeros = self.is_kv && !spans.is_empty() && self.resident_bytes() == 0;
        (fresh.sum::<usize>() + if needs_zeros { self.driver().granule() } else { 0 }) as u64
    }

    fn surplus(&self, spans: &[SpanUse]) -> u64 {
        let unused = self.changes(spans).into_iter().filter(|change| change.1 == Under::Own);
        // The shared zeros go with the last chunk.
        let all_unused = spans.iter().all(|span| span.last_committed().is_none());
        if all_unused { self.resident_bytes() } else { unused.map(|change| change.0.len() as u64).sum() }
    }

    fn adjust(&self, spans: &[SpanUse], surplus: Surplus) -> Result<()> {
        let (mut zeros, mut changes) = (lock(&self.zeros), self.changes(spans));
        changes.retain(|change| surplus != Surplus::Keep || change.1 != Under::Own);
        self.apply(&changes, &mut zeros)?;
        if zeros.is_some() && lock(&self.mapped).len() == 1 {
            self.unmap(&self.zeros_range())?;
            *zeros = None;
        }
        Ok(())
    }

    fn zero(&self, extents: &[Extent]) -> Result<()> {
        let parts = extents.iter().flat_map(|&extent| self.owned_parts(extent));
        self.driver().zero(&parts.map(|part| self.on_device(part)).collect::<Vec<_>>())
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        let _shared = self.reads.read().unwrap_or_else(PoisonError::into_inner);
        let parts = self.owned_parts(extent);
        if parts.iter().map(Extent::bytes).sum::<usize>() < out.len() {
            out.fill(0);
        }
        let mut download = |part: Extent| {
            self.lanes.download(self.on_device(part), &mut out[part.offset - extent.offset..][..part.bytes()])
        };
        parts.into_iter().try_for_each(&mut download)
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        self.lanes.upload(self.on_device(extent), data)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let mapped: Vec<_> = lock(&self.mapped).iter().map(|(&start, &(end, _))| start..end).collect();
        let unmapped = mapped.iter().try_for_each(|range| self.unmap(range));
        if let Err(error) = unmapped.and_then(|()| self.driver().unreserve(self.addresses.clone())) {
            tracing::error!(%error, "cannot free a device's memory");
        }
        self.lanes.remove_user();
    }
}
