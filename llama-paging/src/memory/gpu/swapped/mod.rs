//! A device whose memory comes only as whole buffers. Each span has a permanent shell, and the back end's own buffers
//! come and go behind it. KV's buffer covers as much of its tensor as is in use, and is replaced as that grows.

mod source;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t};
use llama_paging_sys as sys;

pub(super) use source::Source;

use super::ledger::SpanUse;
use super::paged::{Backing, Surplus};
use super::shell;
use super::stock::StockBuffer;
use crate::error::{PagerError, Result};
use crate::layout::{Extent, FRAME, Span, SpanKind};
use crate::memory::{Contents, Shell};
use crate::os::Mapping;

/// The first buffer of a KV tensor. Each later one is twice as long, since each means a copy.
const FIRST_KV_BYTES: usize = 1 << 20;

struct Slot {
    range: Range<usize>,
    shell: ggml_backend_buffer_t,
    /// Transfers share it, and replacing the buffer has it alone.
    buffer: RwLock<Option<StockBuffer>>,
    /// The buffer's length, for callers that must not wait for a driver.
    len: AtomicUsize,
    /// It is replaced by a longer one as it fills.
    grows: bool,
}

pub(super) struct Swapped {
    slots: Vec<Slot>,
    /// What imported buffers lie over. It is dropped after them.
    pages: Option<Mapping>,
    stand_in: Arc<StockBuffer>,
    source: Source,
    /// `None` for a compute buffer, whose only shell is ggml's to free.
    contents: Option<Contents>,
}

// SAFETY: a shell belongs to no thread.
unsafe impl Send for Swapped {}
// SAFETY: only `replace` writes to a shell, under its slot's lock.
unsafe impl Sync for Swapped {}

fn grows(span: &Span) -> bool {
    matches!(span.kind, SpanKind::Blocks { streams: 1, .. })
}

impl Swapped {
    pub fn new(stand_in: Arc<StockBuffer>, source: Source, spans: &[Span], contents: Option<Contents>) -> Result<Self> {
        let end = spans.last().map_or(0, |span| span.range.end).next_multiple_of(FRAME);
        let pages = matches!(source, Source::Host { .. }).then(|| Mapping::reserve(end, FRAME)).transpose()?;
        let slot = |span: &Span| {
            let range = span.range.start..span.range.start + source.round_up(span.range.len());
            let base = match (source, &pages) {
                (Source::Host { keeps_addresses: true }, Some(pages)) => {
                    pages.pages.base.expose_provenance() + range.start
                }
                _ => stand_in.base(),
            };
            let shell = shell::new(&stand_in, base, range.len());
            if contents == Some(Contents::Weights) {
                // SAFETY: the shell is alive. The scheduler runs an operation where its weights are.
                unsafe { ggml::ggml_backend_buffer_set_usage(shell, ggml::GGML_BACKEND_BUFFER_USAGE_WEIGHTS) };
            }
            Slot { range, shell, buffer: RwLock::default(), len: AtomicUsize::new(0), grows: grows(span) }
        };
        Ok(Self { slots: spans.iter().map(slot).collect(), pages, stand_in, source, contents })
    }

    fn slot_at(&self, offset: usize) -> &Slot {
        &self.slots[self.slots.partition_point(|slot| slot.range.start <= offset) - 1]
    }

    /// Runs a transfer on the part of an extent that has memory, counted from the start of its buffer.
    fn transfer(&self, extent: Extent, work: impl FnOnce(&StockBuffer, Extent) -> Result<()>) -> Result<()> {
        let slot = self.slot_at(extent.offset);
        let (buffer, offset) =
            (slot.buffer.read().unwrap_or_else(PoisonError::into_inner), extent.offset - slot.range.start);
        match &*buffer {
            Some(buffer) if offset < buffer.len => {
                work(buffer, Extent { offset, len: extent.len.min(buffer.len - offset), ..extent })
            }
            _ => Ok(()),
        }
    }

    /// A buffer of `len` bytes for a slot, in which KV is zeros from where the old one ends.
    fn new_buffer(&self, slot: &Slot, len: usize) -> Result<StockBuffer> {
        let (buffer_type, old_len) = (self.stand_in.buffer_type, slot.len.load(Relaxed));
        let Some(Mapping { pages, .. }) = &self.pages else {
            let buffer = buffer_type.allocate(len)?;
            let is_fresh_kv = self.contents == Some(Contents::Kv) && len > old_len;
            return if is_fresh_kv { buffer.zero(old_len..len) } else { Ok(()) }.map(|()| buffer);
        };
        pages.commit(slot.range.start..slot.range.start + len)?;
        pages.set_huge(slot.range.start..slot.range.start + len - len % FRAME, true);
        // SAFETY: the pages are within the mapping, which outlives the slots.
        unsafe { buffer_type.import(pages.base.add(slot.range.start), len) }
    }

    fn replace(&self, slot: &Slot, len: usize) -> Result<()> {
        let (new, old_len) = ((len > 0).then(|| self.new_buffer(slot, len)).transpose()?, slot.len.load(Relaxed));
        let paused = (old_len > 0).then(|| self.stand_in.buffer_type.pause()).transpose()?;
        let mut buffer = slot.buffer.write().unwrap_or_else(PoisonError::into_inner);
        if let (Some(new), Some(old), None) = (&new, &*buffer, &self.pages) {
            new.copy_from(old)?;
        }
        // SAFETY: the shell is alive while the pager moves its memory, and the device is paused if a buffer goes.
        unsafe { shell::put_behind(slot.shell, new.as_ref().unwrap_or(&self.stand_in)) };
        let old = std::mem::replace(&mut *buffer, new);
        slot.len.store(len, Relaxed);
        drop((buffer, paused, old));
        if let Some(Mapping { pages, .. }) = self.pages.as_ref().filter(|_| len < old_len) {
            // SAFETY: nothing is committed there, and the buffer that lay over the pages has gone.
            unsafe { pages.renew(slot.range.start + len..slot.range.start + old_len) };
        }
        Ok(())
    }

