//! Giving memory back: asks the planner where everything should go, and takes it there.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use super::{Engine, Guard, Kind, Residence, State, UnitId};
use crate::codec::Format;
use crate::error::{PagerError, Result, catch_panic};
use crate::memory;
use crate::planner::{self, Costs, Item, Tier};
use crate::stats::{EvictReport, Layer};

/// What the planner is asked, and the units behind each item.
struct Question {
    items: Vec<Item>,
    members: Vec<Vec<UnitId>>,
    costs: Costs,
}

impl State {
    /// Describes the dense weights and KV for which `include` holds.
    fn question(&self, compress: bool, include: impl Fn(UnitId) -> bool) -> Question {
        let units = self.units().filter(|&(id, part, _)| !part.is_sparse() && include(id));
        // Within a layer, the first weights are needed before the KV.
        let mut units: Vec<_> =
            units.filter_map(|(id, part, unit)| Some(((part.layer, id), part, unit, unit.tier()?))).collect();
        units.sort_unstable_by_key(|unit| unit.0);

        let (mut items, mut members, mut stages) = (Vec::new(), Vec::new(), Vec::<(Layer, u64)>::new());
        let groups = units
            .chunk_by(|a, b| (a.0.0, a.0.1.region, a.1.allocation, a.3) == (b.0.0, b.0.1.region, b.1.allocation, b.3));
        for group in groups {
            let ((layer, id), first, _, now) = group[0];
            if stages.last().is_none_or(|stage| stage.0 != layer) {
                stages.push((layer, 0));
            }
            let mut item = Item::new(stages.len() - 1, 0);
            let mut compressed = 0;
            for &(_, part, unit, _) in group {
                let format = self.format_in(Tier::Flash, part, unit);
                let size_in =
                    |tier| self.meter.encoded_size(self.format_in(tier, part, unit), part.bytes(), unit.used_cells);
                item.bytes += part.bytes();
                item.flash_bytes +=
                    unit.slot.as_ref().map_or(size_in(Tier::Flash), |slot| slot.address.padded_len() as u64);
                item.flash_decodes |= !matches!(format, Format::Raw | Format::Lz4);
                compressed += if unit.blob.is_some() { unit.blob_bytes() } else { size_in(Tier::Compressed) };
            }
            if now == Tier::Resident {
                item.bytes += self.region(id.region).memory.slack(first.extent.offset);
            }
            item.now = now;
            item.compressed_bytes =
                (now == Tier::Compressed || (compress && first.kv().is_some())).then_some(compressed);
            stages[item.stage].1 += item.bytes;
            items.push(item);
            members.push(group.iter().map(|unit| unit.0.1).collect());
        }
        let costs = self.meter.costs(stages.iter().map(|stage| stage.1));
        Question { items, members, costs }
    }

    /// Looked-up rows, then experts from the coldest: about `bytes` of them.
    fn sparse_victims(&self, bytes: u64) -> Vec<(UnitId, Tier)> {
        let held = self.units().filter(|(_, part, unit)| part.is_sparse() && unit.is_committed() && unit.is_idle());
        let mut held: Vec<_> = held
            .filter(|(_, _, unit)| unit.on_flash())
            .map(|(id, part, unit)| (part.kind == Kind::Expert, unit.heat.to_bits(), Reverse(id)))
            .collect();
        held.sort_unstable();
        let (mut moves, mut total) = (Vec::new(), 0);
        for (_, _, Reverse(id)) in held {
            if total >= bytes {
                break;
            }
            total += self.part(id).bytes();
            moves.push((id, Tier::Flash));
        }
        moves
    }

    /// The moves that should bring what is held down to `target`.
    fn plan_moves(&self, target: u64, compress: bool, can_write: bool) -> Vec<(UnitId, Tier)> {
        let excess = self.held_bytes().saturating_sub(target);
        let sparse = self.sparse_victims(excess);
        if !sparse.is_empty() {
            return sparse;
        }
        let Question { items, members, costs } =
            self.question(compress, |id| self[id].is_idle() && (can_write || self[id].on_flash()));
        let movable: u64 = items.iter().map(|item| item.bytes_in(item.now)).sum();
        let plan = planner::plan(&items, &costs, movable.saturating_sub(excess));
        let moved = (items.iter().zip(plan.tiers).zip(members)).filter(|((item, tier), _)| *tier != item.now);
        moved.flat_map(|((_, tier), members)| members.into_iter().map(move |id| (id, tier))).collect()
    }

    /// How far down the units are, in a sum that grows with every move.
    fn descent(&self) -> usize {
        self.units().filter_map(|(_, _, unit)| unit.tier()).map(|tier| tier as usize).sum()
    }
}

impl Engine {
    pub fn evict_to(self: &Arc<Self>, target: u64) -> Result<EvictReport> {
        let start = Instant::now();
        let mut state = self.wait_while(self.lock(), |state| state.evicting);
        let (resident_before, written_before) = (state.resident_bytes(), state.meter.bytes_written);
        state.evicting = true;
        let outcome = catch_panic(|| Ok(self.shed(state, target)));

        let mut state = self.wait_for_staging(self.lock());
        state.evicting = false;
        state.evictions += 1;
        state.timeline.restart();
        self.pump(&mut state);
        self.changed.notify_all();
        let (resident_after, written_bytes) = (state.resident_bytes(), state.meter.bytes_written - written_before);
        let unpaged_bytes: u64 = state.unpaged.iter().map(|(_, note)| note.bytes).sum();
        let largest = state.unpaged.iter().map(|(_, note)| note).max_by_key(|note| note.bytes);
        let unpaged = largest.filter(|_| resident_after + unpaged_bytes > target);
        let unpaged = unpaged.map(|note| PagerError::NotPageable { bytes: note.bytes, reason: note.reason.clone() });
        let Question { items, costs, .. } = state.question(false, |_| true);
        let tiers: Vec<_> = items.iter().map(|item| item.now).collect();
        let forecast = planner::predict(&items, &costs, &tiers);
        state.meter.forecast = Some(forecast.as_secs_f64()).filter(|&seconds| seconds > 0.0);
        let predicted_return = forecast.mul_f64(state.meter.correction);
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

    pub fn set_budget(self: &Arc<Self>, budget: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        state.check_budget(budget)?;
        let soft = state.soft_budget;
        state.set_budgets(budget, soft);
        self.obey_budget(state)
    }

    pub fn set_soft_budget(self: &Arc<Self>, budget: Option<u64>) -> Result<EvictReport> {
        let mut state = self.lock();
        let app = state.app_budget;
        state.set_budgets(app, budget);
        self.obey_budget(state)
    }

    fn obey_budget(self: &Arc<Self>, state: Guard<'_>) -> Result<EvictReport> {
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
}
