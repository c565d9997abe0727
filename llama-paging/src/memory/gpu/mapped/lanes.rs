//! Pinned host memory that transfers pass through. A driver copies from ordinary memory one call at a time, at the
//! speed of one core; with a lane each, several threads fill the bus.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::Driver;
use crate::error::Result;
use crate::layout::Extent;
use crate::memory::DeviceStaging;
use crate::sync::lock;

const MAX_LANES: usize = 12;

/// Pinned memory, and a queue of its own. Extents are of the device's addresses, and their bytes are packed at the
/// start of the lane. Each transfer is complete when it returns.
pub(in crate::memory) trait Lane: Send {
    fn bytes(&mut self) -> &mut [u8];

    fn upload(&mut self, to: Extent) -> Result<()>;

    fn download(&mut self, from: Extent) -> Result<()>;
}

pub(in crate::memory::gpu) struct Lanes {
    pub driver: Arc<dyn Driver>,
    idle: Mutex<Vec<Box<dyn Lane>>>,
    /// A lane has become idle, or there are fewer.
    changed: Condvar,
    /// How many there are. It changes only under `idle`'s lock.
    count: AtomicUsize,
    /// How many buffers there are that may need them.
    users: AtomicUsize,
}

/// A place among the lanes, which goes back even after a panic.
struct Turn<'a> {
    lanes: &'a Lanes,
    lane: Option<Box<dyn Lane>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut idle = lock(&self.lanes.idle);
        match self.lane.take() {
            Some(lane) => idle.push(lane),
            None => _ = self.lanes.count.fetch_sub(1, Relaxed),
        }
        self.lanes.changed.notify_one();
    }
}

impl Lanes {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        let (idle, changed, count, users) = Default::default();
        Self { driver, idle, changed, count, users }
    }

    pub fn add_user(&self) {
        self.users.fetch_add(1, Relaxed);
    }

    pub fn remove_user(&self) {
        if self.users.fetch_sub(1, Relaxed) == 1 {
            self.release();
        }
    }

    /// Passes each piece of an extent that a lane can hold, with where it starts in the extent's packed bytes.
    fn transfer(
        &self,
        extent: Extent,
        mut piece: impl FnMut(&mut dyn Lane, Extent, usize) -> Result<()>,
    ) -> Result<()> {
        let all_taken = |idle: &mut Vec<_>| idle.is_empty() && self.count.load(Relaxed) == MAX_LANES;
        let mut idle = self.changed.wait_while(lock(&self.idle), all_taken).unwrap_or_else(PoisonError::into_inner);
        let lane = idle.pop();
        self.count.fetch_add(usize::from(lane.is_none()), Relaxed);
        drop(idle);
        let mut turn = Turn { lanes: self, lane };
        let lane = match &mut turn.lane {
            Some(lane) => lane,
            none => none.insert(self.driver.new_lane()?),
        };
        extent.pieces(self.driver.granule()).try_for_each(|(part, start)| piece(&mut **lane, part, start))
    }

    pub fn upload(&self, to: Extent, data: &[u8]) -> Result<()> {
        self.transfer(to, |lane, part, start| {
            lane.bytes()[..part.bytes()].copy_from_slice(&data[start..][..part.bytes()]);
            lane.upload(part)
        })
    }

    pub fn download(&self, from: Extent, out: &mut [u8]) -> Result<()> {
        self.transfer(from, |lane, part, start| {
            lane.download(part).map(|()| out[start..][..part.bytes()].copy_from_slice(&lane.bytes()[..part.bytes()]))
        })
    }
}

impl DeviceStaging for Lanes {
    fn bytes(&self) -> u64 {
        (self.count.load(Relaxed) * self.driver.granule()) as u64
    }

    fn bytes_to_come(&self) -> u64 {
        let most = if self.users.load(Relaxed) > 0 { MAX_LANES * self.driver.granule() } else { 0 };
        (most as u64).saturating_sub(self.bytes())
    }

    fn release(&self) {
        let mut idle = lock(&self.idle);
        let freed = std::mem::take(&mut *idle);
        self.count.fetch_sub(freed.len(), Relaxed);
        drop(idle);
        self.changed.notify_all();
    }
}
