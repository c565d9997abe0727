//! Blocks that have been read before there is a context to restore them into.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::Slot;
use crate::error::Result;
use crate::layout::FRAME;
use crate::os::Buffer;
use crate::sync::lock;

#[derive(Default)]
pub(crate) struct ReadAhead {
    /// By the slot's offset: what it was read into, and where. Nothing has checked it yet.
    blocks: Mutex<HashMap<u64, (Arc<Batch>, usize)>>,
    bytes: Arc<AtomicU64>,
}

/// Several blocks share a buffer, so that it can be a huge page.
struct Batch {
    buffer: Buffer,
    total: Arc<AtomicU64>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.total.fetch_sub(self.buffer.footprint(), Relaxed);
    }
}

impl ReadAhead {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The memory that [`ReadAhead::read`] takes for these slots.
    pub fn cost(slots: &[Arc<Slot>]) -> usize {
        let len: usize = slots.iter().map(|slot| slot.address.padded_len()).sum();
        if len > FRAME * 3 / 4 { len.max(FRAME) } else { len }
    }

    /// The slots are of the store that this belongs to.
    pub fn read(&self, slots: &[Arc<Slot>]) -> Result<()> {
        let mut buffer = Buffer::new(Self::cost(slots))?;
        let mut room = &mut buffer[..];
        let mut outs: Vec<_> =
            slots.iter().filter_map(|slot| room.split_off_mut(..slot.address.padded_len())).collect();
        Slot::read_many(slots, &mut outs)?;
        self.bytes.fetch_add(buffer.footprint(), Relaxed);
        let (batch, mut start) = (Arc::new(Batch { buffer, total: self.bytes.clone() }), 0);
        for slot in slots {
            lock(&self.blocks).insert(slot.address.offset, (batch.clone(), start));
            start += slot.address.padded_len();
        }
        Ok(())
    }

    /// Moves a block into `out`, which has its padded length. Returns `false` if it has not been read ahead.
    pub(super) fn take(&self, offset: u64, out: &mut [u8]) -> bool {
        let found = lock(&self.blocks).remove(&offset);
        found.map(|(batch, start)| out.copy_from_slice(&batch.buffer[start..][..out.len()])).is_some()
    }

    pub(super) fn forget(&self, offset: u64) {
        lock(&self.blocks).remove(&offset);
    }

    /// Returns whether there was any.
    pub fn clear(&self) -> bool {
        let blocks = std::mem::take(&mut *lock(&self.blocks));
        !blocks.is_empty()
    }
}
