//! Where the buffers behind shells come from.

use crate::error::Result;
use crate::layout::{Span, SpanKind};
use crate::memory::gpu::stock::BufferType;
use crate::os::{Mapping, page_size};

#[derive(Clone, Copy)]
pub(in crate::memory::gpu) enum Source {
    /// The back end allocates them.
    Device,
    /// The back end imports the pager's pages. Metal then knows a tensor by its address there, and Vulkan by an offset.
    Host { keeps_addresses: bool },
}

impl Source {
    /// Fails unless the device imports single pages.
    pub fn imported(buffer_type: BufferType) -> Result<Self> {
        let Mapping { pages, .. } = &Mapping::reserve(page_size(), page_size())?;
        pages.commit(0..pages.len)?;
        // SAFETY: the mapping is a page, and is dropped after the buffer.
        let buffer = unsafe { buffer_type.import(pages.base, pages.len) }?;
        Ok(Self::Host { keeps_addresses: buffer.base() == pages.base.addr() })
    }

    /// The length of a buffer that holds `len` bytes. A device fills memory by words.
    pub fn round_up(self, len: usize) -> usize {
        len.max(1).next_multiple_of(if let Self::Host { .. } = self { page_size() } else { size_of::<u32>() })
    }

    /// A compute buffer comes and goes as a whole, since kernels are given ranges that reach to its end.
    pub fn scratch_span(self, size: usize) -> Span {
        Span { range: 0..self.round_up(size), kind: SpanKind::Tensors }
    }
}
