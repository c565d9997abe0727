//! What is restored next.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use super::{Blob, Engine, Kind, Residence, State, UnitId, Units};
use crate::error::{PagerError, Result};
use crate::memory::Fill;
use crate::restore::Job;

/// How much one call admits. A device takes a while to allocate, and does so under the lock.
const ADMISSION_STEP: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub(super) enum Priority {
    /// A call is waiting for it.
    Demand,
    /// A running pass will come to it.
    Ahead,
    Prefetch,
}

/// Each has a queue of its own, so that flash and the compressed tier are restored side by side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Flash,
    Compressed,
}

#[derive(Default)]
pub(super) struct Queue {
    /// What a prefetch has yet to admit.
    pub prefetch: VecDeque<Units>,
    /// By priority and source. A unit may be listed more than once, or be no longer queued.
    admitted: [[VecDeque<UnitId>; 2]; 3],
    /// Restore threads, and those of them that wait for a job.
    pub workers: usize,
    pub waiting: usize,
    /// Jobs in all, those that are reading flash, and those that come from the compressed tier.
    pub running: usize,
    pub reading: usize,
    pub decoding: usize,
    /// The first failure since the last eviction or prefetch began.
    failure: Option<PagerError>,
    /// Blobs that a device has been given, still counted, and freed once no pass is running.
    /// Unmapping memory stops a driver's uploads.
    pub spent: Vec<Arc<Blob>>,
}

impl State {
    fn source_of(&self, id: UnitId) -> Source {
        if self[id].blob.is_some() { Source::Compressed } else { Source::Flash }
    }

    fn is_queued(&self, id: UnitId) -> bool {
        self.get(id).is_some_and(|unit| unit.residence == Residence::Queued)
    }

    pub(super) fn enqueue(&mut self, ids: &[UnitId], priority: Priority) {
        for &id in ids {
            let source = self.source_of(id);
            self.queue.admitted[priority as usize][source as usize].push_back(id);
        }
    }

    pub(super) fn is_restoring(&self) -> bool {
        let mut listed = self.queue.admitted.iter().flatten().flatten();
        self.queue.running > 0 || (self.queue.workers > 0 && listed.any(|&id| self.is_queued(id)))
    }

    /// Takes back the memory of all restores that have not begun, but for those that a call waits for.
    pub(super) fn cancel_restores(&mut self) {
        self.queue.prefetch.clear();
        self.queue.failure = None;
        self.take_spent(usize::MAX);
        self.staging.free_idle();
        self.drop_all_claims();
        let queued = self.units().filter(|(_, _, unit)| unit.residence == Residence::Queued && unit.pins == 0);
        self.release(&queued.map(|(id, ..)| id).collect::<Vec<_>>());
    }

    /// Takes up to `count` spent blobs off the books.
    pub(super) fn take_spent(&mut self, count: usize) -> Vec<Arc<Blob>> {
        let spent = self.queue.spent.split_off(self.queue.spent.len().saturating_sub(count));
        self.blob_bytes -= spent.iter().map(|blob| blob.bytes.footprint()).sum::<u64>();
        spent
    }

    /// Commits and queues what is absent of `units`, and returns its size. `None` if there is no room.
    fn admit(&mut self, units: &Units, priority: Priority) -> Option<u64> {
        let with = |state: &State, residence| -> Vec<_> {
            units.ids().zip(&state[units]).filter(|(_, unit)| unit.residence == residence).map(|(id, _)| id).collect()
        };
        let absent = with(self, Residence::Absent);
        if !absent.is_empty() {
            let cost = if self.budget.is_some() { self.commit_cost(&absent) } else { 0 };
            if matches!(priority, Priority::Ahead) {
                self.evict_spare(cost);
            }
            // A failure here is met again, and reported, by the step that needs the units.
            if !self.has_room(cost) || self.commit(&absent, Fill::Restore).is_err() {
                return None;
            }
        }
        self.enqueue(&with(self, Residence::Queued), priority);
        Some(absent.iter().map(|&id| self.part(id).bytes()).sum())
    }

