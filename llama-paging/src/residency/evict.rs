//! Giving memory back: carries out placements until the target is met, and reports.

use std::sync::Arc;
use std::time::Instant;

use super::lock::Guard;
use super::placement::Routes;
use super::save::Move;
use super::{Engine, State};
use crate::error::{PagerError, Result, catch_panic};
use crate::layout::Pool;
use crate::memory::DeviceStaging;
use crate::os;
use crate::stats::EvictReport;

/// One runs at a time.
#[derive(Default)]
pub(super) struct Evictions {
    running: bool,
    /// The running one has something to give back, and so asks graphs to stop.
    wants_pins_back: bool,
    finished: u64,
}

impl Evictions {
    pub fn is_running(&self) -> bool {
        self.running
    }

    pub fn wants_pins_back(&self) -> bool {
        self.wants_pins_back
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }
}

impl State {
    /// How far down the units are, in a sum that grows with every move.
    fn tier_sum(&self) -> usize {
        self.table.iter().filter_map(|(_, _, unit)| unit.tier()).map(|tier| tier as usize).sum()
    }

    /// Whether some memory will come free, or can be moved, once others have finished with it.
    fn is_in_use(&self) -> bool {
        self.passes.others_have_pins(None) || self.is_transferring()
    }
}

impl Engine {
    /// Upkeep stays within the target too, until memory is next used or bounded.
    pub fn evict_to(self: &Arc<Self>, pool: Pool, target: u64) -> Result<EvictReport> {
        self.lock().upkeep.limit_to(pool, target);
        self.evict(pool, target)
    }

    pub(super) fn evict(self: &Arc<Self>, pool: Pool, target: u64) -> Result<EvictReport> {
        if pool == Pool::Device {
            self.follow_system_room();
        }
        let (start, mut state) = (Instant::now(), self.lock());
        state.wait_until(|state| !state.evictions.running);
        let (before, written_before) = (state.resident(), state.costs.bytes_written);
        (state.evictions.running, state.evictions.wants_pins_back) = (true, before[pool] > target);
        drop(state);
        let shortfall = catch_panic(|| Ok(self.lock().evict_in_rounds(pool, target)));

        let mut state = self.lock();
        state.evictions = Evictions { finished: state.evictions.finished + 1, ..Evictions::default() };
        state.timeline.restart();
        let (after, written_bytes) = (state.resident(), state.costs.bytes_written - written_before);
        let predicted_return = state.forecast_return();
        let files = state.table.model_files();
        drop(state);

        files.iter().for_each(|file| file.drop_cache());
        os::trim_allocator();
        let elapsed = start.elapsed();
        let report = EvictReport {
            resident_before: before[Pool::Total],
            resident_after: after[Pool::Total],
            device_before: before[Pool::Device],
            device_after: after[Pool::Device],
            written_bytes,
            predicted_return,
            shortfall: shortfall?,
            elapsed,
        };
        tracing::debug!(?report, ?pool, target, "evicted");
        Ok(report)
    }
}

impl Guard<'_> {
    /// Evicts in rounds, since compressed sizes are estimates, and units in use come free later.
    /// Returns the failure that kept it from the target, if one did.
    fn evict_in_rounds(&mut self, pool: Pool, target: u64) -> Option<PagerError> {
        // A block is held both ways for a moment, which a tight budget has no room for.
        let roomy = |pool| self.bound(pool).is_none_or(|bound| self.working_set(pool) <= bound / 2);
        let may_compress =
            self.costs.compressed_tier_can_pay() && self.config().is_some_and(|config| config.compression);
        let compress = pool != Pool::Device && roomy(Pool::Ram) && roomy(Pool::Total) && may_compress;
        let (mut routes, mut failure) = (Routes { compress, offload: pool == Pool::Device, write: true }, None);
        loop {
            let mut mover = self.mover();
            mover.cancel_restores();
            if mover.resident()[pool] > target {
                mover.release_idle_memory();
                let devices = mover.staging.devices().to_vec();
                let release = if pool == Pool::Device { DeviceStaging::release_device } else { DeviceStaging::release };
                mover.unlocked(|| devices.iter().for_each(|device| release(&**device)));
            }
            drop(mover);
            if self.resident()[pool] <= target {
                return None;
            }
            let (mut moves, before) = (self.plan_moves(pool, target, routes), self.tier_sum());
            if routes.offload && moves.iter().any(|&(_, action)| action == Move::Offload) {
                self.fit_offloads(&mut moves);
                // What cannot go to RAM goes to flash in the next round.
                routes.offload = !moves.is_empty() && self.move_down(moves, routes.write).is_none();
            } else if !moves.is_empty() {
                let failed = self.move_down(moves, routes.write);
                routes.write &= failed.is_none();
                routes.compress &= failed.is_none() && self.tier_sum() != before;
                failure = failure.or(failed);
            } else if self.is_in_use() {
                let mark = |state: &State| (state.room_mark(), state.table.totals(), state.activity.saves);
                let seen = mark(self);
                self.wait_until(move |state| mark(state) != seen || !state.is_in_use());
            } else if self.contexts.with_idle_buffers().is_empty() {
                self.contexts.release_busy_buffers_later();
                return failure;
            }
        }
    }
}
