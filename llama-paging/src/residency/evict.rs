//! Giving memory back: carries out placements until the target is met, and reports.

use std::sync::Arc;
use std::time::Instant;

use super::{Engine, Guard, Residence, State};
use crate::error::{PagerError, Result, catch_panic};
use crate::memory;
use crate::stats::EvictReport;

impl State {
    /// How far down the units are, in a sum that grows with every move.
    fn descent(&self) -> usize {
        self.units().filter_map(|(_, _, unit)| unit.tier()).map(|tier| tier as usize).sum()
    }

    /// The largest piece of memory that is not paged, if that is what keeps the process above `target`.
    fn unpaged_beyond(&self, target: u64) -> Option<PagerError> {
        let notes = self.unpaged.iter().map(|(_, note)| note);
        let is_beyond = self.resident_bytes() + notes.clone().map(|note| note.bytes).sum::<u64>() > target;
        let largest = notes.max_by_key(|note| note.bytes).filter(|_| is_beyond)?;
        Some(PagerError::NotPageable { bytes: largest.bytes, reason: largest.reason.clone() })
    }
}

impl Engine {
    pub fn evict_to(self: &Arc<Self>, target: u64) -> Result<EvictReport> {
        let start = Instant::now();
        let mut state = self.wait_while(self.lock(), |state| state.evicting);
        let (resident_before, written_before) = (state.resident_bytes(), state.meter.bytes_written);
        state.evicting = true;
        let outcome = catch_panic(|| Ok(self.shed(state, target)));

        let mut state = self.lock();
        state.evicting = false;
        state.evictions += 1;
        state.timeline.restart();
        self.pump(&mut state);
        self.changed.notify_all();
        let (resident_after, written_bytes) = (state.resident_bytes(), state.meter.bytes_written - written_before);
        let (unpaged, predicted_return) = (state.unpaged_beyond(target), state.forecast_return());
        let regions = state.regions.values().flat_map(|entry| &entry.region.runs);
        let mut files: Vec<_> = regions.map(|run| run.file.clone()).collect();
        drop(state);

        files.dedup_by(|a, b| Arc::ptr_eq(a, b));
        files.iter().for_each(|file| file.drop_cache());
        memory::trim_allocator();
        let report = EvictReport {
            resident_before,
            resident_after,
            written_bytes,
            predicted_return,
            shortfall: outcome?.or(unpaged),
            elapsed: start.elapsed(),
        };
        tracing::debug!(?report, target, "evicted");
        Ok(report)
    }

    /// Evicts in rounds, since compressed sizes are estimates, and units in use come free later.
    /// Returns the failure that kept it from the target, if one did.
    fn shed<'a>(self: &'a Arc<Self>, mut state: Guard<'a>, target: u64) -> Option<PagerError> {
        state.cancel_restores();
        // A block is held both ways for a moment, which a tight budget has no room for.
        let roomy = state.budget.is_none_or(|budget| state.working_set_bytes() <= budget / 2);
        let mut compress =
            roomy && state.meter.compressed_tier_can_pay() && state.config().is_some_and(|config| config.compression);
        let mut failure = None;
        while state.resident_bytes() > target {
            state.contexts.release_idle_scratch();
            memory::providers().iter().for_each(|provider| provider.release_staging());
            let (moves, before) = (state.plan_moves(target, compress, failure.is_none()), state.descent());
            if moves.is_empty() {
                if state.units().all(|(_, _, unit)| unit.is_idle() && unit.residence != Residence::Queued) {
                    state.contexts.release_busy_scratch_later();
                    return failure.filter(|_| state.resident_bytes() > target);
                }
                state = self.wait(state);
                state.cancel_restores();
                continue;
            }
            let failed;
            (state, failed) = self.move_down(state, moves, failure.is_none());
            compress &= failed.is_none() && state.descent() != before;
            failure = failure.or(failed);
        }
        None
    }
}
