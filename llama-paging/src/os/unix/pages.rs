//! Host memory on Unix, where a page is charged for once it is written.

use std::ops::Range;

use super::address_space;
use super::process::Process;
use crate::error::{PagerError, Result};
use crate::os::Pages;

pub(crate) const UNCOMMITTED_READS_AS_ZEROS: bool = true;

pub(crate) fn page_size() -> usize {
    rustix::param::page_size()
}

/// Anonymous memory, zero at first, that is charged for only where it is written. A forked child does not get it:
/// it would keep evicted pages alive, and copying on write would part pages from the reads that are filling them.
pub(crate) struct Mapping {
    raw: *mut u8,
    raw_len: usize,
    owner: Process,
    pub pages: Pages,
}

// SAFETY: a mapping is plain memory that no thread owns.
unsafe impl Send for Mapping {}
// SAFETY: a shared mapping gives only raw pointers to its contents.
unsafe impl Sync for Mapping {}

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    pub fn reserve(len: usize, alignment: usize) -> Result<Self> {
        let len = len.max(1).next_multiple_of(page_size());
        let raw_len = len + alignment.saturating_sub(page_size());
        // The tables that describe a mapping's pages and units take less than a hundredth of it.
        address_space::check((raw_len + raw_len / 100) as u64)?;
        let owner = Process::current();
        // SAFETY: a new mapping, at an address that the system chooses.
        let raw = unsafe { libc::mmap(std::ptr::null_mut(), raw_len, READ_WRITE, ANONYMOUS, -1, 0) };
        if raw == libc::MAP_FAILED {
            return Err(PagerError::out_of_memory(len));
        }
        let raw = raw.cast::<u8>();
        let pages = Pages { base: raw.map_addr(|address| address.next_multiple_of(alignment)), len };
        Pages { base: raw, len: raw_len }.hide_from_children(0..raw_len);
        Ok(Self { raw, raw_len, owner, pages })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child, something else may have these addresses by now.
        if !self.owner.is_ancestor() {
            // SAFETY: the mapping is ours, and its owner has no references into it left.
            unsafe { libc::munmap(self.raw.cast(), self.raw_len) };
        }
    }
}

impl Pages {
    /// Makes pages of a [`Mapping`] usable, as here they always are.
    pub fn commit(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Frees pages that an allocator owns.
    ///
    /// # Safety
    /// As for [`Pages::discard`].
    pub unsafe fn abandon(&self) {
        // SAFETY: the memory is mapped, and its contents are not needed.
        unsafe { self.discard(0..self.len) };
    }

    /// Frees the pages, which then read as zeros.
    ///
    /// # Safety
    /// The memory is mapped, and nothing needs its contents.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: the range is mapped, and its contents are not needed. Only Linux zeroes on this advice, and only unlocked pages.
        unsafe {
            let linux = cfg!(any(target_os = "linux", target_os = "android"));
            if !linux || libc::madvise(self.address(&range), range.len(), libc::MADV_DONTNEED) != 0 {
                self.replace(range);
            }
        }
    }

    /// Like [`Pages::discard`] for pages of a [`Mapping`], and frees the page tables too, without which a later fault
    /// there gets no huge page. Protection and advice are reset.
    ///
    /// # Safety
    /// As for [`Pages::discard`].
    pub unsafe fn renew(&self, range: Range<usize>) {
        // SAFETY: the range is mapped, and its contents are not needed.
        unsafe { self.replace(range.clone()) };
        self.hide_from_children(range);
    }

    /// # Safety
    /// As for [`Pages::discard`].
    unsafe fn replace(&self, range: Range<usize>) {
        let address = self.address(&range);
        // SAFETY: the range's contents are not needed, and the system refuses before it unmaps anything.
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
        // SAFETY: the range is mapped, and nothing touches it while it traps.
        unsafe { self.protect(range, if trap { libc::PROT_NONE } else { READ_WRITE }) }
    }

    /// # Safety
    /// The memory is mapped, and nothing writes to it until [`Pages::set_trap`] allows that.
    #[cfg(feature = "fake-memory")]
    pub unsafe fn set_read_only(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the range is mapped, and nothing writes to it.
        unsafe { self.protect(range, libc::PROT_READ) }
    }

    /// # Safety
    /// The memory is mapped, and nothing makes an access that `protection` forbids.
    unsafe fn protect(&self, range: Range<usize>, protection: i32) -> Result<()> {
        // SAFETY: the range is mapped, and no forbidden access is made.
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

    fn hide_from_children(&self, _range: Range<usize>) {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        self.hint(_range, libc::MADV_DONTFORK);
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
