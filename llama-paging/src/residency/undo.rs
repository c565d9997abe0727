//! Keeps what a call is about to overwrite in KV blocks, so that a failure can take the call back.
//!
//! Putting a block back only makes it an evicted one, with its old copy. That moves no bytes, and so cannot fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::mover::Mover;
use super::parts::budget::Budget;
use super::parts::unit::{Residence, Unit};
use super::{Engine, State};
use crate::error::Result;
use crate::layout::{Blob, FRAME, Footprint, Pool, UnitId, Units};
use crate::os::page_size;
use crate::store::Slot;

/// How much is copied in one turn at moving memory, for which an eviction may have to wait.
const BYTES_PER_TURN: u64 = 8 * FRAME as u64;

/// A block as it was. With neither copy it was empty.
struct Preserved {
    slot: Option<Arc<Slot>>,
    blob: Option<Arc<Blob>>,
    degraded: bool,
    used_cells: u16,
}

#[derive(Default)]
pub(super) struct UndoLog {
    blocks: BTreeMap<UnitId, Preserved>,
    /// The size of its blobs, which is part of the engine's count.
    bytes: u64,
}

impl State {
    /// What a copy of these blocks takes in RAM. One that flash holds needs none.
    fn copy_bytes(&self, ids: &[UnitId]) -> u64 {
        let size = |id: UnitId| match self.table[id].blob_bytes() {
            0 => self.table.part(id).bytes().next_multiple_of(page_size() as u64),
            bytes => bytes,
        };
        ids.iter().copied().filter(|&id| self.table[id].is_dirty()).map(size).sum()
    }

    /// Whether copies of this size leave each `bound` enough for the calls that are running, and unless the call in hand
    /// is at its `last` pass, for whatever batch may come.
    fn copies_fit(&self, bound: fn(&Budget) -> Option<u64>, last: bool, bytes: u64) -> bool {
        let reserved =
            |pool| self.floor(pool).in_use + if last { self.base_for_any_batch(pool) } else { self.least_budget(pool) };
        let fits = |pool| bound(&self.budgets[pool]).is_none_or(|bound| reserved(pool) + bytes <= bound);
        bytes == 0 || (fits(Pool::Ram) && fits(Pool::Total))
    }
}

impl UndoLog {
    fn not_yet_kept(&self, blocks: &[Units]) -> Vec<UnitId> {
        let mut ids: Vec<_> = blocks.iter().flat_map(Units::ids).filter(|id| !self.blocks.contains_key(id)).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub fn bytes_to_copy(&self, state: &State, blocks: &[Units]) -> u64 {
        state.copy_bytes(&self.not_yet_kept(blocks))
    }

    /// Copies go to RAM if the budget has room to spare, and else to flash.
    pub fn preserve(&mut self, engine: &Arc<Engine>, blocks: &[Units], last: bool) -> Result<()> {
        let ids = self.not_yet_kept(blocks);
        let mut rest = &ids[..];
        while !rest.is_empty() {
            let mut state = engine.lock();
            let starts = rest.iter().scan(0, |sum, &id| Some(std::mem::replace(sum, *sum + state.copy_bytes(&[id]))));
            let count = starts.take_while(|&start| start < BYTES_PER_TURN).count();
            let some = &rest[..count];

            if !state.copies_fit(Budget::requested, last, state.copy_bytes(some)) {
                let written = state.write_out(some.to_vec());
                // A soft bound gives way if flash does not take them.
                if !state.copies_fit(Budget::app, last, state.copy_bytes(some)) {
                    written?;
                }
            }
            state.begin_making_room();
            // Another call may have taken the spare room while this one waited.
            let fit = |state: &State| state.copies_fit(Budget::app, last, state.copy_bytes(some));
            let cost = |mover: &Mover<'_, '_>| Footprint::on_host(if fit(mover) { mover.copy_bytes(some) } else { 0 });
            if state
                .make_room(None, true, cost, |mover| fit(mover).then(|| self.keep(mover, some)).transpose())?
                .is_some()
            {
                rest = &rest[count..];
            }
        }
        Ok(())
    }

    /// While this thread is the mover nothing releases the blocks, and only its own call writes them.
    fn keep(&mut self, mover: &mut Mover<'_, '_>, ids: &[UnitId]) -> Result<()> {
        for &id in ids {
            let unit = &mover.table[id];
            let (slot, degraded, used_cells) = (unit.slot.clone(), unit.degraded, unit.used_cells);
            let mut blob = unit.blob.clone().filter(|_| slot.is_none());
            if unit.is_dirty() && blob.is_none() {
                blob = Some(mover.copy_in_ram(id)?);
            }
            let bytes = blob.as_ref().map_or(0, |blob| blob.bytes.footprint());
            self.bytes += bytes;
            mover.activity.undo_bytes += bytes;
            self.blocks.insert(id, Preserved { slot, blob, degraded, used_cells });
        }
        Ok(())
    }

    pub fn roll_back(&mut self, engine: &Arc<Engine>) {
        if self.blocks.is_empty() {
            return;
        }
        let mut state = engine.lock();
        let is_unchanged = |unit: &Unit, old: &Preserved| match (&unit.slot, &old.slot) {
            (Some(now), Some(then)) => Arc::ptr_eq(now, then),
            _ => unit.residence == Residence::Empty && old.slot.is_none() && old.blob.is_none(),
        };
        self.blocks.retain(|&id, old| !is_unchanged(&state.table[id], old));
        state.empty_blocks(self.blocks.keys().copied().collect());

        let mut mover = state.mover();
        let copied =
            std::mem::take(&mut self.blocks).into_iter().filter(|(_, old)| old.slot.is_some() || old.blob.is_some());
        let mut ids = Vec::new();
        for (id, Preserved { mut slot, mut blob, degraded, used_cells }) in copied {
            mover.table.update(&id.alone(), |unit| {
                (unit.residence, unit.slot, unit.blob) = (Residence::Absent, slot.take(), blob.take());
                (unit.degraded, unit.used_cells) = (degraded, used_cells);
            });
            ids.push(id);
        }
        mover.activity.undo_bytes -= std::mem::take(&mut self.bytes);
        mover.note_evicted(&ids);
        mover.choose_places(&ids);
    }

    pub fn clear(&mut self, engine: &Arc<Engine>) {
        if !self.blocks.is_empty() {
            self.blocks.clear();
            let mut state = engine.lock();
            state.activity.undo_bytes -= std::mem::take(&mut self.bytes);
            state.reclaim_later();
        }
    }
}
