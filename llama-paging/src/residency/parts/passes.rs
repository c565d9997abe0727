//! What running passes need, and the pins and claims that they have on it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::table::UnitTable;
use super::unit::{Residence, Unit};
use crate::layout::{Kind, Layer, RegionId, UnitId, Units};

/// Units that one step touches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Need {
    pub step: usize,
    pub units: Units,
    pub write: bool,
    /// It only reads them, but an empty one has to be given memory all the same.
    pub backed: bool,
    /// It touches only some of them, and earlier steps compute which.
    pub undecided: bool,
    /// It reads blocks in whichever place they are.
    pub takes_compact: bool,
}

impl Need {
    pub fn read(step: usize, units: Units) -> Self {
        Self { step, units, write: false, backed: false, undecided: false, takes_compact: false }
    }

    pub fn write(step: usize, units: Units) -> Self {
        Self { write: true, ..Self::read(step, units) }
    }

    /// Whether this is an empty block that it needs memory for.
    pub fn commits(&self, unit: &Unit) -> bool {
        (self.write || self.backed) && unit.residence == Residence::Empty
    }

    /// An undecided need is met only while every expert of its region is resident, and is pinned as all of them.
    pub fn is_met(&self, table: &UnitTable) -> bool {
        if self.undecided {
            let all_there = table.entry(self.units.region).is_some_and(|entry| entry.totals.experts_not_resident == 0);
            return all_there && !self.write && self.kind(table) == Kind::Expert;
        }
        table[&self.units].iter().all(|unit| match unit.residence {
            Residence::Resident => !(self.write && unit.usage.saving),
            residence => residence == Residence::Empty && !self.commits(unit),
        })
    }

    /// Whether it is met, or would be once its empty blocks are committed.
    pub fn needs_no_restore(&self, table: &UnitTable) -> bool {
        let is_there = |unit: &Unit| matches!(unit.residence, Residence::Empty | Residence::Resident);
        if self.undecided { self.is_met(table) } else { table[&self.units].iter().all(is_there) }
    }

    pub fn kind(&self, table: &UnitTable) -> Kind {
        table.region(self.units.region).parts[self.units.range.start].kind
    }

    pub fn layer(&self, table: &UnitTable) -> Layer {
        table.region(self.units.region).parts[self.units.range.start].layer
    }

    pub fn pin(&self, table: &mut UnitTable) {
        match self.undecided {
            true => table.pin_experts(self.units.region),
            false => table.update_usage(&self.units, |usage| usage.pins += 1),
        }
    }

    pub fn unpin(&self, table: &mut UnitTable) {
        match self.undecided {
            true => table.unpin_experts(self.units.region),
            false => table.update_usage(&self.units, |usage| usage.pins -= 1),
        }
    }
}

