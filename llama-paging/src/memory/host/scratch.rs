//! A compute buffer in host memory.

use std::ops::Range;
use std::sync::Mutex;

use crate::error::Result;
use crate::layout::{Place, merged};
use crate::memory::{Scratch, ScratchCost};
use crate::os::{Pages, page_size};
use crate::sync::lock;

/// llama.cpp sizes a compute buffer for the largest batch, and most of it is never touched. So the
/// pages that graphs use are noted before they run, which lets a budget make room for them.
pub(super) struct HostScratch {
    pages: Pages,
    /// Sorted runs of whole pages, in bytes from the first.
    touched: Mutex<Vec<Range<usize>>>,
}

// SAFETY: the pointer is only an address to give to the system.
unsafe impl Send for HostScratch {}
// SAFETY: nothing is read or written through the pointer.
unsafe impl Sync for HostScratch {}

impl HostScratch {
    /// # Safety
    /// The bytes are private anonymous memory that outlives every call of [`Scratch::release`].
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: `start` and `len` are those of one live allocation.
        Self { pages: unsafe { Pages::within(start, len) }, touched: Mutex::default() }
    }

    fn page_runs(&self, addresses: &[Range<usize>]) -> Vec<Range<usize>> {
        let offset = |address: usize| address.saturating_sub(self.pages.base.addr()).min(self.pages.len);
        let page = page_size();
        merged(addresses.iter().map(|run| offset(run.start) / page * page..offset(run.end).next_multiple_of(page)))
    }
}

fn bytes(runs: &[Range<usize>]) -> u64 {
    runs.iter().map(|run| run.len() as u64).sum()
}

impl Scratch for HostScratch {
    fn place(&self) -> Place {
        Place::Host
    }

    fn resident_bytes(&self) -> u64 {
        bytes(&lock(&self.touched))
    }

    fn cost(&self, addresses: &[Range<usize>]) -> ScratchCost {
        let (runs, touched) = (self.page_runs(addresses), lock(&self.touched));
        let both = merged(runs.iter().chain(&*touched).cloned());
        ScratchCost { alone: bytes(&runs), growth: bytes(&both) - bytes(&touched) }
    }

    fn occupy(&self, addresses: &[Range<usize>]) -> Result<()> {
        let mut touched = lock(&self.touched);
        *touched = merged(touched.drain(..).chain(self.page_runs(addresses)));
        Ok(())
    }

    fn release(&self) {
        if !std::mem::take(&mut *lock(&self.touched)).is_empty() {
            // SAFETY: the memory is still allocated, as `new` requires, and the pager releases only between graphs.
            unsafe { self.pages.abandon() };
        }
    }
}
