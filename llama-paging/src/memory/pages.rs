//! The system calls behind host memory.

use std::ops::Range;

use crate::error::{PagerError, Result};

pub(super) fn page_size() -> usize {
    rustix::param::page_size()
}

/// Anonymous memory, zero at first, that is charged for only where it is written.
pub(super) struct Mapping {
    raw: *mut u8,
    raw_len: usize,
    pub pages: Pages,
}

// SAFETY: a mapping is plain memory that no thread owns.
unsafe impl Send for Mapping {}
// SAFETY: as above. Access to the contents is through raw pointers.
unsafe impl Sync for Mapping {}

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    pub fn new(len: usize, alignment: usize) -> Result<Self> {
        let len = len.max(1).next_multiple_of(page_size());
        let raw_len = len + alignment.saturating_sub(page_size());
        // SAFETY: a new mapping, at an address that the system chooses.
        let raw = unsafe { libc::mmap(std::ptr::null_mut(), raw_len, READ_WRITE, ANONYMOUS, -1, 0) };
        if raw == libc::MAP_FAILED {
            return Err(PagerError::out_of_memory(len));
        }
        let raw = raw.cast::<u8>();
        let pages = Pages { base: raw.map_addr(|address| address.next_multiple_of(alignment)), len };
        Ok(Self { raw, raw_len, pages })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner has no references into it left.
        unsafe { libc::munmap(self.raw.cast(), self.raw_len) };
    }
}

/// Whole pages of private anonymous memory. Ranges are in bytes from `base`, on page boundaries.
#[derive(Clone, Copy)]
pub(super) struct Pages {
    pub base: *mut u8,
    pub len: usize,
}

impl Pages {
    fn address(&self, range: &Range<usize>) -> *mut libc::c_void {
        assert!(range.end <= self.len && range.start.is_multiple_of(page_size()));
        self.base.wrapping_add(range.start).cast()
    }

    /// Frees the pages, which then read as zeros.
    ///
    /// # Safety
    /// The memory is mapped, and nothing needs its contents.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: the caller's promise. Only Linux zeroes on this advice, and only unlocked pages.
        unsafe {
            let linux = cfg!(any(target_os = "linux", target_os = "android"));
            if !linux || libc::madvise(self.address(&range), range.len(), libc::MADV_DONTNEED) != 0 {
                self.renew(range);
            }
        }
    }

    /// Like [`Pages::discard`], and frees the page tables too, without which a later fault there
    /// gets no huge page. Protection and advice are reset.
    ///
    /// # Safety
    /// As for [`Pages::discard`].
    pub unsafe fn renew(&self, range: Range<usize>) {
        let address = self.address(&range);
        // SAFETY: the caller's promise. The system refuses before it unmaps anything.
        unsafe {
            if libc::mmap(address, range.len(), READ_WRITE, ANONYMOUS | libc::MAP_FIXED, -1, 0) == libc::MAP_FAILED {
                libc::madvise(address, range.len(), libc::MADV_DONTNEED);
            }
        }
        self.set_huge(range, false);
    }

    /// Makes a touch of the pages a fault, or not.
    ///
    /// # Safety
    /// The memory is mapped, and nothing touches it while it traps.
    pub unsafe fn set_trap(&self, range: Range<usize>, trap: bool) -> Result<()> {
        let protection = if trap { libc::PROT_NONE } else { READ_WRITE };
        // SAFETY: the caller's promise.
        match unsafe { libc::mprotect(self.address(&range), range.len(), protection) } {
            0 => Ok(()),
            _ => Err(PagerError::out_of_memory(range.len())),
        }
    }

    /// Asks for huge pages, or for none.
    pub fn set_huge(&self, _range: Range<usize>, _huge: bool) {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        self.hint(_range, if _huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE });
    }

    /// Breaks up the huge page that starts at `offset`. If part of one is discarded while it is
    /// whole, the system goes on charging for all of it.
    pub fn split_huge(&self, _offset: usize) {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        self.hint(_offset.._offset + page_size(), libc::MADV_COLD);
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn hint(&self, range: Range<usize>, advice: i32) {
        // SAFETY: these hints change no contents, and a system that lacks one just refuses it.
        unsafe { libc::madvise(self.address(&range), range.len(), advice) };
    }
}

/// Has the C allocator give its free memory back to the system.
pub(crate) fn trim_allocator() {
    // SAFETY: the call has no preconditions.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
