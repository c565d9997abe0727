//! The state machine that knows where every unit of paged memory is, and moves it.
//!
//! ```text
//!            write                 evict
//!   Empty ──────────> Resident ──────────> Absent <──────┐
//!     ^                  ^                   │ admit     │ cancel, or
//!     │ no live cell     │                   v           │ a failed restore
//!   (any)                └───── Loading <── Queued ──────┘
//! ```
//!
//! One lock guards all the bookkeeping, and no data moves while it is held. Nothing here knows of
//! tensors: `hooks` turns llama.cpp's calls into [`Need`]s.
//!
//! Each module adds one job to the same two types. A method of `State` runs under the lock, and a
//! method of [`Engine`] takes the lock, and may let go of it or wait.
//!
//! | to follow | read |
//! |---|---|
//! | what is known of a unit | `region` |
//! | a decode | `needs`, `pass`, then `queue`, `workers` and `staging` |
//! | an eviction | `evict`, `placement`, then `save` |
//! | a budget | `budget` |
//! | a context's cells, compute buffers and saved blocks | `cells`, `contexts`, `durable` |
//! | what is measured and reported | `costs`, `estimate`, `upkeep`, `report` |

mod budget;
mod cells;
mod contexts;
mod costs;
mod durable;
mod estimate;
mod evict;
mod needs;
mod pass;
mod placement;
mod queue;
mod region;
mod report;
mod save;
mod staging;
mod sync;
#[cfg(test)]
mod tests;
mod upkeep;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::{Arc, OnceLock, PoisonError};

use contexts::Contexts;
use costs::Meter;
pub(crate) use durable::Stored;
pub(crate) use needs::Need;
use needs::Progress;
pub(crate) use pass::{Gate, Pass, Purpose};
use queue::Queue;
pub(crate) use region::{Blob, Kind, KvBlock, Origin, Part, Region, RegionId, Units};
use region::{Residence, Unit, UnitId};
use report::Timeline;
use staging::Staging;
use sync::{Condvar, Mutex, MutexGuard};

use crate::config::PagerConfig;
use crate::error::{PagerError, Result};
use crate::memory::{self, Fill, Release};
use crate::stats::Unpaged;
use crate::store::Store;

/// What a live pager adds to the engine.
pub(crate) struct Settings {
    pub config: PagerConfig,
    pub store: Arc<Store>,
}

/// Outlives any one pager, since models and contexts may: they go on restoring what they lack.
#[derive(Default)]
pub(crate) struct Engine {
    state: Mutex<State>,
    /// A unit has changed hands, or a thread has stopped.
    changed: Condvar,
    /// Restore threads wait here for jobs.
    work: Condvar,
    /// The upkeep thread waits here for idle time.
    rest: Condvar,
}

type Guard<'a> = MutexGuard<'a, State>;

#[derive(Default)]
struct State {
    settings: Option<Arc<Settings>>,
    /// The bound in force: the app's, or the soft one if that is lower.
    budget: Option<u64>,
    app_budget: Option<u64>,
    /// Set under memory pressure. It gives way to what a decode needs.
    soft_budget: Option<u64>,
    regions: BTreeMap<RegionId, Entry>,
    contexts: Contexts,
    /// The running passes, each by its number in `passes_begun`.
    passes: BTreeMap<u64, Progress>,
    passes_begun: u64,
    queue: Queue,
    /// What to evict next under the budget, cheapest first. Entries may be stale.
    victims: VecDeque<UnitId>,
    evicting: bool,
    /// How many evictions have finished.
    evictions: u64,
    upkeep_running: bool,
    /// The size of the compressed tier.
    blob_bytes: u64,
    staging: Staging,
    /// By the address of the buffer or context that owns it.
    unpaged: Vec<(usize, Unpaged)>,
    meter: Meter,
    timeline: Timeline,
}

/// A region, and the state of each of its parts.
struct Entry {
    region: Arc<Region>,
    units: Vec<Unit>,
}

