//! A compute buffer in host memory.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Scratch;
use super::pages::{Pages, page_size};

/// llama.cpp sizes a compute buffer for the largest batch, and most of it is never touched. So the
/// pages that graphs use are noted before they run, which lets a budget make room for them.
pub(crate) struct HostScratch {
    pages: Pages,
    page_shift: u32,
    touched: Vec<AtomicBool>,
    resident: AtomicU64,
}

// SAFETY: the pointer is only an address to give to the system.
unsafe impl Send for HostScratch {}
// SAFETY: as above.
unsafe impl Sync for HostScratch {}

impl HostScratch {
    /// # Safety
    /// The bytes are private anonymous memory that outlives every call of [`Scratch::release`].
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // The allocator's own records may share the first and last pages.
        let base = start.map_addr(|address| address.next_multiple_of(page_size()));
        let count = (start.addr() + len).saturating_sub(base.addr()) / page_size();
        Self {
            pages: Pages { base, len: count * page_size() },
            page_shift: page_size().ilog2(),
            touched: (0..count).map(|_| AtomicBool::new(false)).collect(),
            resident: AtomicU64::new(0),
        }
    }
}

impl Scratch for HostScratch {
    fn touch(&self, addresses: Range<usize>) {
        let page = |address: usize| address.saturating_sub(self.pages.base.addr()) >> self.page_shift;
        let pages = self.touched.iter().take(page(addresses.end.saturating_sub(1)) + 1).skip(page(addresses.start));
        for touched in pages.filter(|touched| !touched.load(Relaxed)) {
            touched.store(true, Relaxed);
            self.resident.fetch_add(1 << self.page_shift, Relaxed);
        }
    }

    fn resident_bytes(&self) -> u64 {
        self.resident.load(Relaxed)
    }

    fn release(&self) {
        if self.resident.swap(0, Relaxed) > 0 {
            self.touched.iter().for_each(|touched| touched.store(false, Relaxed));
            // SAFETY: `new`'s promise, and the trait's that no graph is using the buffer.
            unsafe { self.pages.discard(0..self.pages.len) };
        }
    }
}
