//! Huge pages that move from one address to another with what they hold. The system zeroes a page before it hands it
//! out, which takes longer than all else that a restore does with it. Only Linux can move pages, from 5.7 on.

use crate::os::{HUGE_PAGE, Pages};

/// A huge page's worth of memory that is in no buffer. Dropping it frees it.
pub(crate) struct LooseFrame(Pages);

impl LooseFrame {
    /// Takes the memory from under a frame, which then reads as zeros. `None` leaves it as it was.
    ///
    /// # Safety
    /// The frame lies in a `Mapping`, and nothing needs its contents.
    pub unsafe fn take(from: &Pages, offset: usize) -> Option<Self> {
        const MREMAP_DONTUNMAP: i32 = 4;
        let (frame, anywhere) = (offset..offset + HUGE_PAGE, std::ptr::null_mut::<libc::c_void>());
        // SAFETY: the frame stays mapped, and the system chooses where its pages go.
        unsafe {
            let base =
                libc::mremap(from.address(&frame), HUGE_PAGE, HUGE_PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, anywhere);
            (base != libc::MAP_FAILED).then(|| Self(Pages { base: base.cast(), len: HUGE_PAGE }))
        }
    }

    /// Puts it under a frame, which becomes an area of its own in the process's memory map until it is renewed.
    ///
    /// # Safety
    /// The frame lies in a `Mapping`, and nothing needs its contents.
    pub unsafe fn put(self, to: &Pages, offset: usize) {
        const MREMAP_FIXED: i32 = 2;
        let frame = offset..offset + HUGE_PAGE;
        // SAFETY: both ranges are ours. A move that fails may have unmapped the frame, which is then mapped again.
        unsafe {
            match libc::mremap(
                self.0.base.cast(),
                HUGE_PAGE,
                HUGE_PAGE,
                MREMAP_MAYMOVE | MREMAP_FIXED,
                to.address(&frame),
            ) {
                libc::MAP_FAILED => to.renew(frame),
                _ => std::mem::forget(self),
            }
        }
    }
}

/// The `libc` crate has none of these flags for Android.
const MREMAP_MAYMOVE: i32 = 1;

impl Drop for LooseFrame {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        unsafe { libc::munmap(self.0.base.cast(), self.0.len) };
    }
}
