//! Work for idle time: writing full blocks behind, and measuring flash.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::save::Move;
use super::sync::thread;
use super::{Engine, Guard, State, UnitId};
use crate::config::KvCodec;
use crate::restore::{self, ModelFile};

/// Longer than the gap between two tokens, and shorter than it takes to read a reply.
const IDLE: Duration = Duration::from_millis(200);

impl State {
    /// How long until there has been enough quiet.
    fn until_idle(&self) -> Duration {
        let busy = self.evicting || !self.passes.is_empty() || self.is_restoring();
        if busy { IDLE } else { IDLE.saturating_sub(self.contexts.idle_for()) }
    }

    fn blocks_to_write(&self) -> VecDeque<(UnitId, Move)> {
        let Some(config) = self.config().filter(|config| config.write_behind) else { return VecDeque::new() };
        let unwritten = self.units().filter(|(_, _, unit)| unit.is_full() && !unit.on_flash() && unit.tier().is_some());
        // A block is written once, so Q4's latest waits until it is old enough to be written small.
        let settled = unwritten.filter(|(_, _, unit)| unit.aged || config.kv_codec != KvCodec::Q4);
        settled.map(|(id, ..)| (id, Move::Write)).collect()
    }

    fn file_to_measure(&self) -> Option<Arc<ModelFile>> {
        let wanted = !self.meter.flash_measured && self.has_staging_room(restore::SURVEY_STAGING);
        let runs = self.regions.values().flat_map(|entry| &entry.region.runs).filter(|_| wanted);
        runs.map(|run| &run.file).find(|file| file.len() >= restore::SURVEY_BYTES).cloned()
    }
}

impl Engine {
    /// Starts restoring a model that has just been loaded.
    pub fn model_loaded(self: &Arc<Self>) {
        self.prefetch();
        let mut state = self.lock();
        state.contexts.note_activity();
        if state.file_to_measure().is_some() {
            self.start_upkeep(&mut state);
        }
    }

    /// The thread ends when it has nothing left to do. If it cannot start, eviction does the writing.
    pub(super) fn start_upkeep(self: &Arc<Self>, state: &mut State) {
        if !state.upkeep_running && (!state.blocks_to_write().is_empty() || state.file_to_measure().is_some()) {
            let engine = self.clone();
            let started = thread::Builder::new().name("paging-upkeep".into()).spawn(move || engine.upkeep());
            state.upkeep_running = started.is_ok();
        }
    }

    fn upkeep(self: Arc<Self>) {
        let mut blocks = VecDeque::new();
        let mut state = self.lock();
        loop {
            state = self.rest_until_idle(state);
            if state.settings.is_none() {
                break;
            }
            if blocks.is_empty() {
                blocks = state.blocks_to_write();
            }
            if !blocks.is_empty() {
                drop(state);
                let outcome = self.claim_copy_job(&mut blocks).map(|job| self.run_copy_job(job));
                state = self.lock();
                if let Some(Err(error)) = outcome {
                    tracing::warn!(%error, "cannot write KV behind; it stays in RAM");
                    break;
                }
            } else if let Some(file) = state.file_to_measure() {
                state = self.measure_flash(state, &file);
            } else {
                break;
            }
        }
        state.upkeep_running = false;
        self.changed.notify_all();
    }

    fn rest_until_idle<'a>(&self, mut state: Guard<'a>) -> Guard<'a> {
        while state.settings.is_some() && !state.until_idle().is_zero() {
            let pause = state.until_idle();
            state = self.rest.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
        }
        state
    }

    fn measure_flash<'a>(&'a self, mut state: Guard<'a>, file: &ModelFile) -> Guard<'a> {
        state.staging.reserve(restore::SURVEY_STAGING);
        drop(state);
        let disturbed = || {
            let state = self.lock();
            state.settings.is_none() || !state.until_idle().is_zero()
        };
        let survey = restore::survey(file, &disturbed);
        let mut state = self.lock();
        state.staging.unreserve(restore::SURVEY_STAGING);
        match survey {
            Ok(Some(found)) => state.meter.note_survey(found),
            Ok(None) => {}
            Err(_) => state.meter.flash_measured = true,
        }
        self.work.notify_all();
        self.changed.notify_all();
        state
    }
}