    /// Admits the next of what a pass will need, and returns its size.
    fn look_ahead(&mut self, pass: u64) -> Option<u64> {
        let progress = &self.passes[&pass];
        let need = progress.needs.get(progress.claimed)?.clone();
        let mut bytes = 0;
        if !need.undecided {
            self[&need.units].iter_mut().for_each(|unit| unit.claims += 1);
            let Some(admitted) = self.admit(&need.units, Priority::Ahead) else {
                self[&need.units].iter_mut().for_each(|unit| unit.claims -= 1);
                return None;
            };
            bytes = admitted;
        }
        self.passes.get_mut(&pass)?.claimed += 1;
        Some(bytes)
    }

    fn prefetch_next(&mut self) -> Option<u64> {
        let units = self.queue.prefetch.pop_front()?;
        let admitted = self.admit(&units, Priority::Prefetch);
        if admitted.is_none() {
            self.queue.prefetch.clear();
        }
        admitted
    }

    /// The next job that may start now.
    pub(super) fn next_job(&mut self) -> Option<(Units, Source)> {
        for priority in 0..self.queue.admitted.len() {
            for source in [Source::Flash, Source::Compressed] {
                let listed = |state: &Self| state.queue.admitted[priority][source as usize].front().copied();
                while listed(self).is_some_and(|id| !self.is_queued(id) || self.source_of(id) != source) {
                    self.queue.admitted[priority][source as usize].pop_front();
                }
                let has_thread = match source {
                    Source::Flash => self.queue.reading < self.meter.depth,
                    Source::Compressed => self.queue.decoding < self.meter.cores,
                };
                let Some(first) = listed(self).filter(|_| has_thread) else { continue };
                let from_model = |id: UnitId| self[id].in_model_file;
                let job = self.grow_job(first, |id| {
                    self.is_queued(id) && self.source_of(id) == source && from_model(id) == from_model(first)
                });
                if let Some(units) = job {
                    return Some((units, source));
                }
            }
        }
        None
    }

    /// `first` and the units after it that one job can take on. `None` if there is no staging memory for any.
    pub(super) fn grow_job(&self, first: UnitId, belongs: impl Fn(UnitId) -> bool) -> Option<Units> {
        let region = self.region(first.region);
        let fits = |end| self.has_staging_room(region.staging(first.index..end));
        let mut end = first.index + 1;
        while region.same_job(first.index, end) && belongs(UnitId { index: end, ..first }) && fits(end + 1) {
            end += 1;
        }
        fits(end).then(|| region.units(first.index..end))
    }

    pub(super) fn start_job(&mut self, units: &Units, source: Source) -> Job {
        let region = self.region(units.region).clone();
        self[units].iter_mut().for_each(|unit| unit.residence = Residence::Loading);
        self.staging.reserve(region.staging(units.range.clone()));
        self.queue.running += 1;
        if source == Source::Flash && self.queue.reading == 0 {
            self.meter.reads_began();
        }
        match source {
            Source::Flash => self.queue.reading += 1,
            Source::Compressed => self.queue.decoding += 1,
        }
        let origins = self[units].iter().map(|unit| unit.origin().expect("an absent unit has a copy"));
        Job { first: units.range.start, origins: origins.collect(), region }
    }

    pub(super) fn finish_reading(&mut self, bytes: u64) {
        self.queue.reading -= 1;
        self.meter.note_read(bytes, self.queue.reading == 0);
    }

