//! The gate: lets each step of a pass run once its units are there, and keeps them there meanwhile.

use std::sync::Arc;
use std::time::Instant;

use super::needs::{Need, Progress};
use super::queue::Priority;
use super::{Engine, Guard, Residence, State, UnitId, Units};
use crate::error::Result;
use crate::memory::Fill;
use crate::restore::thread_time;
use crate::stats::{Activity, Layer};

/// A pass lets go after about this much, some 20 ms of a CPU's work, so that an eviction waits no longer.
const MOST_PINNED: u64 = 384 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A forward pass over a few tokens.
    Question,
    /// A forward pass over many. It lets go after each layer, so that an eviction need not wait for it all.
    Prefill,
    /// A shift of every cell. What it writes to an empty block is zeros, and is not kept.
    Update,
    /// Moving data outside a graph.
    Transfer,
}

pub(crate) enum Gate {
    /// The steps before `end` may run. If `pinned`, [`Pass::release`] must follow their completion.
    Open { end: usize, pinned: bool },
    /// The step has an undecided need: decide it with [`Pass::revise`], and ask again.
    Undecided,
}

/// One run through a list of needs. Dropping it lets go of all that it holds.
pub(crate) struct Pass {
    engine: Arc<Engine>,
    id: u64,
    purpose: Purpose,
    pinned: Vec<Need>,
    pinned_on_host: u64,
    /// Empty blocks that an update was given memory for.
    borrowed: Vec<UnitId>,
    /// When the running steps began, by the clock and by this thread's time on a core.
    running_since: Option<(Instant, f64)>,
    compute_seconds: f64,
}

impl Engine {
    /// `needs` are sorted by step.
    pub fn begin_pass(self: &Arc<Self>, needs: Vec<Need>, purpose: Purpose) -> Result<Pass> {
        let mut state = self.lock();
        state.passes_begun += 1;
        let id = state.passes_begun;
        state.settle_budget();
        if purpose != Purpose::Transfer {
            state.check_budget(state.budget)?;
            state.choose_what_stays(&needs);
        }
        state.passes.insert(id, Progress { needs, next: 0, claimed: 0 });

        if state.budget.is_none() && state.config().is_some_and(|config| !config.overlap) {
            let start = Instant::now();
            while self.pump(&mut state) || state.is_restoring() {
                state = self.wait(state);
            }
            state.note_stall(Layer::Input, start);
        }
        Ok(Pass {
            engine: self.clone(),
            id,
            purpose,
            pinned: Vec::new(),
            pinned_on_host: 0,
            borrowed: Vec::new(),
            running_since: None,
            compute_seconds: 0.0,
        })
    }

    /// Runs `work` while `needs`, which are all of step zero, are met.
    pub fn with_units<T>(self: &Arc<Self>, needs: Vec<Need>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut pass = self.begin_pass(needs, Purpose::Transfer)?;
        pass.acquire(0, 1)?;
        work()
    }

    /// Restores `wanted` with the full depth of the pipeline, unless the budget cannot hold it all.
    pub fn restore(self: &Arc<Self>, wanted: Vec<Units>) -> Result<()> {
        let state = self.lock();
        let bytes = wanted.iter().map(|units| state.region(units.region).bytes(units.range.clone())).sum();
        if state.room_for_units().is_some_and(|room| room < bytes) {
            return Ok(());
        }
        drop(state);
        let steps = wanted.len();
        let needs = wanted.into_iter().enumerate().map(|(step, units)| Need::read(step, units));
        let mut pass = self.begin_pass(needs.collect(), Purpose::Transfer)?;
        let mut step = 0;
        while let (true, Gate::Open { end, .. }) = (step < steps, pass.acquire(step, steps)?) {
            pass.release();
            step = end;
        }
        Ok(())
    }
}

