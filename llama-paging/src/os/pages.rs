//! A run of whole pages. Each system adds the calls that act on them.

use std::ffi::c_void;
use std::ops::Range;

use super::page_size;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Whole pages of private anonymous memory. Ranges are in bytes from `base`, on page boundaries.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    pub base: *mut u8,
    pub len: usize,
}

impl Pages {
    /// The whole pages of an allocation. The allocator's own records may share the first and last.
    ///
    /// # Safety
    /// `start` and `len` are those of one allocation.
    pub unsafe fn within(start: *mut u8, len: usize) -> Self {
        let base = start.map_addr(|address| address.next_multiple_of(page_size()));
        Self { base, len: (start.addr() + len).saturating_sub(base.addr()) / page_size() * page_size() }
    }

    pub(super) fn address(&self, range: &Range<usize>) -> *mut c_void {
        assert!(range.end <= self.len && range.start.is_multiple_of(page_size()));
        self.base.wrapping_add(range.start).cast()
    }

    /// Has the system charge for pages now, and not when they are first written.
    ///
    /// # Safety
    /// The pages are writable and hold only zeros, and no other thread writes to them.
    pub unsafe fn populate(&self, range: Range<usize>) {
        // SAFETY: each byte is in a writable page, and keeps its value.
        range.step_by(page_size()).for_each(|offset| unsafe { self.base.add(offset).write_volatile(0) });
    }
}

/// Only Linux can move pages from one address to another.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) enum LooseFrame {}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
impl LooseFrame {
    pub unsafe fn take(_from: &Pages, _offset: usize) -> Option<Self> {
        None
    }

    pub unsafe fn put(self, _to: &Pages, _offset: usize) {
        match self {}
    }
}
