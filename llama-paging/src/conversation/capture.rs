//! From a live sequence to blocks in the store.

use std::collections::HashMap;
use std::sync::Arc;

use llama_paging_sys::llama_paging_cell;

use super::folder::Slots;
use super::format::{SavedBlock, SavedCell, SavedData, SavedStream};
use crate::error::Result;
use crate::hooks::{KvTensor, PagedBuffer, Stream};
use crate::layout::{BLOCK_TOKENS, Format};
use crate::os::Buffer;
use crate::residency::{Engine, Need, Stored};
use crate::store::{Block, Slot, Store, checksum};

pub(super) struct Capture<'a> {
    pub engine: &'a Arc<Engine>,
    pub store: &'a Arc<Store>,
    /// The blocks of the last save, by checksum.
    pub earlier: HashMap<u64, Arc<Slot>>,
    /// All the blocks that this save names.
    pub slots: Slots,
    /// What was written here, and not by the engine.
    pub written_bytes: u64,
}

impl Capture<'_> {
    pub fn stream(&mut self, stream: &Stream) -> Result<SavedStream> {
        let ours: Vec<usize> = (0..stream.cells.len()).filter(|&cell| stream.cells[cell].ours).collect();
        let blocks: Vec<&[usize]> = ours.chunk_by(|a, b| a / BLOCK_TOKENS == b / BLOCK_TOKENS).collect();
        let is_foreign = |cell: &llama_paging_cell| cell.theirs && !cell.ours;
        let shared = blocks
            .iter()
            .any(|cells| stream.cells[cells[0] - cells[0] % BLOCK_TOKENS..][..BLOCK_TOKENS].iter().any(is_foreign));
        if shared { self.packed(stream, &ours) } else { self.in_place(stream, &blocks) }
    }

    /// Saves the sequence's blocks as they are, sharing them with eviction.
    fn in_place(&mut self, stream: &Stream, blocks: &[&[usize]]) -> Result<SavedStream> {
        let units = |cells: &&[usize]| {
            let block = cells[0] / BLOCK_TOKENS;
            stream.tensors.iter().map(move |(buffer, tensor)| stream.unit(buffer, tensor, block))
        };
        let stored = self.engine.store_blocks(&blocks.iter().flat_map(units).collect::<Vec<_>>())?;
        let blocks = blocks.iter().zip(stored.chunks(stream.tensors.len().max(1)));
        let blocks = blocks.map(|(cells, stored)| {
            self.block(
                cells[0] / BLOCK_TOKENS,
                cells.iter().map(|&cell| (cell % BLOCK_TOKENS, &stream.cells[cell])),
                stored.to_vec(),
            )
        });
        Ok(SavedStream { head: stream.head, blocks: blocks.collect::<Result<_>>()? })
    }

    /// Gathers the cells into blocks of their own, so that no other conversation's KV is saved with them.
    fn packed(&mut self, stream: &Stream, ours: &[usize]) -> Result<SavedStream> {
        let mut blocks = Vec::new();
        for (number, cells) in ours.chunks(BLOCK_TOKENS).enumerate() {
            let stored =
                stream.tensors.iter().map(|(buffer, tensor)| self.gather(stream, buffer, tensor, cells).map(Some));
            let stored = stored.collect::<Result<_>>()?;
            blocks.push(self.block(number, cells.iter().map(|&cell| &stream.cells[cell]).enumerate(), stored)?);
        }
        Ok(SavedStream { head: ours.len() as u32, blocks })
    }

    fn gather(&mut self, stream: &Stream, buffer: &PagedBuffer, tensor: &KvTensor, cells: &[usize]) -> Result<Stored> {
        let (region, size) = (&buffer.region, tensor.cell_bytes);
        let mut block = Buffer::new(tensor.strips * BLOCK_TOKENS * size)?;
        let mut source = Buffer::new(block.len())?;
        let (mut place, mut degraded) = (0, false);
        for neighbours in cells.chunk_by(|a, b| a / BLOCK_TOKENS == b / BLOCK_TOKENS) {
            let unit = stream.unit(buffer, tensor, neighbours[0] / BLOCK_TOKENS);
            let extent = region.parts[unit.index].extent;
            self.engine.with_units(&[Need::read(0, unit.alone())], || region.memory.read(extent, &mut source))?;
            degraded |= self.engine.is_degraded(unit);
            for (from, to) in source.chunks(extent.len).zip(block.chunks_mut(extent.len)) {
                for (cell, out) in neighbours.iter().zip(to[place * size..].chunks_mut(size)) {
                    out.copy_from_slice(&from[cell % BLOCK_TOKENS * size..][..size]);
                }
            }
            place += neighbours.len();
        }
        let earlier =
            self.earlier.get(&checksum(&block)).filter(|slot| slot.read().is_ok_and(|found| *found == *block));
        let slot = match earlier {
            Some(slot) => slot.clone(),
            None => self.write(&block, Format::Raw)?,
        };
        Ok(Stored { slot, degraded })
    }

    fn write(&mut self, bytes: &Buffer, format: Format) -> Result<Arc<Slot>> {
        self.written_bytes += bytes.padded().len() as u64;
        Ok(self.store.write(&[Block { padded: bytes.padded(), len: bytes.len(), format }], None)?.remove(0))
    }

    fn block<'c>(
        &mut self,
        number: usize,
        cells: impl Iterator<Item = (usize, &'c llama_paging_cell)>,
        stored: Vec<Option<Stored>>,
    ) -> Result<SavedBlock> {
        let mut name = |Stored { mut slot, degraded }| {
            // An earlier pager may have put it in another store.
            if !Arc::ptr_eq(&slot.store, self.store) {
                slot = self.write(&slot.read()?, slot.address.format)?;
            }
            let address = slot.address;
            self.slots.insert(address, slot);
            Ok(SavedData { address, degraded })
        };
        let data = stored.into_iter().map(|stored| stored.map(&mut name).transpose()).collect::<Result<_>>()?;
        let cells = cells
            .map(|(place, cell)| SavedCell { place: place as u8, fields: [cell.position, cell.x, cell.y, cell.token] });
        Ok(SavedBlock { number: number as u32, cells: cells.collect(), data })
    }
}
