//! Host memory on Windows, where pages are committed before they are touched.

use std::ops::Range;
use std::ptr;
use std::sync::LazyLock;

use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::SystemInformation::{GetSystemInfo, SYSTEM_INFO};

use crate::error::{PagerError, Result};
use crate::os::Pages;

/// Reading such a page is an access violation. There is no shared page of zeros either.
pub(crate) const UNCOMMITTED_READS_AS_ZEROS: bool = false;

pub(crate) fn page_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        let mut info = SYSTEM_INFO::default();
        // SAFETY: the call only fills in the structure.
        unsafe { GetSystemInfo(&raw mut info) };
        info.dwPageSize as usize
    });
    *SIZE
}

/// Private memory, zero at first.
pub(crate) struct Mapping {
    raw: *mut u8,
    pub pages: Pages,
}

// SAFETY: a mapping is plain memory that no thread owns.
unsafe impl Send for Mapping {}
// SAFETY: a shared mapping gives only raw pointers to its contents.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Addresses that cost nothing until [`Pages::commit`].
    pub fn reserve(len: usize, alignment: usize) -> Result<Self> {
        let len = len.max(1).next_multiple_of(page_size());
        let raw_len = len + alignment.saturating_sub(page_size());
        // SAFETY: a new reservation, at an address that the system chooses.
        let raw = unsafe { VirtualAlloc(ptr::null(), raw_len, MEM_RESERVE, PAGE_NOACCESS) }.cast::<u8>();
        if raw.is_null() {
            return Err(PagerError::out_of_memory(len));
        }
        Ok(Self { raw, pages: Pages { base: raw.map_addr(|address| address.next_multiple_of(alignment)), len } })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and its owner has no references into it left.
        unsafe { VirtualFree(self.raw.cast(), 0, MEM_RELEASE) };
    }
}

impl Pages {
    /// Makes pages of a [`Mapping`] usable. Those that were keep their contents, and the others are zeros.
    pub fn commit(&self, range: Range<usize>) -> Result<()> {
        self.commit_as(range, PAGE_READWRITE)
    }

    fn commit_as(&self, range: Range<usize>, protection: PAGE_PROTECTION_FLAGS) -> Result<()> {
        // SAFETY: the call changes no contents, and fails outside a reservation.
        let commit = || unsafe { VirtualAlloc(self.address(&range), range.len(), MEM_COMMIT, protection) };
        if !range.is_empty() && commit().is_null() { Err(PagerError::out_of_memory(range.len())) } else { Ok(()) }
    }

    /// Frees pages of a [`Mapping`], and their share of the commit limit.
    ///
    /// # Safety
    /// The memory is reserved, and nothing touches it until it is committed again.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // A length of zero would stand for the whole reservation.
        if !range.is_empty() {
            // SAFETY: nothing touches the pages. Any that are not committed are passed over.
            unsafe { VirtualFree(self.address(&range), range.len(), MEM_DECOMMIT) };
        }
    }

    /// # Safety
    /// As for [`Pages::discard`].
    pub unsafe fn renew(&self, range: Range<usize>) {
        // SAFETY: nothing touches the pages until they are committed again.
        unsafe { self.discard(range) };
    }

    /// Frees the RAM behind pages that an allocator owns. They stay committed, as it expects, with any contents.
    ///
    /// # Safety
    /// The memory is allocated, and nothing needs its contents.
    pub unsafe fn abandon(&self) {
        // SAFETY: the contents are not needed. Unlocking pages that are not locked takes them out of the working set.
        unsafe {
            if self.len > 0 && !VirtualAlloc(self.base.cast(), self.len, MEM_RESET, PAGE_NOACCESS).is_null() {
                VirtualUnlock(self.base.cast(), self.len);
            }
        }
    }

    /// Makes a touch of pages that hold nothing a fault, or not.
    ///
    /// # Safety
    /// The memory is reserved, and nothing touches it while it traps.
    pub unsafe fn set_trap(&self, range: Range<usize>, trap: bool) -> Result<()> {
        if !trap {
            return self.commit(range);
        }
        // SAFETY: the pages hold nothing, and nothing touches them.
        unsafe { self.discard(range) };
        Ok(())
    }

    /// # Safety
    /// The memory is reserved, and nothing writes to it until [`Pages::set_trap`] allows that.
    #[cfg(feature = "fake-memory")]
    pub unsafe fn set_read_only(&self, range: Range<usize>) -> Result<()> {
        self.commit_as(range, PAGE_READONLY)
    }

    /// Large pages take a privilege, and cannot be committed within a reservation.
    pub fn set_huge(&self, _range: Range<usize>, _huge: bool) {}

    pub fn split_huge(&self, _offset: usize) {}
}

/// The system's heap decommits what is free by itself.
pub(crate) fn trim_allocator() {}
