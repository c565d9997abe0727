//! The restore threads. They start when there is work and end when there is none.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use super::queue::Source;
use super::sync::thread;
use super::{Engine, Guard, Origin, State, Units};
use crate::error::{PagerError, Result, catch_panic};
use crate::restore::{self, thread_time};
use crate::stats::Activity;

/// Few enough that a pass which begins meanwhile is hardly held up.
const SPENT_AT_ONCE: usize = 8;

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
        let mut state = self.lock();
        loop {
            if let Some((units, source)) = state.next_job() {
                state = self.run(state, &units, source);
                continue;
            }
            let all_done = state.queue.running == 0;
            if all_done {
                // The lock has been held since the last job ended, so whoever waited for it finds this freed.
                state.staging.free_idle();
            }
            if !all_done || !state.passes.is_empty() {
                state.queue.waiting += 1;
                state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.queue.waiting -= 1;
            } else if !state.queue.spent.is_empty() {
                let spent = state.take_spent(SPENT_AT_ONCE);
                drop(state);
                drop(spent);
                state = self.lock();
            } else {
                break;
            }
        }
        state.queue.workers -= 1;
        self.work.notify_all();
        self.changed.notify_all();
    }

    /// Restores `units`, without the lock meanwhile.
    fn run<'a>(self: &'a Arc<Self>, mut state: Guard<'a>, units: &Units, source: Source) -> Guard<'a> {
        let (job, mut workspace) = (state.start_job(units, source), state.staging.take_workspace());
        // This thread is at work, so it is no failure if another cannot start.
        let _ = self.wake_worker(&mut state);
        drop(state);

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
        let outcome = catch_panic(|| job.run(&mut workspace, &mut on_read));
        let on_core = thread_time() - start_on_core;

        let mut state = self.lock();
        match source {
            Source::Flash if read_until.is_none() => state.finish_reading(0),
            Source::Flash => {}
            Source::Compressed => state.queue.decoding -= 1,
        }
        state.meter.note_restore(job.origins.first().map(Origin::format), bytes, on_core);
        state.timeline.record(Activity::Decode, layer, read_until.unwrap_or(start)..Instant::now(), bytes);
        // A budget sets memory aside only for jobs that are running.
        if state.budget.is_none() && !state.evicting {
            state.staging.keep_workspace(workspace);
        } else {
            drop(workspace);
        }
        state.finish_job(units, &job, outcome);
        // Whoever waits to free the region must hold the last reference to its memory.
        drop(job);
        self.pump(&mut state);
        self.changed.notify_all();
        state
    }
}
