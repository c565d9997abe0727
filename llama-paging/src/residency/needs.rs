//! What passes need, and the pins and claims that they have on it.

use std::ops::Range;

use super::{Residence, State, Unit, UnitId, Units};
use crate::stats::Layer;

/// Units that one step touches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Need {
    pub step: usize,
    pub units: Units,
    pub write: bool,
    /// It touches only some of them, and earlier steps compute which.
    pub undecided: bool,
}

impl Need {
    pub fn read(step: usize, units: Units) -> Self {
        Self { step, units, write: false, undecided: false }
    }

    pub fn write(step: usize, units: Units) -> Self {
        Self { write: true, ..Self::read(step, units) }
    }

    fn is_met_by(&self, unit: &Unit) -> bool {
        match unit.residence {
            Residence::Resident => !(self.write && unit.saving),
            residence => residence == Residence::Empty,
        }
    }
}

/// How far a pass has got. It has claims on the units of `needs[next..claimed]`.
pub(super) struct Progress {
    pub needs: Vec<Need>,
    pub next: usize,
    pub claimed: usize,
}

impl Progress {
    pub(super) fn next_step(&self) -> Option<usize> {
        self.needs.get(self.next).map(|need| need.step)
    }

    /// The needs of `step`, if they are next.
    pub(super) fn needs_at(&self, step: usize) -> &[Need] {
        let rest = &self.needs[self.next..];
        &rest[..rest.iter().take_while(|need| need.step <= step).count()]
    }

    fn claims(&self) -> Range<usize> {
        self.next..self.claimed
    }
}

impl State {
    pub(super) fn is_met(&self, need: &Need) -> bool {
        !(need.undecided && need.write) && self[&need.units].iter().all(|unit| need.is_met_by(unit))
    }

    pub(super) fn layer_of(&self, need: &Need) -> Layer {
        self.region(need.units.region).parts[need.units.range.start].layer
    }

    /// The units of `needs` that pass a test, each once, in order.
    pub(super) fn select(&self, needs: &[Need], test: impl Fn(&Need, &Unit) -> bool) -> Vec<UnitId> {
        let mut ids = Vec::new();
        for need in needs {
            ids.extend(need.units.ids().zip(&self[&need.units]).filter(|(_, unit)| test(need, unit)).map(|(id, _)| id));
        }
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The units that have to be committed before `needs` can be met.
    pub(super) fn lacking(&self, needs: &[Need]) -> Vec<UnitId> {
        self.select(needs, |need, unit| {
            unit.residence == Residence::Absent || (need.write && unit.residence == Residence::Empty)
        })
    }

    pub(super) fn pin(&mut self, needs: &[Need]) {
        needs.iter().for_each(|need| self[&need.units].iter_mut().for_each(|unit| unit.pins += 1));
    }

    pub(super) fn unpin(&mut self, needs: &[Need]) {
        needs.iter().for_each(|need| self[&need.units].iter_mut().for_each(|unit| unit.pins -= 1));
    }

    /// A unit is about to change, so its copies are out of date.
    pub(super) fn drop_copies(&mut self, id: UnitId) {
        self.set_blob(id, None);
        (self[id].slot, self[id].in_model_file) = (None, false);
    }

    pub(super) fn drop_claims(&mut self, pass: u64) {
        let progress = self.passes.get_mut(&pass).expect("a running pass");
        let claimed = progress.needs[progress.claims()].to_vec();
        progress.claimed = progress.next;
        for need in claimed.iter().filter(|need| !need.undecided) {
            self[&need.units].iter_mut().for_each(|unit| unit.claims -= 1);
        }
    }

    /// Has every pass look ahead afresh, after some of what they had claimed was evicted.
    pub(super) fn drop_all_claims(&mut self) {
        self.passes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|pass| self.drop_claims(pass));
    }
}
