//! Memory that can be given back and refilled without moving: the pager's view of a host or a device.

mod buffer;
mod host;
mod pages;
mod scratch;

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use llama_cpp_sys_2::{ggml_backend_buffer_t, ggml_backend_buffer_type_t};

use crate::codec::{BlockShape, Format};
use crate::error::Result;

pub(crate) use buffer::Buffer;
pub(crate) use host::{Contents, HostMemory, merged};
pub(crate) use pages::trim_allocator;
pub(crate) use scratch::HostScratch;

/// The size of a huge page, which is also how much one restore job takes on.
pub(crate) const FRAME: usize = 2 << 20;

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

/// Why an extent is given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    /// Its contents are elsewhere, and nothing touches it until it is committed and refilled.
    Evicted,
    /// It holds no live token. Attention may still read it, and must then get zeros.
    Emptied,
}

/// What a newly committed extent must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fill {
    /// Zeros, because only some of its rows are about to be written.
    Zeros,
    /// Anything, because a restore is about to write all of it.
    Restore,
}

/// The memory behind one ggml buffer. Offsets count from the buffer's base.
///
/// Nothing is committed at first, and a KV block that was never committed reads as zeros. The pager
/// commits and releases each extent in turn, never twice in a row, and releases only what no
/// computation is using. Transfers come from many threads at once, for different extents, while
/// other extents are being computed on. Each is complete when it returns.
pub(crate) trait Memory: Send + Sync {
    /// What the system is charged now.
    fn resident_bytes(&self) -> u64;

    /// The most that committing `extents` would add to [`Memory::resident_bytes`].
    fn commit_cost(&self, extents: &[Extent]) -> u64;

    /// Backs all of `extents` with memory, or none of them. Called under the pager's lock.
    fn commit(&self, extents: &[Extent], fill: Fill) -> Result<()>;

    /// Gives committed extents back. Called under the pager's lock.
    fn release(&self, extents: &[Extent], why: Release);

    /// Makes extents that were released as [`Release::Evicted`] count as [`Release::Emptied`].
    fn forget(&self, _extents: &[Extent]) {}

    /// Names the allocation that holds `offset`. Memory is returned only when all the extents of
    /// an allocation are released, so the planner keeps or evicts them together.
    fn allocation_of(&self, offset: usize) -> usize;

    /// What the allocation that holds `offset` takes beyond its committed extents. It goes when they all do.
    fn slack(&self, _offset: usize) -> u64 {
        0
    }

    /// Where the CPU can reach a committed byte, if it can. The rest of its extent follows it.
    fn host_address(&self, offset: usize) -> Option<*mut u8>;

    /// Copies out any part of one tensor's committed extents.
    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()>;

    /// Overwrites any part of committed extents, within one span.
    fn write(&self, extent: Extent, data: &[u8]) -> Result<()>;

    /// Decodes whole blocks where they live. Returns `false` to leave that to the CPU.
    fn write_encoded(&self, _blocks: &[(Extent, &[u8])], _format: Format, _shape: BlockShape) -> Result<bool> {
        Ok(false)
    }

    /// Encodes a block where it lives, to the CPU encoder's bytes. Returns `None` to leave that to the CPU.
    fn read_encoded(&self, _block: Extent, _format: Format, _shape: BlockShape) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Whether this is a device's memory, for the statistics.
    fn is_device(&self) -> bool;
}

/// A compute buffer, whose contents matter only during a decode. It takes memory again by itself.
pub(crate) trait Scratch: Send + Sync {
    fn resident_bytes(&self) -> u64;

    /// Notes that a graph is about to use these addresses.
    fn touch(&self, _addresses: Range<usize>) {}

    /// Called only while the buffer's context is outside `decode` and `encode`.
    fn release(&self);
}

/// A ggml device whose memory can be paged.
pub(crate) trait Provider: Send + Sync {
    fn owns(&self, buffer_type: ggml_backend_buffer_type_t) -> bool;

    /// Makes a buffer that covers `spans`, with nothing committed. The pager places tensors in it
    /// with `ggml_backend_tensor_alloc`, on 32-byte boundaries, and answers ggml's get, set, memset,
    /// copy and clear for them through the [`Memory`].
    fn allocate(&self, spans: &[Span]) -> Result<(ggml_backend_buffer_t, Arc<dyn Memory>)>;

    /// The pager's handle on one of this device's compute buffers.
    fn scratch(&self, buffer: ggml_backend_buffer_t) -> Option<Arc<dyn Scratch>>;

    /// Bytes held for transfers and for kernels' own work space.
    fn staging_bytes(&self) -> u64;

    /// How much restores may yet add to those. A budget has to leave room for it.
    fn staging_to_come(&self) -> u64;

    /// Frees what it can of those. Called at any time, from any thread.
    fn release_staging(&self);
}

static PROVIDERS: RwLock<Vec<Arc<dyn Provider>>> = RwLock::new(Vec::new());

/// Makes a device's memory pageable, for the rest of the process.
pub(crate) fn register(provider: Arc<dyn Provider>) {
    PROVIDERS.write().unwrap_or_else(PoisonError::into_inner).push(provider);
}

pub(crate) fn providers() -> Vec<Arc<dyn Provider>> {
    PROVIDERS.read().unwrap_or_else(PoisonError::into_inner).clone()
}
