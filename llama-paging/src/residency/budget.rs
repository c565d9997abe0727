//! Staying within a budget: what stays resident, and what makes way.
//!
//! A forward pass is a cyclic scan, on which evicting the least recently used misses every time. So
//! a fixed set is kept, spread over the layers, and the rest streams through a window.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Engine, Guard, Need, Residence, State, Unit, UnitId, device_staging_bytes};
use crate::error::{PagerError, Result};
use crate::planner::Tier;
use crate::stats::{EvictReport, Layer};

/// Enough to keep flash busy while resident layers compute.
const WINDOW: u64 = 32 << 20;
/// Enough for a few reads in flight.
const MOST_STAGING: u64 = 16 << 20;
/// How much more each pass's uses count than the last one's: a use fades by half in 70 passes.
const HEAT_PER_PASS: f64 = 0.01;

impl Unit {
    /// Whether it can go without a write, and without harm to what is kept or wanted soon.
    fn is_spare(&self) -> bool {
        self.residence == Residence::Resident && self.is_idle() && self.has_copy() && !self.kept && self.claims == 0
    }
}

fn device_staging_to_come() -> u64 {
    crate::memory::providers().iter().map(|provider| provider.staging_to_come()).sum()
}

impl State {
    fn least_staging(&self) -> u64 {
        self.regions.values().map(|entry| entry.region.largest_staging).max().unwrap_or(0)
    }

    fn largest_step(&self) -> u64 {
        self.regions.values().map(|entry| entry.region.largest_step).max().unwrap_or(0)
    }

    /// What no eviction can free during a pass, apart from compute buffers.
    fn floor_bytes(&self) -> u64 {
        let fixed: u64 = self.regions.values().map(|entry| entry.region.fixed_bytes).sum();
        fixed + device_staging_bytes() + self.store_resident_bytes()
    }

    pub(super) fn least_budget(&self) -> u64 {
        self.floor_bytes()
            + device_staging_to_come()
            + self.contexts.peak_scratch()
            + self.largest_step()
            + self.least_staging()
    }

    /// Works out the bound in force. The soft budget never counts as less than a decode needs.
    pub(super) fn settle_budget(&mut self) {
        let soft = self.soft_budget.map(|soft| soft.max(self.least_budget()));
        self.budget = self.app_budget.into_iter().chain(soft).min();
    }

    /// Starts afresh with the app's budget alone.
    pub(super) fn reset_budget(&mut self, budget: Option<u64>) {
        (self.app_budget, self.soft_budget, self.budget) = (budget, None, budget);
    }

    pub(super) fn check_budget(&self, budget: Option<u64>) -> Result<()> {
        match budget.map(|budget| (budget, self.least_budget())) {
            Some((budget, least)) if budget < least => Err(PagerError::BudgetTooSmall { budget, least }),
            _ => Ok(()),
        }
    }

    /// The part of a budget that is set aside for staging: one unit's, and more if there is memory to spare.
    fn staging_allowance(&self, budget: u64) -> u64 {
        self.least_staging() + (budget.saturating_sub(self.least_budget()) / 16).min(MOST_STAGING)
    }

    pub(super) fn has_staging_room(&self, bytes: u64) -> bool {
        bytes == 0
            || self.budget.is_none_or(|budget| self.staging.lent_bytes() + bytes <= self.staging_allowance(budget))
    }

    /// The bound on [`State::held_bytes`].
    pub(super) fn ceiling(&self) -> Option<u64> {
        self.budget.map(|budget| budget.saturating_sub(self.staging_allowance(budget) + device_staging_to_come()))
    }

    /// What is left of the budget for weights and KV.
    pub(super) fn room_for_units(&self) -> Option<u64> {
        Some(self.ceiling()?.saturating_sub(self.floor_bytes() + self.contexts.scratch_bytes()))
    }

    /// How much has to go before `bytes` more fit.
    fn excess(&self, bytes: u64) -> u64 {
        self.ceiling().map_or(0, |ceiling| (self.held_bytes() + bytes).saturating_sub(ceiling))
    }

    pub(super) fn has_room(&self, bytes: u64) -> bool {
        self.excess(bytes) == 0
    }

