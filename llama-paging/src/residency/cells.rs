//! Memory follows use: blocks with no live cell give back their memory and their space on flash.

use std::sync::Arc;

use super::{Engine, Guard, RegionId, Residence, State, Unit, UnitId, Units};
use crate::codec::BLOCK_TOKENS;
use crate::memory::Release;

impl State {
    /// Forgets the contents of idle units.
    pub(super) fn empty(&mut self, ids: &[UnitId]) {
        let (committed, absent): (Vec<_>, Vec<_>) = ids.iter().partition(|&&id| self[id].is_committed());
        self.by_region(&absent).for_each(|(_, region, extents)| region.memory.forget(&extents));
        self.by_region(&committed).for_each(|(_, region, extents)| region.memory.release(&extents, Release::Emptied));
        for &id in ids {
            self.set_blob(id, None);
            self[id] = Unit { pins: self[id].pins, claims: self[id].claims, ..Unit::default() };
        }
    }
}

impl Engine {
    /// Takes note of how many cells of each block position are in use.
    pub fn set_cells(self: &Arc<Self>, region: RegionId, used: &[u16]) {
        let mut state = self.lock();
        let Some(entry) = state.regions.get_mut(&region) else { return };
        let (mut dead, mut unwritten) = (Vec::new(), false);
        for (index, (part, unit)) in entry.region.parts.iter().zip(&mut entry.units).enumerate() {
            let Some(block) = part.kv() else { continue };
            unit.used_cells = used[block.position];
            unit.aged = used.get(block.position + 1).is_some_and(|&next| usize::from(next) == BLOCK_TOKENS);
            unwritten |= unit.is_full() && !unit.on_flash();
            if unit.used_cells == 0 && unit.residence != Residence::Empty {
                dead.push(UnitId { region, index });
            }
        }
        if unwritten {
            self.start_upkeep(&mut state);
        }
        if !dead.is_empty() {
            self.discard(state, dead);
        }
    }

    /// Makes KV blocks all zeros, by giving them back.
    pub fn clear(&self, blocks: &[Units]) {
        self.discard(self.lock(), blocks.iter().flat_map(Units::ids).collect());
    }

    fn discard(&self, mut state: Guard<'_>, mut ids: Vec<UnitId>) {
        loop {
            ids.retain(|&id| state[id].residence != Residence::Empty);
            let idle: Vec<_> = ids.extract_if(.., |&mut id| state[id].is_idle()).collect();
            state.empty(&idle);
            if ids.is_empty() {
                break;
            }
            state = self.wait(state);
        }
        self.changed.notify_all();
        let settings = state.settings.clone();
        drop(state);
        settings.inspect(|settings| settings.store.reclaim());
    }

    /// A copy of a block that has been through a lossy codec must not go through one either.
    pub fn inherit_loss(&self, region: RegionId, from: usize, to: usize) {
        let mut state = self.lock();
        state[UnitId { region, index: to }].degraded |= state[UnitId { region, index: from }].degraded;
    }

    /// For each of `blocks`, whether it holds anything.
    pub fn in_use(&self, blocks: &Units) -> Vec<bool> {
        self.lock()[blocks].iter().map(|unit| unit.residence != Residence::Empty).collect()
    }
}
