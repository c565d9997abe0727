//! Sums over the parts: what is held, what a decode needs, and how much room the budget leaves.
//! None of them visits a unit.

use super::State;
use super::parts::budget::Floor;
use crate::restore::PagedRegion;

/// With this much to spare, memory that only saves time is kept without a thought.
const PLENTY: u64 = 256 << 20;

impl State {
    pub(super) fn store_resident_bytes(&self) -> u64 {
        self.settings.as_ref().map_or(0, |settings| settings.store.resident_bytes())
    }

    pub(super) fn compressed_bytes(&self) -> u64 {
        self.table.totals().blobs + self.staging.retired_bytes()
    }

    /// Compute buffers, devices' staging and undo copies.
    pub(super) fn scratch_bytes(&self) -> u64 {
        self.contexts.bytes() + self.staging.device_bytes() + self.activity.undo_bytes
    }

    /// Everything resident but the host's staging, for which a budget sets memory aside.
    pub(super) fn held_bytes(&self) -> u64 {
        self.table.resident_bytes(|_| true)
            + self.compressed_bytes()
            + self.scratch_bytes()
            + self.store_resident_bytes()
    }

    pub(super) fn resident_bytes(&self) -> u64 {
        self.held_bytes() + self.staging.bytes()
    }

    /// What would be held with everything restored.
    pub(super) fn working_set_bytes(&self) -> u64 {
        self.held_bytes() - self.compressed_bytes() + self.table.totals().absent
    }

    /// What is held outside units, and that no eviction can free during a pass, apart from compute buffers.
    fn fixed_bytes(&self) -> u64 {
        let in_regions: u64 = self.table.entries().map(|entry| entry.region.fixed_bytes).sum();
        in_regions + self.staging.device_bytes() + self.store_resident_bytes()
    }

    pub(super) fn floor(&self) -> Floor {
        let most =
            |size: fn(&PagedRegion) -> u64| self.table.entries().map(|entry| size(&entry.region)).max().unwrap_or(0);
        let unit_staging = most(|region| region.largest_staging);
        Floor {
            fixed: self.fixed_bytes() + self.staging.device_bytes_to_come() + unit_staging,
            unit_staging,
            weights_step: most(|region| if region.is_kv() { 0 } else { region.largest_step }),
            largest_step: most(|region| region.largest_step),
            in_use: self.contexts.granted_to_others(None).unwrap_or(0) + self.activity.undo_bytes,
        }
    }

    /// What any batch of any context needs, but for its compute buffers.
    pub(super) fn base_for_any_batch(&self) -> u64 {
        let floor = self.floor();
        floor.fixed + floor.largest_step.max(self.contexts.limits().lookup)
    }

    pub(super) fn least_budget(&self) -> u64 {
        self.base_for_any_batch() + self.contexts.limits().scratch
    }

    pub(super) fn bound(&self) -> Option<u64> {
        self.budget.requested().and_then(|_| self.budget.bound(&self.floor()))
    }

    /// The bound on [`State::held_bytes`].
    pub(super) fn ceiling(&self) -> Option<u64> {
        let floor = self.budget.requested().map(|_| self.floor())?;
        let bound = self.budget.bound(&floor)?;
        let staging = floor.staging_allowance(bound).max(self.staging.bytes());
        Some(bound.saturating_sub(staging + self.staging.device_bytes_to_come()))
    }

    /// What is left of the bound for weights and KV. `None` without one.
    pub(super) fn room_for_units(&self) -> Option<u64> {
        Some(self.ceiling()?.saturating_sub(self.fixed_bytes() + self.contexts.bytes() + self.activity.undo_bytes))
    }

    /// How much has to go before `bytes` more fit.
    pub(super) fn excess(&self, bytes: u64) -> u64 {
        self.ceiling().map_or(0, |ceiling| (self.held_bytes() + bytes).saturating_sub(ceiling))
    }

    /// Whether not everything fits. Under any other bound the engine works as it does with none.
    pub(super) fn is_tight(&self) -> bool {
        self.excess(self.table.totals().absent) > 0
    }

    pub(super) fn has_plenty_of_room(&self) -> bool {
        self.excess(self.table.totals().absent + PLENTY) == 0
    }

    pub(super) fn has_staging_room(&self, bytes: u64) -> bool {
        let within_allowance = |bound| self.staging.lent_bytes() + bytes <= self.floor().staging_allowance(bound);
        bytes == 0 || self.has_plenty_of_room() || self.bound().is_none_or(within_allowance)
    }
}