    /// Warms the experts or rows of `need`. `now` grows with each pass, which fades all earlier uses at no cost.
    pub(super) fn note_use(&mut self, need: &Need) {
        if !need.undecided && self.region(need.units.region).parts[need.units.range.start].is_sparse() {
            let now = 1.0 + self.passes_begun as f64 * HEAT_PER_PASS;
            self[&need.units].iter_mut().for_each(|unit| unit.heat = now + (unit.heat - now).exp().ln_1p());
        }
    }

    /// Marks the fixed set for a pass that is about to begin.
    pub(super) fn choose_what_stays(&mut self, needs: &[Need]) {
        let Some(room) = self.room_for_units() else { return };
        self.regions.values_mut().flat_map(|entry| &mut entry.units).for_each(|unit| unit.kept = false);

        // The least that can be streamed at a time: a step, or on a device a layer.
        let mut pieces: BTreeMap<(Layer, usize), (u64, Vec<&Need>)> = BTreeMap::new();
        for need in needs {
            let region = self.region(need.units.region);
            let part = &region.parts[need.units.range.start];
            if !part.is_sparse() && !need.undecided {
                let step = if region.memory.is_device() { 0 } else { need.step };
                let piece = pieces.entry((part.layer, step)).or_default();
                piece.0 += region.bytes(need.units.range.clone());
                piece.1.push(need);
            }
        }
        // The output matrix can dwarf a layer. Streaming it would take a window as large, so it is kept first.
        let in_layers = pieces.iter().filter(|((layer, _), _)| matches!(layer, Layer::Block(_)));
        let largest = in_layers.map(|(_, piece)| piece.0).max().unwrap_or(0);
        let mut left = room.saturating_sub((2 * largest + WINDOW.min(room / 8)).min(room));
        let mut pieces: Vec<_> = pieces.into_iter().collect();
        // What is written is kept first, since streaming it would write flash for each token. Reversing the
        // bits of a layer's number spreads the rest evenly, so that reading overlaps compute all the way.
        pieces.sort_by_key(|((layer, _), (bytes, needs))| {
            let spread = if let Layer::Block(index) = layer { index.reverse_bits() } else { u32::MAX };
            (!needs.iter().any(|need| need.write), *bytes <= largest, spread)
        });
        for need in pieces.into_iter().flat_map(|(_, (_, needs))| needs) {
            let region = self.region(need.units.region).clone();
            let units = self[&need.units].iter_mut().zip(&region.parts[need.units.range.clone()]);
            for (unit, part) in
                units.filter(|(unit, _)| !unit.kept && (need.write || unit.residence != Residence::Empty))
            {
                unit.kept = part.bytes() <= left;
                left = left.saturating_sub(part.bytes());
            }
        }
        self.victims.clear();
        if needs.iter().any(|need| !self.lacking(std::slice::from_ref(need)).is_empty()) {
            self.rank_victims();
        }
    }

    /// Lists all that holds memory: first what streams, then the coldest experts, then what is kept.
    fn rank_victims(&mut self) {
        let holding =
            self.units().filter(|(_, _, unit)| unit.is_idle() && (unit.is_committed() || unit.blob.is_some()));
        let mut ranked: Vec<_> = holding
            .map(|(id, part, unit)| ((unit.kept, unit.claims > 0, unit.heat.to_bits(), Reverse(part.layer)), id))
            .collect();
        ranked.sort_unstable();
        self.victims = ranked.into_iter().map(|(_, id)| id).collect();
    }

    /// Puts streamed units that have had their turn at the head of the victims.
    pub(super) fn offer_as_victims(&mut self, done: &[Need]) {
        if self.budget.is_none() {
            return;
        }
        for id in done.iter().flat_map(|need| need.units.ids()).rev() {
            if self[id].is_spare() && !self.part(id).is_sparse() {
                self.victims.push_front(id);
            }
        }
    }

