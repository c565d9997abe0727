//! The state in which a sample finds the system's free pages.
//!
//! A hypervisor may take back pages that stay free, and they then cost many times more to fault in. The kernel hands
//! out the pages that were freed last, so what a sample pays would otherwise depend on what ran before it.

use anyhow::{Context, Result};
use llama_paging_harness::interrupt;
use memmap2::{Advice, MmapMut};

use super::memory;

const CHUNK_BYTES: u64 = 16 << 20;

/// Memory that this process takes out of the free pages, and puts back.
pub(crate) struct Reservoir {
    capacity: u64,
    chunks: Vec<MmapMut>,
}

impl Reservoir {
    /// It starts empty.
    pub fn new(capacity: u64) -> Self {
        Self { capacity, chunks: Vec::new() }
    }

    /// Touches memory up to the capacity, which takes the pages that were freed last.
    pub fn fill(&mut self) -> Result<()> {
        while (self.chunks.len() as u64) < self.capacity.div_ceil(CHUNK_BYTES) {
            interrupt::check()?;
            let mut chunk = MmapMut::map_anon(CHUNK_BYTES as usize).context("cannot map memory to touch")?;
            // Small pages work too, only slower.
            let _ = chunk.advise(Advice::HugePage);
            chunk.iter_mut().step_by(memory::page_size()).for_each(|byte| *byte = 1);
            self.chunks.push(chunk);
        }
        Ok(())
    }

    /// Frees at least `bytes`, or all that it holds.
    pub fn release(&mut self, bytes: u64) {
        self.chunks.truncate(self.chunks.len().saturating_sub(bytes.div_ceil(CHUNK_BYTES) as usize));
    }

    /// Leaves as many free pages as the capacity just touched.
    pub fn warm(&mut self) -> Result<()> {
        self.fill()?;
        self.release(self.capacity);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_is_in_ram_and_warming_holds_nothing() {
        let in_ram = |reservoir: &Reservoir| {
            let is_resident = |chunk: &&MmapMut| memory::is_resident(chunk.as_ptr() as usize, chunk.len()).unwrap();
            reservoir.chunks.iter().filter(is_resident).count()
        };
        let mut reservoir = Reservoir::new(2 * CHUNK_BYTES + 1);
        reservoir.fill().unwrap();
        assert_eq!(in_ram(&reservoir), 3);
        reservoir.release(CHUNK_BYTES + 1);
        assert_eq!(in_ram(&reservoir), 1);
        reservoir.fill().unwrap();
        assert_eq!(in_ram(&reservoir), 3);
        reservoir.warm().unwrap();
        assert_eq!(in_ram(&reservoir), 0);
    }
}
