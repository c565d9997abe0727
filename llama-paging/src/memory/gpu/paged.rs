//! A GPU's paged buffer: keeps the ledger, and has a route follow it.
//!
//! A back end computes after its calls have returned, so a unit may be unpinned while kernels still use it. Whatever
//! frees, zeroes or reads memory waits for them first.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use llama_cpp_sys_2::{ggml_backend_buffer_t, ggml_tensor};

use super::ledger::{Chunk, Ledger, SpanUse};
use super::stock::BufferType;
use super::{Gpu, vulkan};
use crate::error::{Result, catch_panic};
use crate::layout::{Extent, Place, Span, joined};
use crate::memory::{Capabilities, Fill, Memory, Provider, Release, Shell};
use crate::sync::lock;

/// What becomes of memory that no committed extent needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Surplus {
    Keep,
    Free,
    /// The rest is copied, if that is the only way to free it.
    Shrink,
}

/// A route's part. KV that has memory and is neither committed nor evicted always holds zeros.
pub(super) trait Backing: Send + Sync {
    /// The buffer that ggml is given, and that it frees. This is called once.
    fn outer_buffer(&self, len: usize) -> ggml_backend_buffer_t;

    fn shells(&self) -> Vec<Shell> {
        Vec::new()
    }

    /// A span's chunks.
    fn cut(&self, span: &Span) -> Vec<Range<usize>>;

    /// The chunks that come and go with one of a span's.
    fn chunks_with(&self, span: &SpanUse, chunk: usize) -> Range<usize>;

    /// The bytes of a span that have memory, in the allocation that holds `offset`.
    fn allocated(&self, span: &SpanUse, offset: usize) -> usize;

    fn resident_bytes(&self) -> u64;

    /// The most that [`Backing::adjust`] would add, even for a moment.
    fn growth(&self, spans: &[SpanUse]) -> u64;

    /// See [`Memory::resize_bytes`].
    fn resize_bytes(&self) -> u64 {
        0
    }

    /// The memory that the use of `spans`, which are all of them, does not call for.
    fn surplus(&self, spans: &[SpanUse]) -> u64;

    /// Gives these spans the memory that their use calls for. After a failure, some of them may have changed.
    fn adjust(&self, spans: &[SpanUse], surplus: Surplus) -> Result<()>;

    /// Zeroes whatever memory these extents have.
    fn zero(&self, extents: &[Extent]) -> Result<()>;

    /// Bytes that have no memory read as zeros.
    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()>;

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()>;

    /// See [`Memory::addressable_end`].
    fn addressable_end(&self, _offset: usize) -> usize {
        usize::MAX
    }

    fn host_address(&self, _offset: usize) -> Option<*mut u8> {
        None
    }
}

pub(super) struct GpuMemory {
    backing: Box<dyn Backing>,
    /// It is never held across a driver's call.
    ledger: Mutex<Ledger>,
    buffer_type: BufferType,
    capabilities: Capabilities,
    norm_sum_alignment: Option<usize>,
    is_kv: bool,
    /// Some memory has been kept for reuse since the last trim.
    keeps_spare: AtomicBool,
}

impl GpuMemory {
    pub fn new(gpu: &Gpu, backing: Box<dyn Backing>, spans: &[Span], is_kv: bool) -> Self {
        let ledger = Mutex::new(Ledger::new(spans, |span| backing.cut(span)));
        let (buffer_type, norm_sum_alignment) = (gpu.buffer_type, gpu.norm_sum_alignment);
        let (capabilities, keeps_spare) = (gpu.capabilities(), AtomicBool::new(false));
        Self { backing, ledger, buffer_type, capabilities, norm_sum_alignment, is_kv, keeps_spare }
    }

    fn with_committed(&self, extents: &[Extent], fill: Fill) -> Vec<SpanUse> {
        lock(&self.ledger).with(extents, |chunk, bytes| {
            chunk.committed += bytes;
            chunk.evicted -= if self.is_kv && fill == Fill::Restore { bytes.min(chunk.evicted) } else { 0 };
        })
    }