    /// The next victims that pass `test`: about `bytes` of them, in whole allocations.
    fn take_victims(&mut self, bytes: u64, test: impl Fn(&Unit) -> bool) -> Vec<UnitId> {
        let (mut taken, mut total) = (Vec::<UnitId>::new(), 0);
        while let Some(&id) = self.victims.front() {
            if self.get(id).is_some_and(&test) {
                let allocation = |id: UnitId| (id.region, self.part(id).allocation);
                let together = |&last: &UnitId| allocation(last) == allocation(id) && !self.part(id).is_sparse();
                if total >= bytes && !taken.last().is_some_and(together) {
                    break;
                }
                total += self.part(id).bytes();
                taken.push(id);
            }
            self.victims.pop_front();
        }
        taken.sort_unstable();
        taken.dedup();
        taken
    }

    /// Evicts spare units until `bytes` more fit, or none is left.
    pub(super) fn evict_spare(&mut self, bytes: u64) {
        while !self.has_room(bytes) && !self.victims.is_empty() {
            let victims = self.take_victims(self.excess(bytes), Unit::is_spare);
            self.release(&victims);
        }
    }
}

impl Engine {
    pub fn set_budget(self: &Arc<Self>, budget: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        state.check_budget(budget)?;
        state.app_budget = budget;
        self.obey_budget(state)
    }

    pub fn set_soft_budget(self: &Arc<Self>, budget: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        state.soft_budget = budget;
        self.obey_budget(state)
    }

    fn obey_budget(self: &Arc<Self>, mut state: Guard<'_>) -> Result<EvictReport> {
        state.settle_budget();
        self.changed.notify_all();
        let (resident, ceiling) = (state.resident_bytes(), state.ceiling());
        match ceiling.filter(|&ceiling| state.held_bytes() > ceiling) {
            Some(ceiling) => {
                drop(state);
                let mut report = self.evict_to(ceiling)?;
                // A budget is on what is paged.
                report.shortfall.take_if(|cause| matches!(cause, PagerError::NotPageable { .. }));
                Ok(report)
            }
            None => Ok(EvictReport {
                resident_before: resident,
                resident_after: resident,
                written_bytes: 0,
                elapsed: Default::default(),
                predicted_return: Default::default(),
                shortfall: None,
            }),
        }
    }

    pub fn app_budget(&self) -> Option<u64> {
        self.lock().app_budget
    }

    pub fn least_budget(&self) -> u64 {
        self.lock().least_budget()
    }

    /// Evicts whatever it takes for `needs`, whose units the caller has pinned, to fit the budget.
    /// `false` if other threads hold what would have to go.
    pub(super) fn make_room<'a>(
        self: &'a Arc<Self>,
        mut state: Guard<'a>,
        needs: &[Need],
    ) -> (Guard<'a>, Result<bool>) {
        let mut write_failure = None;
        while let Some(budget) = state.budget {
            let cost = state.commit_cost(&state.lacking(needs));
            state.evict_spare(cost);
            if !state.has_room(cost) {
                state.contexts.release_idle_scratch();
                state.take_spent(usize::MAX);
            }
            if state.has_room(cost) {
                break;
            }

            state.rank_victims();
            let (excess, can_write) = (state.excess(cost), write_failure.is_none());
            let victims = state.take_victims(excess, |unit| can_write || unit.on_flash() || unit.is_spare());
            if victims.is_empty() {
                let own_pins: usize = needs.iter().map(|need| need.units.range.len()).sum();
                let all_pins: usize = state.units().map(|(_, _, unit)| unit.pins as usize).sum();
                let moving = state.units().any(|(_, _, unit)| unit.saving || unit.residence == Residence::Loading);
                let stuck = all_pins == own_pins && !moving;
                if stuck && state.app_budget != Some(budget) {
                    state.soft_budget = Some(budget + excess);
                    state.settle_budget();
                    continue;
                }
                let too_small = PagerError::BudgetTooSmall { budget, least: budget + excess };
                let outcome = if !stuck { Ok(false) } else { Err(write_failure.unwrap_or(too_small)) };
                return (state, outcome);
            }
            if victims.iter().any(|&id| state[id].claims > 0) {
                state.drop_all_claims();
            }
            let moves = victims.into_iter().map(|id| (id, Tier::Flash)).collect();
            let failure;
            (state, failure) = self.move_down(state, moves, can_write);
            write_failure = write_failure.or(failure);
        }
        (state, Ok(true))
    }
}
