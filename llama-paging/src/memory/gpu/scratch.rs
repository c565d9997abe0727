//! A GPU's compute buffer: a paged buffer whose spans have memory only while graphs use them.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::layout::{Extent, Place, Span};
use crate::memory::{Fill, Memory, Release, Scratch, ScratchCost};
use crate::sync::lock;

/// Kernels read whole tiles, which can reach past the end of a tensor.
const MARGIN: usize = 256 << 10;

pub(super) struct GpuScratch {
    memory: Arc<dyn Memory>,
    base: usize,
    spans: Vec<Extent>,
    /// Whether each span has its memory. It is never held across a driver's call.
    held: Mutex<Vec<bool>>,
    /// Whether they all keep it for good. It is held while they change.
    kept: Mutex<bool>,
}

impl GpuScratch {
    pub fn new(memory: Arc<dyn Memory>, base: usize, spans: &[Span]) -> Self {
        let spans: Vec<_> = spans.iter().map(Span::extent).collect();
        Self { memory, base, held: Mutex::new(vec![false; spans.len()]), spans, kept: Mutex::new(false) }
    }

    /// Whether each span holds any of these sorted addresses.
    fn reached(&self, addresses: &[Range<usize>]) -> Vec<bool> {
        let is_reached = |span: &Extent| {
            let next = addresses.get(addresses.partition_point(|run| run.end + MARGIN <= self.base + span.offset));
            next.is_some_and(|run| run.start < self.base + span.end())
        };
        self.spans.iter().map(is_reached).collect()
    }

    /// The spans that pass a test, which is given each one's index and whether it has its memory.
    fn select(&self, test: impl Fn(usize, bool) -> bool) -> Vec<Extent> {
        let held = lock(&self.held);
        (0..held.len()).filter(|&index| test(index, held[index])).map(|index| self.spans[index]).collect()
    }

    fn commit(&self, wanted: &[bool]) -> Result<()> {
        self.memory.commit(&self.select(|index, held| wanted[index] && !held), Fill::Restore)?;
        lock(&self.held).iter_mut().zip(wanted).for_each(|(held, wanted)| *held |= wanted);
        Ok(())
    }

    /// Takes all of the memory for good. Returns `false` if it had already.
    pub fn keep(&self) -> Result<bool> {
        let mut kept = lock(&self.kept);
        self.commit(&vec![true; self.spans.len()])?;
        Ok(!std::mem::replace(&mut *kept, true))
    }
}

impl Scratch for GpuScratch {
    fn place(&self) -> Place {
        self.memory.capabilities().place
    }

    fn resident_bytes(&self) -> u64 {
        self.memory.resident_bytes()
    }

    fn cost(&self, addresses: &[Range<usize>]) -> ScratchCost {
        let (reached, held) = (self.reached(addresses), lock(&self.held));
        let used = self.spans.iter().zip(&*held).zip(reached).filter(|(_, reached)| *reached);
        used.fold(ScratchCost::default(), |sum, ((span, &held), _)| ScratchCost {
            alone: sum.alone + span.len as u64,
            growth: sum.growth + if held { 0 } else { span.len as u64 },
        })
    }

    fn occupy(&self, addresses: &[Range<usize>]) -> Result<()> {
        let _changing = lock(&self.kept);
        self.commit(&self.reached(addresses))
    }

    fn release(&self) {
        let kept = lock(&self.kept);
        if !*kept {
            self.memory.release(&self.select(|_, held| held), Release::Evicted);
            lock(&self.held).fill(false);
        }
    }
}