    /// Each span's slot, with the length of its buffer now and the length that its use calls for.
    fn lengths<'a>(&'a self, spans: &'a [SpanUse]) -> impl Iterator<Item = (&'a Slot, usize, usize)> + Clone {
        spans.iter().map(|span| {
            let slot = &self.slots[span.index];
            let wanted = span.last_committed().map_or(0, |last| span.chunks[last].range.end - slot.range.start);
            (slot, slot.len.load(Relaxed), wanted)
        })
    }
}

impl Backing for Swapped {
    fn outer_buffer(&self, len: usize) -> ggml_backend_buffer_t {
        if self.contents.is_some() {
            shell::new(&self.stand_in, self.stand_in.base(), len)
        } else {
            self.slots[0].shell
        }
    }

    fn shells(&self) -> Vec<Shell> {
        self.slots.iter().map(|slot| Shell { buffer: slot.shell, offset: slot.range.start }).collect()
    }

    fn cut(&self, span: &Span) -> Vec<Range<usize>> {
        let (start, len) = (span.range.start, self.source.round_up(span.range.len()));
        let first = if grows(span) { FIRST_KV_BYTES.min(len) } else { len };
        let chunks =
            std::iter::successors(Some(0..first), |last| (last.end < len).then(|| last.end..len.min(2 * last.end)));
        chunks.map(|chunk| start + chunk.start..start + chunk.end).collect()
    }

    fn chunks_with(&self, span: &SpanUse, _: usize) -> Range<usize> {
        0..span.chunks.len()
    }

    fn allocated(&self, span: &SpanUse, _: usize) -> usize {
        self.slots[span.index].len.load(Relaxed)
    }

    fn resident_bytes(&self) -> u64 {
        self.slots.iter().map(|slot| slot.len.load(Relaxed) as u64).sum()
    }

    /// One old buffer at a time is held beside its new one.
    fn growth(&self, spans: &[SpanUse]) -> u64 {
        let growing = self.lengths(spans).filter(|&(_, now, wanted)| wanted > now);
        let copied = growing.clone().map(|(_, now, _)| now).max().filter(|_| self.pages.is_none());
        (growing.map(|(_, now, wanted)| wanted - now).sum::<usize>() + copied.unwrap_or(0)) as u64
    }

    fn resize_bytes(&self) -> u64 {
        let copied =
            self.slots.iter().filter(|slot| slot.grows && self.pages.is_none() && slot.range.len() > FIRST_KV_BYTES);
        copied.map(|slot| slot.range.len().next_power_of_two() as u64 / 2).max().unwrap_or(0)
    }

    fn surplus(&self, spans: &[SpanUse]) -> u64 {
        self.lengths(spans).map(|(_, now, wanted)| now.saturating_sub(wanted) as u64).sum()
    }

    fn adjust(&self, spans: &[SpanUse], surplus: Surplus) -> Result<()> {
        self.lengths(spans).try_for_each(|(slot, now, wanted)| match () {
            () if wanted > now || (wanted == 0 && now > 0 && surplus != Surplus::Keep) => self.replace(slot, wanted),
            // Halving would have a cache that hovers at one size copied again and again.
            () if surplus == Surplus::Shrink && wanted < now / 2 => match self.replace(slot, wanted) {
                Err(PagerError::OutOfMemory { .. }) => Ok(()),
                outcome => outcome,
            },
            () => Ok(()),
        })
    }

    fn zero(&self, extents: &[Extent]) -> Result<()> {
        // Each call on a buffer waits for the device, so strips are written all at once.
        let zero = |buffer: &StockBuffer, part: Extent| match part.strips {
            1 => buffer.zero(part.offset..part.end()),
            _ => part.pieces(FRAME).try_for_each(|(piece, _)| buffer.write(piece, &vec![0; piece.bytes()])),
        };
        // Neighbouring extents may have been joined across spans.
        let by_slot = extents.iter().flat_map(|&extent| {
            let under =
                self.slots.iter().filter(move |slot| slot.range.start < extent.end() && extent.offset < slot.range.end);
            under.map(move |slot| extent.within(&slot.range))
        });
        by_slot.into_iter().try_for_each(|extent| self.transfer(extent, zero))
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        self.transfer(extent, |buffer, part| {
            filled = part.bytes();
            buffer.read(part, &mut out[..filled])
        })?;
        out[filled..].fill(0);
        Ok(())
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        self.transfer(extent, |buffer, part| buffer.write(part, data))
    }

    fn addressable_end(&self, offset: usize) -> usize {
        let slot = self.slot_at(offset);
        let chunk_end = (offset - slot.range.start + 1).next_power_of_two().max(FIRST_KV_BYTES);
        if slot.grows { slot.range.start + chunk_end } else { usize::MAX }
    }

    fn host_address(&self, offset: usize) -> Option<*mut u8> {
        Some(self.pages.as_ref()?.pages.base.wrapping_add(offset))
    }
}

impl Drop for Swapped {
    fn drop(&mut self) {
        for slot in self.slots.iter().filter(|_| self.contents.is_some()) {
            // SAFETY: the shell is ours, and its tensors have gone. With no function to call, freeing it cannot throw.
            unsafe {
                shell::buffer_freed(slot.shell);
                sys::llama_paging_buffer_free(slot.shell);
            }
        }
    }
}
