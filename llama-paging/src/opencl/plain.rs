//! The memory of a buffer that is not paged: one allocation.
//!
//! llama.cpp sizes its compute buffers for the largest batch, with logits for every token. So those
//! take memory only as far as the tensors of the graph in hand reach, and can give it back.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::allocation::Allocation;
use super::error::{OpenClError, Result};
use super::gpu::Gpu;
use crate::error::Result as PagerResult;
use crate::layout::Place;
use crate::memory::{Scratch, ScratchCost};
use crate::sync::lock;

pub(super) struct Plain {
    gpu: Arc<Gpu>,
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    allocation: Option<Arc<Allocation>>,
    /// Where the last of the placed tensors ends.
    needed: usize,
    /// A transfer that failed where ggml could not be told.
    damage: Option<OpenClError>,
}

impl Plain {
    pub fn new(gpu: &Arc<Gpu>, size: usize) -> Self {
        Self { gpu: gpu.clone(), size, state: Mutex::default() }
    }

    /// Notes a tensor of the next graph, which ends at `end`.
    pub fn expect(&self, end: usize) {
        let mut state = lock(&self.state);
        state.needed = state.needed.max(end);
    }

    /// Forgets the tensors of the last graph.
    pub fn reset(&self) {
        lock(&self.state).needed = 0;
    }

    /// The allocation, grown to reach `end` if it has to be. No kernel may be using it if so.
    pub fn reach(&self, end: usize) -> Result<Arc<Allocation>> {
        let mut state = lock(&self.state);
        let needed = state.needed.max(end);
        if let Some(allocation) = state.allocation.as_ref().filter(|allocation| allocation.len >= needed) {
            return Ok(allocation.clone());
        }
        let grown = Arc::new(Allocation::new(&self.gpu, self.len_for(needed))?);
        if let Some(old) = &state.allocation {
            grown.copy_from(&self.gpu.lane()?.queue, old)?;
        }
        Ok(state.allocation.insert(grown).clone())
    }

    /// The spare sixteenth saves growing again each time the mask does.
    fn len_for(&self, needed: usize) -> usize {
        (self.gpu.cost(needed + needed / 16) as usize).min(self.size).max(needed).max(1)
    }

    /// Makes the next graph that uses this buffer fail.
    pub fn spoil(&self, error: OpenClError) {
        lock(&self.state).damage.get_or_insert(error);
    }

    /// Fails if the contents are spoilt. `transient` contents are written anew for the next graph.
    pub fn check(&self, transient: bool) -> Result<()> {
        let damage = &mut lock(&self.state).damage;
        if transient { damage.take() } else { damage.clone() }.map_or(Ok(()), Err)
    }
}

impl Scratch for Plain {
    fn place(&self) -> Place {
        self.gpu.capabilities().place
    }

    fn resident_bytes(&self) -> u64 {
        lock(&self.state).allocation.as_ref().map_or(0, |allocation| allocation.cost())
    }

    /// [`Plain::expect`] has been told of the graph's tensors.
    fn cost(&self, _: &[Range<usize>]) -> ScratchCost {
        let state = lock(&self.state);
        let alone = self.gpu.cost(self.len_for(state.needed));
        match &state.allocation {
            Some(held) if held.len >= state.needed => ScratchCost { alone: alone.min(held.cost()), growth: 0 },
            held => ScratchCost { alone, growth: alone.saturating_sub(held.as_ref().map_or(0, |held| held.cost())) },
        }
    }

    fn occupy(&self, _: &[Range<usize>]) -> PagerResult<()> {
        let mut state = lock(&self.state);
        let needed = state.needed;
        // Growing would hold the old memory and the new at once.
        state.allocation.take_if(|held| held.len < needed);
        drop(state);
        self.reach(0).inspect_err(|error| self.gpu.report(error.clone()))?;
        Ok(())
    }

    fn release(&self) {
        lock(&self.state).allocation = None;
    }
}
