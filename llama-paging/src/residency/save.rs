//! Making copies of KV, on flash or in the compressed tier, and releasing memory once they are safe.

use std::collections::VecDeque;
use std::sync::Arc;

use super::sync::{Mutex, thread};
use super::{Engine, Guard, Origin, Part, Residence, State, Unit, UnitId, Units};
use crate::codec::{BLOCK_TOKENS, Format};
use crate::config::KvCodec;
use crate::error::{PagerError, Result, catch_panic};
use crate::planner::Tier;
use crate::restore::{Recipe, SaveJob};

/// What to do with a unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Move {
    /// Write it to flash, and leave it where it is.
    Write,
    To(Tier),
}

/// With fewer threads, flash waits between one write and the next.
const LEAST_WRITERS: usize = 4;

impl State {
    /// The lossy format that a unit may be given, if any.
    pub(super) fn lossy_format(&self, part: &Part, unit: &Unit) -> Option<Format> {
        let (codec, block) = (self.config()?.kv_codec, part.kv()?);
        // Attention leans on the first tokens and the latest, and four bits are too few for them.
        let spared = codec == KvCodec::Q4 && (block.first_of_stream || !unit.aged);
        codec.lossy_format().filter(|_| block.is_f16 && unit.is_full() && !unit.degraded && !spared)
    }

    /// The format that a unit is likely to have in `tier`.
    pub(super) fn format_in(&self, tier: Tier, part: &Part, unit: &Unit) -> Format {
        match self.recipe(tier, part, unit) {
            Recipe::Reuse(origin) => origin.format(),
            Recipe::Encode { lossy, exact } => lossy.unwrap_or(exact),
        }
    }

    fn recipe(&self, tier: Tier, part: &Part, unit: &Unit) -> Recipe {
        match unit.origin() {
            Some(origin @ Origin::Blob(_)) => return Recipe::Reuse(origin),
            Some(origin) if tier == Tier::Flash || origin.format().is_lossy() => return Recipe::Reuse(origin),
            _ => {}
        }
        let exact = if part.kv().is_none() || self.config().is_none_or(|config| !config.compression) {
            Format::Raw
        } else if (1..BLOCK_TOKENS * 3 / 4).contains(&usize::from(unit.used_cells)) {
            Format::Lz4 // The rest of the block is zeros.
        } else if tier == Tier::Compressed || self.meter.lossless_pays_on_flash() {
            Format::Lossless
        } else {
            Format::Raw
        };
        Recipe::Encode { lossy: self.lossy_format(part, unit), exact }
    }

    /// Whether a move can go ahead, and has to make a copy first.
    fn needs_copy(&self, id: UnitId, action: Move) -> bool {
        self.get(id).filter(|unit| unit.is_idle()).is_some_and(|unit| match (action, unit.residence) {
            (_, Residence::Empty) | (Move::To(Tier::Resident), _) => false,
            (Move::To(Tier::Compressed), residence) => residence == Residence::Resident && unit.blob.is_none(),
            _ => !unit.on_flash(),
        })
    }

    /// Makes the moves whose copies exist, and skips units that are in use.
    fn finish_moves(&mut self, moves: &[(UnitId, Move)]) {
        let (mut released, mut blobs) = (Vec::new(), Vec::new());
        for &(id, action) in moves {
            let Some(unit) = self.get(id).filter(|unit| unit.is_idle()) else { continue };
            let (release, drop_blob) = match action {
                Move::To(Tier::Compressed) => (unit.blob.is_some(), false),
                Move::To(Tier::Flash) => (unit.has_copy(), unit.on_flash()),
                _ => (false, unit.on_flash() && unit.residence == Residence::Resident),
            };
            released.extend((release && unit.is_committed()).then_some(id));
            blobs.extend(drop_blob.then_some(id));
        }
        self.release(&released);
        blobs.into_iter().for_each(|id| self.set_blob(id, None));
    }
}

/// A job that has marked its units as being saved, and what is to become of them afterwards.
pub(super) struct ClaimedCopy {
    units: Units,
    action: Move,
    job: SaveJob,
}

/// Moves that threads share out among themselves, and the first failure.
struct Backlog {
    moves: VecDeque<(UnitId, Move)>,
    failure: Option<PagerError>,
}