    pub(super) fn finish_job(&mut self, units: &Units, job: &Job, outcome: Result<Vec<u64>>) {
        self.staging.unreserve(job.region.staging(units.range.clone()));
        self.queue.running -= 1;
        match outcome {
            Ok(checksums) => {
                let (memory, offset) = (&job.region.memory, job.region.parts[job.first].extent.offset);
                let may_linger = self.budget.is_none() && !self.evicting && memory.host_address(offset).is_none();
                self[units].iter_mut().zip(checksums).for_each(|(unit, checksum)| unit.checksum = Some(checksum));
                for (id, origin) in units.ids().zip(&job.origins) {
                    self[id].residence = Residence::Resident;
                    let lossy = origin.format().is_lossy();
                    self[id].degraded |= lossy;
                    // A lossy copy cannot be made again, so it stays until flash has it.
                    if !lossy || self[id].slot.is_some() {
                        let spent = self[id].blob.clone().filter(|_| may_linger);
                        self.set_blob(id, None);
                        self.blob_bytes += spent.as_ref().map_or(0, |blob| blob.bytes.footprint());
                        self.queue.spent.extend(spent);
                    }
                }
            }
            Err(error) => {
                // One bad file fails every job that reads it.
                if self.queue.failure.is_none() {
                    tracing::warn!(%error, "a restore failed");
                }
                self.release(&units.ids().collect::<Vec<_>>());
                self[units].iter_mut().for_each(|unit| unit.failure = Some(Box::new(error.clone())));
                self.queue.failure.get_or_insert(error);
            }
        }
    }
}

impl Engine {
    /// Queues all that is absent, in forward-pass order, as far as the budget allows. Experts come
    /// last, the most used first. Rows of an embedding table are left until they are looked up.
    pub fn prefetch(self: &Arc<Self>) {
        let mut state = self.lock();
        let wanted =
            state.units().filter(|(_, part, unit)| unit.residence == Residence::Absent && part.kind != Kind::Lookup);
        let mut wanted: Vec<_> =
            wanted.map(|(id, part, unit)| ((part.is_sparse(), Reverse(unit.heat as u64), part.layer), id)).collect();
        wanted.sort_unstable();
        let runs = wanted.chunk_by(|(key, id), (next_key, next)| {
            let (part, next_part) = (state.part(*id), state.part(*next));
            let together = part.kv().is_some() || part.allocation == next_part.allocation;
            key == next_key && id.region == next.region && id.index + 1 == next.index && together
        });
        let runs = runs.map(|run| Units { region: run[0].1.region, range: run[0].1.index..run[0].1.index + run.len() });
        state.queue.prefetch = runs.collect();
        state.queue.failure = None;
        state.meter.forget_forecast();
        self.pump(&mut state);
    }

    /// Whether restore threads are at work, with no core that compute leaves free.
    pub fn is_crowded(&self) -> bool {
        let state = self.lock();
        state.queue.running > 0 && state.meter.compute_threads >= state.meter.cores
    }

    pub fn wait_until_restored(self: &Arc<Self>) -> Result<()> {
        drop(self.wait_while(self.lock(), |state| state.evicting));
        self.prefetch();
        let mut state = self.lock();
        while self.pump(&mut state) || state.is_restoring() {
            state = self.wait(state);
        }
        state.queue.failure.clone().map_or(Ok(()), Err)
    }

    /// Admits more of what passes will need, and then of a prefetch. Returns whether it admitted
    /// anything. Each finished job calls it again, so admission stays well ahead of the threads.
    pub(super) fn pump(self: &Arc<Self>, state: &mut State) -> bool {
        let mut admitted = 0;
        if !state.evicting {
            let behind = state.passes.iter().filter(|(_, progress)| progress.claimed < progress.needs.len());
            for pass in behind.map(|(&pass, _)| pass).collect::<Vec<_>>() {
                while let Some(bytes) = (admitted < ADMISSION_STEP).then(|| state.look_ahead(pass)).flatten() {
                    admitted += bytes;
                }
            }
            while let Some(bytes) = (admitted < ADMISSION_STEP).then(|| state.prefetch_next()).flatten() {
                admitted += bytes;
            }
        }
        match self.wake_worker(state) {
            Ok(()) => admitted > 0,
            Err(error) => {
                state.queue.failure.get_or_insert(error);
                false
            }
        }
    }
}
