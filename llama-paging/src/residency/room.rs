//! Setting bounds, and making room under them.

use std::sync::Arc;
use std::time::Duration;

use super::lock::Guard;
use super::mover::Mover;
use super::parts::passes::PassId;
use super::save::Move;
use super::{Engine, Need, State};
use crate::error::{PagerError, Result};
use crate::layout::UnitId;
use crate::os::Headroom;
use crate::planner::Tier;
use crate::stats::EvictReport;

/// How long a reading of the system's free memory is trusted. It takes some tens of microseconds.
const SYSTEM_ROOM_LASTS: Duration = Duration::from_millis(100);

/// What is left free of a system's limit, for the app's own allocations and for its code in the page cache.
fn system_reserve(room: Headroom) -> u64 {
    (room.limit / 20).clamp(24 << 20, 256 << 20)
}

impl State {
    /// Starts to rank victims, unless that is being done.
    pub(super) fn rank_victims(&mut self) {
        if !self.table.is_ranked() {
            self.table.start_ranking();
            // Passes claim nothing while there is no ranking.
            self.passes.drop_claims(&mut self.table);
        }
    }

    /// Chooses what stays resident through a pass that is about to begin.
    pub(super) fn choose_what_stays(&mut self, needs: &[Need]) {
        // Ranking anew visits every unit, so it does not stop the moment that everything fits.
        let fits_easily = self.excess(self.table.totals().absent + self.working_set_bytes() / 4) == 0;
        match self.room_for_units() {
            Some(room) if self.is_tight() || (self.table.is_ranked() && !fits_easily) => {
                self.kept.choose(needs, room, &mut self.table);
                self.rank_victims();
            }
            _ => {
                self.table.stop_ranking();
                self.kept.clear(&mut self.table);
            }
        }
    }

    /// What can be held without taking more of the system's RAM: all that is held now, and what is evicted from a
    /// card's own memory. Units that wait for their restore are left out, since their pages are still counted as free.
    fn outside_system_room(&self) -> u64 {
        let dedicated = self.table.entries().filter(|entry| !entry.region.capabilities.takes_system_ram);
        let yet_to_come: u64 = dedicated.map(|entry| entry.totals.absent + entry.totals.unfilled).sum();
        (self.held_bytes() + yet_to_come).saturating_sub(self.table.totals().unfilled)
    }
}

impl Mover<'_, '_> {
    /// Evicts about `bytes` of victims that need no write, and pass `test`. Returns whether there were any.
    pub(super) fn evict_clean(&mut self, bytes: u64, test: impl Fn(UnitId) -> bool) -> bool {
        let victims = self.table.victims(bytes, false, test);
        self.finish_moves(&victims.iter().map(|&id| (id, Move::To(Tier::Flash))).collect::<Vec<_>>());
        !victims.is_empty()
    }
}

impl Guard<'_> {
    /// Evicts whatever it takes for `cost` more bytes to fit, and runs `commit` while they do. The caller has the turn
    /// to make room, and pins only through the pass `own`. A soft bound gives way only if the bytes are `required`.
    pub(super) fn make_room<T>(
        &mut self,
        own: Option<PassId>,
        required: bool,
        cost: impl Fn(&Mover<'_, '_>) -> u64,
        commit: impl FnOnce(&mut Mover<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        let mut write_failure = None;
        loop {
            let mut mover = self.mover();
            let excess = mover.excess(cost(&mover));
            if excess == 0 {
                return commit(&mut mover);
            }
            mover.rank_victims();
            if mover.evict_clean(excess, |_| true) || mover.release_idle_memory() {
                continue;
            }
            drop(mover);

            let dirty = self.table.victims(excess, write_failure.is_none(), |_| true);
            if !dirty.is_empty() {
                write_failure = self.move_down(dirty.into_iter().map(|id| (id, Tier::Flash)).collect(), true);
                continue;
            }
            let state = &mut **self;
            if state.passes.drop_claims(&mut state.table) || state.kept.shrink(excess, &mut state.table) {
                continue;
            }
            let others_hold_memory = move |state: &State| state.passes.others_have_pins(own) || state.is_transferring();
            if others_hold_memory(state) {
                let seen = state.room_mark();
                self.wait_until(move |state| state.room_mark() != seen || !others_hold_memory(state));
                continue;
            }
            let floor = state.floor();
            if !(required && state.budget.give_way(&floor, excess)) {
                let (budget, bound) = (state.budget.app().unwrap_or(0), state.bound().unwrap_or(0));
                // A budget sets a sixteenth of its spare bytes aside for staging, so it has to rise by that much more.
                let too_small = PagerError::BudgetTooSmall { budget, least: bound + excess + excess.div_ceil(15) };
                return Err(write_failure.unwrap_or(too_small));
            }
        }
    }
}

impl Engine {
    pub fn set_budget(self: &Arc<Self>, budget: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        let (floor, scratch) = (state.floor(), state.contexts.least_scratch());
        state.budget.set_app(budget, &floor, scratch)?;
        self.obey_bound(state)
    }

    /// Sets a bound for memory pressure, which gives way to what a decode needs.
    pub fn set_pressure_bound(self: &Arc<Self>, bound: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        state.budget.set_pressure(bound);
        self.obey_bound(state)
    }

    /// Brings the system's bound up to date, for a caller that makes its own room as it goes.
    pub(super) fn follow_system_room(self: &Arc<Self>) {
        if self.inspect(|state| state.budget.system_is_older_than(SYSTEM_ROOM_LASTS)) {
            self.read_system_room(0);
        }
    }

    /// Evicts until the system can hold `bytes` more that are not paged.
    pub fn make_way(self: &Arc<Self>, bytes: u64) -> Result<()> {
        self.read_system_room(bytes);
        self.obey_bound(self.lock()).map(drop)
    }

    /// The last bound stays if the system's files cannot be read, as when the process has no descriptor left.
    fn read_system_room(self: &Arc<Self>, about_to_use: u64) {
        let found = self.inspect(|state| Some((state.settings.clone()?, state.outside_system_room())));
        let Some((settings, before)) = found else { return };
        let Some(room) = settings.system.headroom() else { return };

        let mut state = self.lock();
        if state.settings.as_ref().is_some_and(|now| Arc::ptr_eq(now, &settings)) {
            // A restore moves bytes from free to resident meanwhile. The lower figure counts none twice.
            let held = state.outside_system_room().min(before);
            state.budget.set_system((held + room.free).saturating_sub(system_reserve(room) + about_to_use));
        }
    }

    fn obey_bound(self: &Arc<Self>, state: Guard<'_>) -> Result<EvictReport> {
        let (resident, ceiling) = (state.resident_bytes(), state.ceiling().filter(|_| state.excess(0) > 0));
        drop(state);
        ceiling.map_or(Ok(EvictReport::of_nothing(resident)), |ceiling| self.evict_to(ceiling))
    }

    pub fn app_budget(&self) -> Option<u64> {
        self.inspect(|state| state.budget.app())
    }

    pub fn least_budget(&self) -> u64 {
        self.inspect(State::least_budget)
    }
}
