//! Reading a saved conversation's blocks before its context exists, when restore threads have nothing else to do.

use std::collections::VecDeque;
use std::sync::Arc;

use super::lock::Guard;
use super::parts::queue::Source;
use super::{Engine, State};
use crate::error::catch_panic;
use crate::layout::FRAME;
use crate::store::{ReadAhead, Slot};

impl State {
    pub(super) fn read_ahead_bytes(&self) -> u64 {
        self.settings.as_ref().map_or(0, |settings| settings.store.read_ahead.bytes())
    }

    pub(super) fn can_read_ahead(&self) -> bool {
        !self.to_read_ahead.is_empty()
            && !self.evictions.is_running()
            && !self.activity.closed
            && self.queue.next_prefetch().is_none()
            && self.queue.fetching_from(Source::Flash) < self.costs.depth
            && self.has_plenty_of_room()
    }
}

impl Guard<'_> {
    /// Returns `false` if there was nothing to read.
    pub(super) fn read_ahead_once(&mut self) -> bool {
        if !self.can_read_ahead() {
            return false;
        }
        let (mut slots, mut bytes) = (Vec::new(), 0);
        while let Some(slot) =
            self.to_read_ahead.pop_front_if(|slot| bytes == 0 || bytes + slot.address.padded_len() <= FRAME)
        {
            bytes += slot.address.padded_len();
            slots.push(slot);
        }
        let cost = ReadAhead::cost(&slots) as u64;
        self.reserve_staging(cost);
        self.start_fetching(Source::Flash);
        let outcome = self.unlocked(move || catch_panic(|| slots[0].store.read_ahead.read(&slots)));
        self.finish_fetching(Source::Flash, if outcome.is_ok() { bytes as u64 } else { 0 });
        self.staging.unreserve(cost);
        self.queue.finish_job();
        // The decode that needs the blocks meets the failure again, and reports it.
        if outcome.is_err() {
            self.to_read_ahead.clear();
        }
        true
    }
}

impl Engine {
    /// Replaces what is still to be read ahead. The slots are of the pager's store.
    pub fn read_ahead(self: &Arc<Self>, slots: VecDeque<Arc<Slot>>) {
        self.follow_system_room();
        let mut state = self.lock();
        state.to_read_ahead = slots;
        state.workers.try_again();
    }
}