impl Engine {
    pub fn global() -> &'static Arc<Self> {
        static ENGINE: OnceLock<Arc<Engine>> = OnceLock::new();
        ENGINE.get_or_init(Arc::default)
    }

    fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, state: Guard<'a>) -> Guard<'a> {
        self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(&self, mut state: Guard<'a>, waiting: impl Fn(&State) -> bool) -> Guard<'a> {
        while waiting(&state) {
            state = self.wait(state);
        }
        state
    }

    pub fn settings(&self) -> Option<Arc<Settings>> {
        self.lock().settings.clone()
    }

    /// Starts serving a pager.
    pub fn attach(&self, settings: Settings) -> Result<()> {
        let meter = Meter::calibrated(&settings.config);
        let mut state = self.lock();
        if state.settings.is_some() {
            return Err(PagerError::AlreadyExists);
        }
        state.reset_budget(settings.config.budget);
        state.settings = Some(Arc::new(settings));
        state.meter = meter;
        state.timeline.restart();
        Ok(())
    }

    /// Lifts the budget and stops upkeep. What is evicted can still be restored.
    pub fn detach(&self) {
        let mut state = self.lock();
        state.settings = None;
        state.reset_budget(None);
        self.rest.notify_all();
        self.changed.notify_all();
        drop(self.wait_while(state, |state| state.upkeep_running && state.settings.is_none()));
    }

    /// Weights start out absent, and KV blocks empty.
    pub fn add_region(&self, region: Arc<Region>) {
        let units = region.parts.iter().map(|part| match part.kind {
            Kind::Kv(_) => Unit::default(),
            _ => Unit { residence: Residence::Absent, in_model_file: true, ..Unit::default() },
        });
        let entry = Entry { units: units.collect(), region };
        self.lock().regions.insert(entry.region.id, entry);
    }

    /// Waits for the threads that are working on the region, then forgets it.
    pub fn remove_region(&self, id: RegionId) {
        let mut state = self.lock();
        let all = state.regions[&id].region.units(0..state.regions[&id].units.len());
        state.queue.prefetch.retain(|units| units.region != id);
        loop {
            let queued: Vec<_> = all.ids().filter(|&id| state[id].residence == Residence::Queued).collect();
            state.release(&queued);
            if state[&all].iter().all(Unit::is_idle) {
                break;
            }
            state = self.wait(state);
        }
        state.blob_bytes -= state[&all].iter().map(Unit::blob_bytes).sum::<u64>();
        let (entry, settings) = (state.regions.remove(&id), state.settings.clone());
        self.changed.notify_all();
        drop((state, entry));
        settings.inspect(|settings| settings.store.reclaim());
    }

    pub fn note_unpaged(&self, owner: usize, note: Unpaged) {
        let mut state = self.lock();
        if !state.unpaged.iter().any(|known| known.0 == owner && known.1 == note) {
            tracing::info!(bytes = note.bytes, reason = note.reason, "memory is not paged");
            state.unpaged.push((owner, note));
        }
    }
}

impl State {
    fn region(&self, id: RegionId) -> &Arc<Region> {
        &self.regions[&id].region
    }

    fn part(&self, id: UnitId) -> &Part {
        &self.region(id.region).parts[id.index]
    }

    /// `None` if its region is gone.
    fn get(&self, id: UnitId) -> Option<&Unit> {
        Some(&self.regions.get(&id.region)?.units[id.index])
    }

    fn units(&self) -> impl Iterator<Item = (UnitId, &Part, &Unit)> {
        self.regions.iter().flat_map(|(&region, entry)| {
            let pairs = entry.region.parts.iter().zip(&entry.units).enumerate();
            pairs.map(move |(index, (part, unit))| (UnitId { region, index }, part, unit))
        })
    }

    fn config(&self) -> Option<&PagerConfig> {
        self.settings.as_ref().map(|settings| &settings.config)
    }

    fn scratch_bytes(&self) -> u64 {
        self.contexts.scratch_bytes() + device_staging_bytes()
    }

    fn store_resident_bytes(&self) -> u64 {
        self.settings.as_ref().map_or(0, |settings| settings.store.resident_bytes())
    }

    /// Everything resident but staging, for which a budget sets memory aside.
    fn held_bytes(&self) -> u64 {
        let units: u64 = self.regions.values().map(|entry| entry.region.memory.resident_bytes()).sum();
        units + self.blob_bytes + self.scratch_bytes() + self.store_resident_bytes()
    }

    fn resident_bytes(&self) -> u64 {
        self.held_bytes() + self.staging.bytes()
    }

    /// Each stretch of `ids` that lies in one region, with its extents.
    fn by_region<'a>(
        &'a self,
        ids: &'a [UnitId],
    ) -> impl Iterator<Item = (&'a [UnitId], &'a Region, Vec<memory::Extent>)> {
        ids.chunk_by(|a, b| a.region == b.region).map(|ids| {
            let region = &**self.region(ids[0].region);
            (ids, region, region.extents(ids.iter().map(|id| id.index)))
        })
    }

    fn commit_cost(&self, ids: &[UnitId]) -> u64 {
        self.by_region(ids).map(|(_, region, extents)| region.memory.commit_cost(&extents)).sum()
    }

    /// Gives memory to empty units, which become resident, or to absent ones, which become queued.
    fn commit(&mut self, ids: &[UnitId], fill: Fill) -> Result<()> {
        let mut done = 0;
        let result = self.by_region(ids).try_for_each(|(ids, region, extents)| {
            region.memory.commit(&extents, fill).inspect(|()| done += ids.len())
        });
        for &id in &ids[..done] {
            self[id].residence = if fill == Fill::Zeros { Residence::Resident } else { Residence::Queued };
            self[id].failure = None;
        }
        result
    }

    /// Takes the memory of committed units that have a copy.
    fn release(&mut self, ids: &[UnitId]) {
        self.by_region(ids).for_each(|(_, region, extents)| region.memory.release(&extents, Release::Evicted));
        for &id in ids {
            assert!(self[id].has_copy(), "a unit with no copy was released");
            self[id].residence = Residence::Absent;
        }
    }

    fn set_blob(&mut self, id: UnitId, blob: Option<Arc<Blob>>) {
        self.blob_bytes -= self[id].blob_bytes();
        self[id].blob = blob;
        self.blob_bytes += self[id].blob_bytes();
    }
}

fn device_staging_bytes() -> u64 {
    memory::providers().iter().map(|provider| provider.staging_bytes()).sum()
}

impl Index<UnitId> for State {
    type Output = Unit;

    fn index(&self, id: UnitId) -> &Unit {
        &self.regions[&id.region].units[id.index]
    }
}

impl IndexMut<UnitId> for State {
    fn index_mut(&mut self, id: UnitId) -> &mut Unit {
        &mut self[&Units { region: id.region, range: id.index..id.index + 1 }][0]
    }
}

impl Index<&Units> for State {
    type Output = [Unit];

    fn index(&self, units: &Units) -> &[Unit] {
        &self.regions[&units.region].units[units.range.clone()]
    }
}

impl IndexMut<&Units> for State {
    fn index_mut(&mut self, units: &Units) -> &mut [Unit] {
        &mut self.regions.get_mut(&units.region).expect("a region in use").units[units.range.clone()]
    }
}