impl Pass {
    /// Waits until step `first` can run, and pins as many steps after it as are ready, up to `limit`.
    pub fn acquire(&mut self, first: usize, limit: usize) -> Result<Gate> {
        let engine = self.engine.clone();
        let mut state = engine.lock();
        // Waiting out one eviction, and no more, lets a decode advance through a stream of them.
        let seen = state.evictions;
        state = engine.wait_while(state, |state| state.evicting && state.evictions == seen);

        let now = state.passes[&self.id].needs_at(first).to_vec();
        if now.iter().any(|need| need.undecided && !state.is_met(need)) {
            return Ok(Gate::Undecided);
        }
        state = self.demand(&engine, state, &now)?;
        self.take(&mut state, now);

        let mut end = limit;
        while let Some(step) = state.passes[&self.id].next_step().filter(|&step| step < limit) {
            let needs = state.passes[&self.id].needs_at(step).to_vec();
            if !self.try_pin(&mut state, &needs) {
                end = step;
                break;
            }
            self.take(&mut state, needs);
        }
        engine.pump(&mut state);
        self.running_since = Some((Instant::now(), thread_time()));
        Ok(Gate::Open { end, pinned: !self.pinned.is_empty() || end < limit })
    }

    /// Replaces each need that is still to come with what `decide` gives for it, if anything.
    pub fn revise(&mut self, mut decide: impl FnMut(&Need) -> Option<Vec<Need>>) {
        let mut state = self.engine.lock();
        state.drop_claims(self.id);
        let progress = state.passes.get_mut(&self.id).expect("a running pass");
        let rest = progress.needs.split_off(progress.next);
        progress.needs.extend(rest.into_iter().flat_map(|need| decide(&need).unwrap_or_else(|| vec![need])));
    }

    /// Lets go of the steps that have run.
    pub fn release(&mut self) {
        let Some((start, start_on_core)) = self.running_since.take() else { return };
        let (end, on_core) = (Instant::now(), thread_time() - start_on_core);
        let mut state = self.engine.lock();
        if let Some(last) = self.pinned.last().filter(|_| self.purpose != Purpose::Transfer) {
            // Time lost to restore threads is not part of what the steps cost.
            let on_device = state.region(last.units.region).memory.is_device();
            self.compute_seconds += if on_device { (end - start).as_secs_f64() } else { on_core };
            let layer = state.layer_of(last);
            state.timeline.record(Activity::Compute, layer, start..end, 0);
        }
        state.unpin(&self.pinned);
        state.empty(&std::mem::take(&mut self.borrowed));
        state.offer_as_victims(&self.pinned);
        self.pinned.clear();
        self.pinned_on_host = 0;
        self.engine.pump(&mut state);
        self.engine.changed.notify_all();
    }

    /// Pins the units of `needs`, and waits until they are all there.
    ///
    /// A pass never waits for room while it has pins, so two passes under one budget cannot deadlock.
    fn demand<'a>(&mut self, engine: &'a Arc<Engine>, mut state: Guard<'a>, needs: &[Need]) -> Result<Guard<'a>> {
        let mut stalled_since = None;
        loop {
            state.pin(needs);
            let outcome;
            (state, outcome) = self.fetch(engine, state, needs, &mut stalled_since);
            if matches!(outcome, Ok(true)) {
                if let (Some(start), Some(need)) = (stalled_since, needs.first()) {
                    let layer = state.layer_of(need);
                    state.note_stall(layer, start);
                }
                return Ok(state);
            }
            state.unpin(needs);
            if outcome.is_err() || state.evicting {
                engine.changed.notify_all();
            }
            outcome?;
            if state.units().any(|(_, _, unit)| !unit.is_idle()) {
                state = engine.wait(state);
            }
        }
    }

