//! Which contexts are computing, and their compute buffers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use crate::memory::Scratch;

/// Contexts and buffers go by their addresses.
pub(super) struct Contexts {
    all: BTreeMap<usize, Context>,
    last_active: Instant,
}

#[derive(Default)]
struct Context {
    calls: u32,
    call_began: Option<Instant>,
    scratch: BTreeMap<usize, Arc<dyn Scratch>>,
    /// The most that its compute buffers have held.
    peak_scratch: u64,
    /// An eviction wanted its compute buffers while they were in use.
    owes_scratch: bool,
    /// Settled at its first decode, so that its answers do not change when a pager comes or goes.
    block_attention: bool,
}

impl Context {
    fn scratch_bytes(&self) -> u64 {
        self.scratch.values().map(|scratch| scratch.resident_bytes()).sum()
    }

    fn release_scratch(&mut self) {
        self.peak_scratch = self.peak_scratch.max(self.scratch_bytes());
        self.scratch.values().for_each(|scratch| scratch.release());
        self.owes_scratch = false;
    }
}

impl Default for Contexts {
    fn default() -> Self {
        Self { all: BTreeMap::new(), last_active: Instant::now() }
    }
}

impl Contexts {
    pub fn scratch_bytes(&self) -> u64 {
        self.all.values().map(Context::scratch_bytes).sum()
    }

    /// What the hungriest context needs for its compute buffers.
    pub fn peak_scratch(&self) -> u64 {
        self.all.values().map(|context| context.peak_scratch.max(context.scratch_bytes())).max().unwrap_or(0)
    }

    pub fn release_idle_scratch(&mut self) {
        self.all.values_mut().filter(|context| context.calls == 0).for_each(Context::release_scratch);
    }

    /// Has the contexts that are computing release their compute buffers when they finish.
    pub fn release_busy_scratch_later(&mut self) {
        self.all.values_mut().for_each(|context| context.owes_scratch = context.calls > 0);
    }

    pub fn idle_for(&self) -> Duration {
        if self.all.values().any(|context| context.calls > 0) { Duration::ZERO } else { self.last_active.elapsed() }
    }

    pub fn note_activity(&mut self) {
        self.last_active = Instant::now();
    }
}

impl Engine {
    /// Returns whether the context uses the block-wise attention kernel.
    pub fn compute_begin(&self, context: usize, threads: usize) -> bool {
        let mut state = self.lock();
        // Contexts take turns if the budget cannot hold their compute buffers side by side.
        state = self.wait_while(state, |state| {
            let busy =
                state.contexts.all.iter().filter(|(other, known)| **other != context && known.calls > 0).count() as u64;
            busy > 0
                && state
                    .budget
                    .is_some_and(|budget| budget < state.least_budget() + busy * state.contexts.peak_scratch().max(1))
        });
        state.meter.asked = false;
        let block_attention = state.config().is_some_and(|config| config.block_attention);
        let on_device = state.regions.values().any(|entry| entry.region.memory.is_device());
        state.meter.compute_threads = if on_device { 1 } else { threads };
        let context = state.contexts.all.entry(context).or_insert(Context { block_attention, ..Context::default() });
        context.calls += 1;
        context.call_began = Some(Instant::now());
        context.block_attention
    }

    pub fn compute_end(&self, context: usize) {
        let mut state = self.lock();
        if state.timeline.finish() {
            let began = state.contexts.all.get(&context).and_then(|context| context.call_began);
            state.meter.finish_return(began.map_or(0.0, |began| began.elapsed().as_secs_f64()));
        }
        state.contexts.note_activity();
        // Under a budget, what a large batch touched is better spent on weights while tokens are generated.
        let allowance = state.budget.map_or(u64::MAX, |budget| budget / 64);
        if let Some(context) = state.contexts.all.get_mut(&context) {
            context.calls -= 1;
            if context.calls == 0 && (context.owes_scratch || context.scratch_bytes() > allowance) {
                context.release_scratch();
            }
        }
        self.changed.notify_all();
    }

    /// One of a context's compute buffers. `find` gives the handle on it the first time.
    pub fn scratch(
        &self,
        context: usize,
        buffer: usize,
        find: impl FnOnce() -> Option<Arc<dyn Scratch>>,
    ) -> Option<Arc<dyn Scratch>> {
        let known = self.lock().contexts.all.get(&context)?.scratch.get(&buffer).cloned();
        known.or_else(|| {
            let scratch = find()?;
            self.lock().contexts.all.get_mut(&context)?.scratch.insert(buffer, scratch.clone());
            Some(scratch)
        })
    }

    /// Drops all that is known of a buffer or context that is being freed.
    pub fn forget(&self, address: usize) {
        let mut state = self.lock();
        state.unpaged.retain(|(owner, _)| *owner != address);
        state.contexts.all.remove(&address);
        state.contexts.all.values_mut().for_each(|context| drop(context.scratch.remove(&address)));
    }
}
