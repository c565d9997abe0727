//! Huge pages that move from one address to another with what they hold. The system zeroes a page before it hands it
//! out, which takes longer than all else that a restore does with it. Only Linux can move pages, from 5.7 on.

use std::ffi::{c_int, c_void};

use crate::os::{HUGE_PAGE, Pages};

// Android has these, but the `libc` crate does not declare them for it.
const MREMAP_MAYMOVE: c_int = 1;
const MREMAP_FIXED: c_int = 2;
const MREMAP_DONTUNMAP: c_int = 4;
unsafe extern "C" {
    fn mremap(old: *mut c_void, old_len: usize, new_len: usize, flags: c_int, ...) -> *mut c_void;
}

/// A huge page's worth of memory that is in no buffer. Dropping it frees it.
pub(crate) struct LooseFrame(Pages);

impl LooseFrame {
    /// Takes the memory from under a frame, which then reads as zeros. `None` leaves it as it was.
    ///
    /// # Safety
    /// The frame lies in a `Mapping`, and nothing needs its contents.
    pub unsafe fn take(from: &Pages, offset: usize) -> Option<Self> {
        let (frame, anywhere) = (offset..offset + HUGE_PAGE, std::ptr::null_mut::<c_void>());
        // SAFETY: the frame stays mapped, and the system chooses where its pages go.
        unsafe {
            let base = mremap(from.address(&frame), HUGE_PAGE, HUGE_PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, anywhere);
            (base != libc::MAP_FAILED).then(|| Self(Pages { base: base.cast(), len: HUGE_PAGE }))
        }
    }

    /// Puts it under a frame, which becomes an area of its own in the process's memory map until it is renewed.
    ///
    /// # Safety
    /// The frame lies in a `Mapping`, and nothing needs its contents.
    pub unsafe fn put(self, to: &Pages, offset: usize) {
        let frame = offset..offset + HUGE_PAGE;
        // SAFETY: both ranges are ours. A move that fails may have unmapped the frame, which is then mapped again.
        unsafe {
            match mremap(self.0.base.cast(), HUGE_PAGE, HUGE_PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, to.address(&frame)) {
                libc::MAP_FAILED => to.renew(frame),
                _ => std::mem::forget(self),
            }
        }
    }
}

impl Drop for LooseFrame {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        unsafe { libc::munmap(self.0.base.cast(), self.0.len) };
    }
}