    /// One try at meeting `needs`, whose units are pinned. `false` if others have to let go first.
    fn fetch<'a>(
        &mut self,
        engine: &'a Arc<Engine>,
        mut state: Guard<'a>,
        needs: &[Need],
        stalled_since: &mut Option<Instant>,
    ) -> (Guard<'a>, Result<bool>) {
        let is_met = |state: &State| needs.iter().all(|need| state.is_met(need));
        if !is_met(&state) {
            stalled_since.get_or_insert_with(Instant::now);
        }
        let outcome;
        (state, outcome) = engine.make_room(state, needs);
        if !matches!(outcome, Ok(true)) {
            return (state, outcome);
        }
        if let Err(error) = self.commit_blocks(&mut state, needs) {
            return (state, Err(error));
        }
        if is_met(&state) {
            return (state, Ok(true));
        }

        // A restore that began earlier may fail for a cause that has since gone, so it gets another try.
        let began_earlier = state.select(needs, |_, unit| unit.residence == Residence::Loading);
        let absent = state.select(needs, |_, unit| unit.residence == Residence::Absent);
        if let Err(error) = state.commit(&absent, Fill::Restore) {
            return (state, Err(error));
        }
        let queued = state.select(needs, |_, unit| unit.residence == Residence::Queued);
        state.enqueue(&queued, Priority::Demand);
        engine.pump(&mut state);
        if let Err(error) = engine.wake_worker(&mut state) {
            return (state, Err(error));
        }

        // A pinned unit that is absent again is one whose restore has failed.
        let failed = |state: &State| state.select(needs, |_, unit| unit.residence == Residence::Absent);
        state = engine.wait_while(state, |state| !is_met(state) && failed(state).is_empty());
        let ours = failed(&state).into_iter().find(|id| !began_earlier.contains(id));
        let failure = ours.and_then(|id| state[id].failure.clone());
        let outcome = failure.map_or(Ok(is_met(&state)), |failure| Err(*failure));
        (state, outcome)
    }

    /// Pins a later step's units if that takes no waiting, and the pass need not let go first.
    fn try_pin(&mut self, state: &mut State, needs: &[Need]) -> bool {
        let new_layer = self.pinned.last().is_some_and(|last| state.layer_of(last) != state.layer_of(&needs[0]));
        let long_enough =
            matches!(self.purpose, Purpose::Prefill | Purpose::Update) || self.pinned_on_host > MOST_PINNED;
        let lets_go = state.evicting || (new_layer && long_enough);
        let ready = !lets_go
            && needs.iter().all(|need| state.is_met(need))
            && (state.budget.is_none() || state.has_room(state.commit_cost(&state.lacking(needs))))
            && self.commit_blocks(state, needs).is_ok();
        if ready {
            state.pin(needs);
        }
        ready
    }

    /// Gives memory to the empty blocks that are about to be written.
    fn commit_blocks(&mut self, state: &mut State, needs: &[Need]) -> Result<()> {
        let empty = state.select(needs, |need, unit| need.write && unit.residence == Residence::Empty);
        state.commit(&empty, Fill::Zeros)?;
        if self.purpose == Purpose::Update {
            self.borrowed.extend(empty);
        }
        Ok(())
    }

    /// Moves on past `needs`, which are pinned and met.
    fn take(&mut self, state: &mut State, needs: Vec<Need>) {
        for need in needs {
            let progress = state.passes.get_mut(&self.id).expect("a running pass");
            let was_claimed = progress.next < progress.claimed && !need.undecided;
            progress.next += 1;
            progress.claimed = progress.claimed.max(progress.next);
            if was_claimed {
                state[&need.units].iter_mut().for_each(|unit| unit.claims -= 1);
            }
            if need.write {
                need.units.ids().for_each(|id| state.drop_copies(id));
            }
            state.note_use(&need);
            let region = state.region(need.units.region);
            if !region.memory.is_device() {
                self.pinned_on_host += region.bytes(need.units.range.clone());
            }
            self.pinned.push(need);
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.release();
        let mut state = self.engine.lock();
        state.drop_claims(self.id);
        state.passes.remove(&self.id);
        state.contexts.note_activity();
        if self.purpose == Purpose::Question {
            state.meter.note_question(self.compute_seconds);
        }
        if state.queue.workers > 0 {
            self.engine.work.notify_all();
        }
    }
}

impl State {
    fn note_stall(&mut self, layer: Layer, start: Instant) {
        self.meter.stalled += start.elapsed();
        self.timeline.record(Activity::Stall, layer, start..Instant::now(), 0);
    }
}