/// The units of the decided `needs` that pass a test, each once, in order.
pub fn select(needs: &[Need], table: &UnitTable, test: impl Fn(&Need, &Unit) -> bool) -> Vec<UnitId> {
    let (mut ids, test) = (Vec::new(), &test);
    for need in needs.iter().filter(|need| !need.undecided) {
        ids.extend(table.select(&need.units, |unit| test(need, unit)));
    }
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// A step that has needs.
struct Step {
    number: usize,
    needs: Vec<Need>,
    claimed: bool,
}

impl Step {
    fn set_claimed(&mut self, claimed: bool, table: &mut UnitTable) {
        if std::mem::replace(&mut self.claimed, claimed) != claimed {
            for need in self.needs.iter().filter(|need| !need.undecided) {
                table.update_usage(&need.units, |usage| {
                    usage.claims = if claimed { usage.claims + 1 } else { usage.claims - 1 }
                });
            }
        }
    }
}

/// How far one pass has got. Its positions count the steps that have needs.
pub struct Progress {
    steps: Vec<Step>,
    /// The pass has pins on these, and has yet to come to the ones after them.
    pinned: Range<usize>,
    /// Restores have been queued for the steps before this one, but for those in `late`.
    ahead: usize,
    /// Steps that were decided after the look-ahead had passed them.
    late: VecDeque<usize>,
    /// It has pins on all of these.
    regions: Vec<RegionId>,
}

impl Progress {
    /// `needs` are sorted by step.
    pub fn new(needs: &[Need]) -> Self {
        let steps = needs.chunk_by(|a, b| a.step == b.step);
        let steps = steps.map(|needs| Step { number: needs[0].step, needs: needs.to_vec(), claimed: false });
        Self { steps: steps.collect(), pinned: 0..0, ahead: 0, late: VecDeque::new(), regions: Vec::new() }
    }

    /// Asks for memory under the empty blocks that it reads in this region.
    pub fn back(&mut self, region: RegionId) {
        let needs = self.steps.iter_mut().flat_map(|step| &mut step.needs);
        needs.filter(|need| need.units.region == region).for_each(|need| need.backed = true);
    }

    /// The first step that is not pinned and has not run, and its needs.
    pub fn next(&self) -> Option<(usize, &[Need])> {
        self.steps.get(self.pinned.end).map(|step| (step.number, &step.needs[..]))
    }

    /// The needs of that step and all later ones.
    pub fn remaining(&self) -> impl Iterator<Item = &Need> {
        self.steps[self.pinned.end..].iter().flat_map(|step| &step.needs)
    }

    pub fn pinned(&self) -> impl DoubleEndedIterator<Item = &Need> {
        self.steps[self.pinned.clone()].iter().flat_map(|step| &step.needs)
    }

    /// The needs of the step that was pinned last.
    pub fn last_pinned(&self) -> &[Need] {
        &self.steps[self.pinned.end - 1].needs
    }

    pub fn pin_next(&mut self, table: &mut UnitTable) {
        let step = &mut self.steps[self.pinned.end];
        step.needs.iter().for_each(|need| need.pin(table));
        step.set_claimed(false, table);
        self.pinned.end += 1;
        self.ahead = self.ahead.max(self.pinned.end);
    }

    /// Pins all units of these regions, until the next rewind.
    pub fn pin_regions(&mut self, regions: &[RegionId], table: &mut UnitTable) {
        regions.iter().for_each(|&region| table.pin_region(region));
        self.regions.extend(regions);
    }

    /// Unpins the steps before number `end`, which have run.
    pub fn unpin_done(&mut self, end: usize, table: &mut UnitTable) {
        while let Some(step) = self.steps[self.pinned.clone()].first().filter(|step| step.number < end) {
            step.needs.iter().for_each(|need| need.unpin(table));
            self.pinned.start += 1;
        }
    }

    /// Unpins the steps that have not run, which are then to come again.
    pub fn rewind(&mut self, table: &mut UnitTable) {
        self.regions.drain(..).for_each(|region| table.unpin_region(region));
        if !self.pinned.is_empty() {
            self.pinned().for_each(|need| need.unpin(table));
            self.pinned.end = self.pinned.start;
            self.drop_claims(table);
        }
    }

    /// Replaces the undecided needs of a step that is still to come.
    pub fn decide(&mut self, number: usize, needs: Vec<Need>, table: &mut UnitTable) {
        let Ok(position) = self.steps.binary_search_by_key(&number, |step| step.number) else { return };
        let step = &mut self.steps[position];
        step.set_claimed(false, table);
        step.needs.retain(|need| !need.undecided);
        step.needs.extend(needs);
        self.late.extend((position < self.ahead).then_some(position));
    }

    fn ahead_position(&self) -> usize {
        self.late.iter().copied().find(|&late| late >= self.pinned.end).unwrap_or(self.ahead)
    }

    /// The needs of the next step to queue restores for.
    pub fn ahead(&self) -> Option<&[Need]> {
        self.steps.get(self.ahead_position()).map(|step| &step.needs[..])
    }

    /// Moves the look-ahead past that step. Claims matter only to the ranking of victims.
    pub fn advance_ahead(&mut self, table: &mut UnitTable) {
        let position = self.ahead_position();
        self.steps[position].set_claimed(table.is_ranked(), table);
        self.late.retain(|&late| late != position && late >= self.pinned.end);
        self.ahead = self.ahead.max(position + 1);
    }

    /// Has the pass look ahead afresh. Returns whether it had any claims.
    pub fn drop_claims(&mut self, table: &mut UnitTable) -> bool {
        let looked_at = &mut self.steps[self.pinned.end..self.ahead];
        let had_any = looked_at.iter().any(|step| step.claimed);
        looked_at.iter_mut().for_each(|step| step.set_claimed(false, table));
        self.ahead = self.pinned.end;
        self.late.clear();
        had_any
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PassId(u64);

#[derive(Default)]
pub struct Passes {
    running: BTreeMap<PassId, Progress>,
    begun: u64,
}

impl Passes {
    pub fn begin(&mut self, progress: Progress) -> PassId {
        self.begun += 1;
        self.running.insert(PassId(self.begun), progress);
        PassId(self.begun)
    }

    pub fn end(&mut self, id: PassId, table: &mut UnitTable) -> Progress {
        let mut progress = self.running.remove(&id).expect("a running pass");
        progress.rewind(table);
        progress.drop_claims(table);
        progress
    }

    pub fn begun(&self) -> u64 {
        self.begun
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn get(&self, id: PassId) -> &Progress {
        &self.running[&id]
    }

    pub fn get_mut(&mut self, id: PassId) -> &mut Progress {
        self.running.get_mut(&id).expect("a running pass")
    }

    pub fn iter(&self) -> impl Iterator<Item = &Progress> {
        self.running.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Progress> {
        self.running.values_mut()
    }

    /// Whether any pass but `own` has pins.
    pub fn others_have_pins(&self, own: Option<PassId>) -> bool {
        let has_pins = |progress: &Progress| !(progress.pinned.is_empty() && progress.regions.is_empty());
        self.running.iter().any(|(&id, progress)| Some(id) != own && has_pins(progress))
    }

    /// A number that changes when any pass pins, unpins or looks further ahead.
    pub fn position(&self) -> u64 {
        let positions = self.iter().flat_map(|pass| [pass.pinned.start, pass.pinned.end, pass.ahead_position()]);
        positions.fold(self.begun, |mixed, position| mixed.wrapping_mul(1_000_003).wrapping_add(position as u64 + 1))
    }

    /// Returns whether any pass had claims.
    pub fn drop_claims(&mut self, table: &mut UnitTable) -> bool {
        self.iter_mut().fold(false, |had_any, progress| progress.drop_claims(table) | had_any)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::residency::parts::table::Entry;
    use crate::residency::tests::strict_region;

    #[test]
    fn a_step_decided_late_is_looked_at_once_and_a_rewind_leaves_no_pin_or_claim() {
        let (mut table, (region, _)) =
            (UnitTable::default(), strict_region(&[Kind::Dense, Kind::Expert, Kind::Expert, Kind::Dense], Vec::new()));
        table.insert(Entry::new(region.clone()));
        table.start_ranking();
        let any_expert = Need { undecided: true, ..Need::read(5, region.units(1..3)) };
        let mut progress =
            Progress::new(&[Need::read(2, region.units(0..1)), any_expert, Need::read(9, region.units(3..4))]);
        let usage = |table: &UnitTable| {
            table.iter().map(|(_, _, unit)| (unit.usage.pins, unit.usage.claims)).collect::<Vec<_>>()
        };

        (0..3).for_each(|_| progress.advance_ahead(&mut table));
        progress.decide(5, vec![Need::read(5, region.units(2..3))], &mut table);
        assert_eq!(progress.ahead(), Some(&[Need::read(5, region.units(2..3))][..]));
        progress.advance_ahead(&mut table);
        assert_eq!(progress.ahead(), None);

        (0..2).for_each(|_| progress.pin_next(&mut table));
        assert_eq!(usage(&table), [(1, 0), (0, 0), (1, 0), (0, 1)]);
        progress.unpin_done(4, &mut table);
        progress.rewind(&mut table);
        assert_eq!((usage(&table), progress.next().map(|next| next.0)), (vec![(0, 0); 4], Some(5)));
    }
}
