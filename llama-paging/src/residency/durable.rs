//! Shares KV blocks between contexts and saved conversations.

use std::sync::Arc;

use super::{Engine, RegionId, Residence, UnitId};
use crate::error::Result;
use crate::memory::Fill;
use crate::store::Slot;

/// A block as flash holds it.
#[derive(Clone)]
pub(crate) struct Stored {
    pub slot: Arc<Slot>,
    /// It has been through a lossy codec.
    pub degraded: bool,
}

impl Engine {
    /// Makes sure that flash holds these blocks, which nothing writes meanwhile. `None` for an empty one.
    pub fn store_blocks(self: &Arc<Self>, blocks: &[(RegionId, usize)]) -> Result<Vec<Option<Stored>>> {
        let ids = blocks.iter().map(|&(region, index)| UnitId { region, index });
        let mut sorted: Vec<_> = ids.clone().collect();
        sorted.sort_unstable();
        self.write_out(sorted)?;
        let state = self.lock();
        let stored = |id: UnitId| Some(Stored { slot: state[id].slot.clone()?, degraded: state[id].degraded });
        Ok(ids.map(stored).collect())
    }

    /// Makes empty blocks evicted ones, to be restored from these slots.
    pub fn map_blocks(&self, blocks: Vec<((RegionId, usize), Stored)>) {
        let mut state = self.lock();
        let mut ids = Vec::new();
        for ((region, index), stored) in blocks {
            let id = UnitId { region, index };
            let unit = &mut state[id];
            assert_eq!(unit.residence, Residence::Empty);
            (unit.residence, unit.slot, unit.degraded) = (Residence::Absent, Some(stored.slot), stored.degraded);
            ids.push(id);
        }
        state.timeline.restart();
        // Only memory that has been released traps.
        if state.config().is_some_and(|config| config.trap) {
            ids.sort_unstable();
            let _ = state.commit(&ids, Fill::Restore);
            ids.retain(|&id| state[id].is_committed());
            state.release(&ids);
        }
    }

    pub fn note_written(&self, bytes: u64) {
        self.lock().meter.bytes_written += bytes;
    }

    pub fn is_degraded(&self, region: RegionId, index: usize) -> bool {
        self.lock()[UnitId { region, index }].degraded
    }
}
