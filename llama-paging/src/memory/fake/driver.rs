//! Virtual memory calls over host pages, which are as strict about their arguments as a real driver's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Call, attempt};
use crate::error::{PagerError, Result};
use crate::layout::Extent;
use crate::memory::gpu::mapped::{Driver, Lane};
use crate::os::{Mapping, Pages};
use crate::sync::lock;

/// Small, so that tiny models take many.
const GRANULE: usize = 64 << 10;

static USED: AtomicU64 = AtomicU64::new(0);

static CAPACITY: AtomicU64 = AtomicU64::new(u64::MAX);

/// Sets how much the pager can have on the card, as if another program held the rest.
pub fn set_capacity(bytes: Option<u64>) {
    CAPACITY.store(bytes.unwrap_or(u64::MAX), Relaxed);
}

pub(super) fn free_bytes() -> u64 {
    CAPACITY.load(Relaxed).saturating_sub(used_bytes())
}

/// The physical memory that the pager has on the card.
pub fn used_bytes() -> u64 {
    USED.load(Relaxed)
}

#[derive(Default)]
pub(super) struct FakeDriver(Mutex<State>);

#[derive(Default)]
struct State {
    reserved: BTreeMap<usize, Mapping>,
    /// By handle: its length, and how many mappings and handles it has.
    physical: BTreeMap<u64, (usize, usize)>,
    created: u64,
    /// The handle that is mapped at each address.
    mapped: BTreeMap<usize, u64>,
}

impl State {
    fn let_go(&mut self, memory: u64) {
        let (len, owners) = self.physical.get_mut(&memory).expect("a live handle");
        *owners -= 1;
        if *owners == 0 {
            USED.fetch_sub(*len as u64, Relaxed);
            self.physical.remove(&memory);
        }
    }
}

fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

fn pages(addresses: &Range<usize>) -> Pages {
    assert!(addresses.start.is_multiple_of(GRANULE) && addresses.len().is_multiple_of(GRANULE));
    Pages { base: pointer(addresses.start), len: addresses.len() }
}

impl Driver for FakeDriver {
    fn granule(&self) -> usize {
        GRANULE
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        attempt(Call::Allocate)?;
        let mapping = Mapping::reserve(len, GRANULE)?;
        // SAFETY: nothing points into the mapping yet.
        unsafe { mapping.pages.set_trap(0..len, true) }?;
        let start = mapping.pages.base.expose_provenance();
        lock(&self.0).reserved.insert(start, mapping);
        Ok(start)
    }

    fn unreserve(&self, addresses: Range<usize>) -> Result<()> {
        let mut state = lock(&self.0);
        assert!(state.mapped.range(addresses.clone()).next().is_none(), "freed while it was mapped");
        state.reserved.remove(&addresses.start).expect("a reservation");
        Ok(())
    }

    fn create(&self, len: usize) -> Result<u64> {
        attempt(Call::Commit)?;
        let State { physical, created, .. } = &mut *lock(&self.0);
        if len as u64 > free_bytes() {
            return Err(PagerError::OutOfMemory { bytes: len as u64, cause: "the fake card is full".into() });
        }
        *created += 1;
        physical.insert(*created, (len, 1));
        USED.fetch_add(len as u64, Relaxed);
        Ok(*created)
    }

    fn release(&self, memory: u64) -> Result<()> {
        lock(&self.0).let_go(memory);
        Ok(())
    }

    fn map(&self, addresses: Range<usize>, memory: u64) -> Result<()> {
        let mut state = lock(&self.0);
        let before = state.mapped.range(..addresses.end).next_back();
        assert!(before.is_none_or(|(start, other)| start + state.physical[other].0 <= addresses.start), "mapped twice");
        let (len, owners) = state.physical.get_mut(&memory).expect("a live handle");
        assert_eq!(*len, addresses.len());
        *owners += 1;
        state.mapped.insert(addresses.start, memory);
        Ok(())
    }

    /// Only the shared zeros are mapped for reading alone, and pages that were never written are zeros too.
    fn allow(&self, addresses: Range<usize>, write: bool) -> Result<()> {
        let pages = pages(&addresses);
        // SAFETY: the pages are within a reservation, and nothing has used them since they were mapped.
        unsafe {
            if write {
                pages.set_trap(0..pages.len, false).map(|()| pages.base.write_bytes(0xff, pages.len))
            } else {
                pages.set_read_only(0..pages.len)
            }
        }
    }

    fn unmap(&self, addresses: Range<usize>) -> Result<()> {
        let (mut state, mut next, pages) = (lock(&self.0), addresses.start, pages(&addresses));
        while next < addresses.end {
            let memory = state.mapped.remove(&next).expect("a mapping starts there");
            next += state.physical[&memory].0;
            state.let_go(memory);
        }
        assert_eq!(next, addresses.end, "part of a mapping was unmapped");
        // SAFETY: the pages are within a reservation, and the pager has finished with them.
        unsafe { pages.set_trap(0..pages.len, true).map(|()| pages.discard(0..pages.len)) }
    }

    fn zero(&self, addresses: &[Extent]) -> Result<()> {
        let ranges = addresses.iter().flat_map(|extent| extent.ranges());
        // SAFETY: the addresses are within a reservation, and trap unless they are mapped.
        ranges.for_each(|range| unsafe { pointer(range.start).write_bytes(0, range.len()) });
        Ok(())
    }

    fn new_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(FakeLane(vec![0; GRANULE])))
    }
}

struct FakeLane(Vec<u8>);

impl FakeLane {
    /// Passes each strip's address on the card, and its bytes in the lane.
    fn copy(&mut self, call: Call, extent: Extent, copy: impl Fn(*mut u8, &mut [u8])) -> Result<()> {
        attempt(call)?;
        let strips = extent.ranges().zip(self.0[..extent.bytes()].chunks_exact_mut(extent.len));
        strips.for_each(|(range, strip)| copy(pointer(range.start), strip));
        Ok(())
    }
}

impl Lane for FakeLane {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn upload(&mut self, to: Extent) -> Result<()> {
        // SAFETY: the strip is within a reservation, and traps unless it is mapped.
        self.copy(Call::Write, to, |card, strip| unsafe { card.copy_from(strip.as_ptr(), strip.len()) })
    }

    fn download(&mut self, from: Extent) -> Result<()> {
        // SAFETY: the strip is within a reservation, and traps unless it is mapped.
        self.copy(Call::Read, from, |card, strip| unsafe { card.copy_to(strip.as_mut_ptr(), strip.len()) })
    }
}