impl Engine {
    /// Moves units to lower tiers, those that have a copy first. A unit whose copy cannot be made
    /// stays, and the failure is returned. Without `can_write`, no copy is tried on flash.
    pub(super) fn move_down<'a>(
        self: &'a Arc<Self>,
        mut state: Guard<'a>,
        moves: Vec<(UnitId, Tier)>,
        can_write: bool,
    ) -> (Guard<'a>, Option<PagerError>) {
        let mut moves: Vec<_> = moves.into_iter().map(|(id, tier)| (id, Move::To(tier))).collect();
        moves.sort_unstable_by_key(|&(id, _)| id);
        state.finish_moves(&moves);
        moves.retain(|&(id, action)| state.needs_copy(id, action) && (can_write || action != Move::To(Tier::Flash)));
        if moves.is_empty() {
            return (state, None);
        }
        drop(state);
        let failure = self.make_copies(moves).err();
        (self.lock(), failure)
    }

    /// Writes those of `ids`, which are sorted, that have changed. Waits for any that are being used.
    pub(super) fn write_out(self: &Arc<Self>, mut ids: Vec<UnitId>) -> Result<()> {
        let mut state = self.lock();
        loop {
            ids.retain(|&id| state.get(id).is_some_and(|unit| unit.residence != Residence::Empty && !unit.on_flash()));
            let ready: Vec<_> = ids.iter().filter(|&&id| state[id].is_idle()).map(|&id| (id, Move::Write)).collect();
            if ids.is_empty() {
                return Ok(());
            } else if ready.is_empty() {
                state = self.wait(state);
            } else {
                drop(state);
                self.make_copies(ready)?;
                state = self.lock();
            }
        }
    }

    pub fn flush(self: &Arc<Self>) -> Result<()> {
        let all = self.lock().units().map(|(id, ..)| id).collect();
        self.write_out(all)
    }

    /// `moves` are sorted by unit.
    fn make_copies(self: &Arc<Self>, moves: Vec<(UnitId, Move)>) -> Result<()> {
        let helpers = (self.lock().meter.cores.max(LEAST_WRITERS) - 1).min(moves.len() / 4);
        let backlog = Arc::new(Mutex::new(Backlog { moves: moves.into(), failure: None }));
        let work = {
            let (engine, backlog) = (self.clone(), backlog.clone());
            move || engine.work_through(&backlog)
        };
        let spawn = |_| thread::Builder::new().name("paging-save".into()).spawn(work.clone()).ok();
        let helpers: Vec<_> = (0..helpers).filter_map(spawn).collect();
        work();
        helpers.into_iter().for_each(|helper| drop(helper.join()));
        let failure = backlog.lock().ok().and_then(|mut backlog| backlog.failure.take());
        failure.map_or(Ok(()), Err)
    }

    fn work_through(self: &Arc<Self>, backlog: &Mutex<Backlog>) {
        while let Ok(mut shared) = backlog.lock() {
            let Some(job) = self.claim_copy_job(&mut shared.moves) else { return };
            drop(shared);
            let action = job.action;
            if let (Err(error), Ok(mut shared)) = (self.run_copy_job(job), backlog.lock()) {
                // The rest of its kind would fail in the same way.
                shared.moves.retain(|&(_, other)| other != action);
                shared.failure.get_or_insert(error);
            }
        }
    }

    /// Takes a job's worth off the front of `moves`, and marks its units.
    pub(super) fn claim_copy_job(&self, moves: &mut VecDeque<(UnitId, Move)>) -> Option<ClaimedCopy> {
        let mut state = self.lock();
        let (units, action) = loop {
            let &(first, action) = moves.front()?;
            if !state.needs_copy(first, action) {
                state.finish_moves(&[moves.pop_front()?]);
                continue;
            }
            let listed = |id: UnitId| moves.get(id.index - first.index) == Some(&(id, action));
            match state.grow_job(first, |id| listed(id) && state.needs_copy(id, action)) {
                Some(units) => break (units, action),
                None => state = self.wait(state),
            }
        };
        moves.drain(..units.range.len());

        let region = state.region(units.region).clone();
        let tier = if let Move::To(tier) = action { tier } else { Tier::Flash };
        let before = units
            .range
            .start
            .checked_sub(1)
            .filter(|_| region.parts[units.range.start].kv().is_some_and(|block| block.position > 0));
        let job = SaveJob {
            first: units.range.start,
            recipes: units.ids().map(|id| state.recipe(tier, state.part(id), &state[id])).collect(),
            store: state.settings.as_ref().filter(|_| tier == Tier::Flash).map(|settings| settings.store.clone()),
            after: before.and_then(|index| state[UnitId { region: units.region, index }].slot.clone()),
            region,
        };
        state[&units].iter_mut().for_each(|unit| unit.saving = true);
        state.staging.reserve(job.region.staging(units.range.clone()));
        Some(ClaimedCopy { units, action, job })
    }

    pub(super) fn run_copy_job(self: &Arc<Self>, ClaimedCopy { units, action, job }: ClaimedCopy) -> Result<()> {
        let copies = catch_panic(|| job.run());
        let mut state = self.lock();
        state[&units].iter_mut().for_each(|unit| unit.saving = false);
        state.staging.unreserve(job.region.staging(units.range.clone()));
        drop(job);

        let outcome = copies.map(|copies| {
            for (id, copy) in units.ids().zip(copies) {
                let (format, bytes) = (copy.format(), state.part(id).bytes());
                match copy {
                    Origin::Slot(slot) => {
                        state.meter.bytes_written += slot.address.padded_len() as u64;
                        state.meter.note_encoded(format, bytes, slot.address.padded_len() as u64);
                        state[id].slot = Some(slot);
                    }
                    // A call may have come to read the unit meanwhile, and then it stays as it is.
                    Origin::Blob(blob) if state[id].is_idle() => {
                        state.meter.note_encoded(format, bytes, blob.bytes.footprint());
                        state.set_blob(id, Some(blob));
                    }
                    _ => {}
                }
            }
            state.finish_moves(&units.ids().map(|id| (id, action)).collect::<Vec<_>>());
        });
        self.pump(&mut state);
        self.changed.notify_all();
        outcome
    }
}
