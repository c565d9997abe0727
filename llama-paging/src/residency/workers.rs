//! The restore threads. They start when there is work and end when there is none.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use super::queue::Lane;
use super::sync::thread;
use super::{Engine, Guard, Origin, State, Units};
use crate::error::{PagerError, Result, catch_panic};
use crate::restore::{self, Job, Workspace, thread_time};
use crate::stats::Activity;

impl Engine {
    /// Puts one more thread to work if there is a job for it. That thread does the same in turn.
    pub(super) fn wake_worker(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.next_job().is_none() {
            return Ok(());
        }
        if state.queue.waiting > 0 {
            self.work.notify_one();
        } else if state.queue.workers < state.meter.depth + state.meter.cores {
            let engine = self.clone();
            match thread::Builder::new().name("paging-restore".into()).spawn(move || engine.work_until_idle()) {
                Ok(_) => state.queue.workers += 1,
                Err(_) if state.queue.workers > 0 => {}
                Err(error) => return Err(PagerError::OutOfMemory { bytes: 0, cause: format!("no thread: {error}") }),
            }
        }
        Ok(())
    }

    fn work_until_idle(self: Arc<Self>) {
        restore::prefer_fast_cores();
        restore::wake_promptly();
        let mut workspace = Workspace::default();
        let mut state = self.lock();
        loop {
            if let Some((units, lane)) = state.next_job() {
                let (job, frugal) = (state.start_job(&units, lane), state.budget.is_some());
                let _ = self.wake_worker(&mut state);
                // It counts as stocked until it is known not to be.
                state.queue.stocked += usize::from(workspace.is_empty());
                drop(state);
                self.run(&units, lane, job, &mut workspace, frugal);
                state = self.lock();
                if workspace.is_empty() {
                    self.note_unstocked(&mut state);
                }
            } else if state.queue.running == 0 && !workspace.is_empty() {
                workspace = Workspace::default();
                self.note_unstocked(&mut state);
                self.work.notify_all();
            } else if state.passes.is_empty() && state.queue.running == 0 && !state.queue.spent.is_empty() {
                let spent = state.take_spent(8);
                drop(state);
                drop(spent);
                state = self.lock();
            } else if state.passes.is_empty() && state.queue.running == 0 {
                break;
            } else {
                state.queue.waiting += 1;
                state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.queue.waiting -= 1;
            }
        }
        state.queue.workers -= 1;
        self.work.notify_all();
        self.changed.notify_all();
    }

    fn note_unstocked(&self, state: &mut State) {
        state.queue.stocked -= 1;
        self.changed.notify_all();
    }

    /// Waits until threads that have run out of jobs have freed their staging memory.
    pub(super) fn wait_for_staging<'a>(&self, mut state: Guard<'a>) -> Guard<'a> {
        while state.queue.running == 0 && state.queue.stocked > 0 {
            self.work.notify_all();
            state = self.wait(state);
        }
        state
    }

    /// With `frugal`, staging memory is not kept for the next job.
    fn run(self: &Arc<Self>, units: &Units, lane: Lane, job: Job, workspace: &mut Workspace, frugal: bool) {
        let (start, start_on_core) = (Instant::now(), thread_time());
        let (layer, bytes) = (job.region.parts[job.first].layer, job.region.bytes(units.range.clone()));
        let mut read_until = None;
        // The next read starts while this job checks and decodes.
        let mut on_read = |bytes| {
            let mut state = self.lock();
            state.finish_reading(bytes);
            state.timeline.record(Activity::Read, layer, start..*read_until.insert(Instant::now()), bytes);
            let _ = self.wake_worker(&mut state);
        };
        let outcome = catch_panic(|| job.run(workspace, &mut on_read));
        if frugal {
            *workspace = Workspace::default();
        }

        let on_core = thread_time() - start_on_core;
        let mut state = self.lock();
        match lane {
            Lane::Flash if read_until.is_none() => state.finish_reading(0),
            Lane::Flash => {}
            Lane::Compressed => state.queue.decoding -= 1,
        }
        state.meter.note_restore(job.origins.first().map(Origin::format), bytes, on_core);
        state.timeline.record(Activity::Decode, layer, read_until.unwrap_or(start)..Instant::now(), bytes);
        state.finish_job(units, &job, outcome);
        // Whoever waits to free the region must hold the last reference to its memory.
        drop(job);
        self.pump(&mut state);
        self.changed.notify_all();
    }
}