    /// Carries out a change that needs no more memory.
    fn give_back(&self, extents: &[Extent], why: Release, change: impl Fn(&mut Chunk, usize)) {
        let mut ledger = lock(&self.ledger);
        let spans = ledger.with(extents, change);
        ledger.set(&spans);
        drop(ledger);
        let surplus = match why {
            Release::Evicted => Surplus::Free,
            Release::Reusable if self.capabilities.place == Place::Card => Surplus::Keep,
            _ => Surplus::Shrink,
        };
        self.keeps_spare.fetch_or(surplus == Surplus::Keep, Relaxed);
        log_failure(self.backing.adjust(&spans, surplus));
        if why != Release::Evicted && self.is_kv {
            log_failure(self.buffer_type.drain().and_then(|()| self.backing.zero(&joined(extents))));
        }
    }
}

/// Giving memory back fails only on a device that is lost, which the next graph finds.
fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::error!(%error, "cannot give a device's memory back");
    }
}

impl Memory for GpuMemory {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn resident_bytes(&self) -> u64 {
        self.backing.resident_bytes()
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        self.backing.growth(&self.with_committed(extents, Fill::Restore))
    }

    fn resize_bytes(&self) -> u64 {
        self.backing.resize_bytes()
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> Result<()> {
        let spans = self.with_committed(extents, fill);
        catch_panic(|| self.backing.adjust(&spans, Surplus::Keep))
            .map(|()| lock(&self.ledger).set(&spans))
            .inspect_err(|_| self.give_back(extents, Release::Evicted, |_, _| ()))
    }

    fn release(&self, extents: &[Extent], why: Release) {
        self.give_back(extents, why, |chunk, bytes| {
            chunk.committed -= bytes;
            chunk.evicted += if self.is_kv && why == Release::Evicted { bytes } else { 0 };
        });
    }

    fn spare_bytes(&self) -> u64 {
        let spare = if self.keeps_spare.load(Relaxed) { self.backing.surplus(lock(&self.ledger).spans()) } else { 0 };
        self.keeps_spare.store(spare > 0, Relaxed);
        spare
    }

    fn trim(&self) {
        let spans = lock(&self.ledger).spans().to_vec();
        self.keeps_spare.store(false, Relaxed);
        log_failure(self.backing.adjust(&spans, Surplus::Shrink));
    }

    fn forget(&self, extents: &[Extent]) {
        self.give_back(extents, Release::Emptied, |chunk, bytes| chunk.evicted -= bytes);
    }

    fn note_evicted(&self, extents: &[Extent]) {
        self.give_back(extents, Release::Evicted, |chunk, bytes| chunk.evicted += bytes);
    }

    fn allocation_of(&self, offset: usize) -> usize {
        let ledger = lock(&self.ledger);
        let span = ledger.span_at(offset);
        span.chunks[self.backing.chunks_with(span, span.chunk_at(offset)).start].range.start
    }

    fn slack(&self, offset: usize) -> u64 {
        let ledger = lock(&self.ledger);
        let span = ledger.span_at(offset);
        let chunks = &span.chunks[self.backing.chunks_with(span, span.chunk_at(offset))];
        self.backing.allocated(span, offset).saturating_sub(chunks.iter().map(|chunk| chunk.committed).sum()) as u64
    }

    fn shells(&self) -> Vec<Shell> {
        self.backing.shells()
    }

    fn addressable_end(&self, offset: usize) -> usize {
        self.backing.addressable_end(offset)
    }

    unsafe fn forced_cuts(&self, nodes: &[*mut ggml_tensor]) -> Vec<usize> {
        // SAFETY: the nodes are those of a live graph.
        self.norm_sum_alignment.map_or(Vec::new(), |alignment| unsafe { vulkan::forced_cuts(nodes, alignment) })
    }

    /// KV is left out, since a kernel may still be writing it.
    fn host_address(&self, offset: usize) -> Option<*mut u8> {
        self.backing.host_address(offset).filter(|_| !self.is_kv)
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        self.buffer_type.drain().and_then(|()| self.backing.read(extent, out))
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        self.backing.write(extent, data)
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if let Err(error) = self.buffer_type.drain() {
            tracing::error!(%error, "cannot wait for a device before its memory is freed");
        }
    }
}
