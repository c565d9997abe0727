//! The state machine under shuttle, which runs the real engine through many orders of its threads.
//!
//! The memory here panics at any use that the [`Memory`] contract forbids, and holds a stamp for
//! each block, so a lost or stale restore shows.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};

use super::{Engine, Gate, Kind, KvBlock, Need, Part, Purpose, Region, Settings};
use crate::codec::{BlockShape, Role};
use crate::config::PagerConfig;
use crate::error::{PagerError, Result};
use crate::memory::{Extent, Fill, Memory, Release};
use crate::stats::Layer;
use crate::store::Store;

const BLOCK: usize = 4096;
const BLOCKS: usize = 4;

#[derive(Default)]
struct Strict {
    /// The stamp of each committed block.
    blocks: Mutex<[Option<u8>; BLOCKS]>,
    /// How many restores are still to fail.
    failures: AtomicU32,
}

impl Strict {
    fn stamp(&self, block: usize) -> u8 {
        self.blocks.lock().unwrap()[block].expect("a block was used with no memory")
    }

    fn set_stamp(&self, block: usize, stamp: u8) {
        *self.blocks.lock().unwrap()[block].as_mut().expect("a block was written with no memory") = stamp;
    }
}

impl Memory for Strict {
    fn resident_bytes(&self) -> u64 {
        (self.blocks.lock().unwrap().iter().flatten().count() * BLOCK) as u64
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        (extents.len() * BLOCK) as u64
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> Result<()> {
        for extent in extents {
            let stamp = if fill == Fill::Zeros { 0 } else { 0xff };
            assert_eq!(self.blocks.lock().unwrap()[extent.offset / BLOCK].replace(stamp), None, "committed twice");
        }
        Ok(())
    }

    fn release(&self, extents: &[Extent], _: Release) {
        for extent in extents {
            self.blocks.lock().unwrap()[extent.offset / BLOCK].take().expect("released twice");
        }
    }

    fn allocation_of(&self, offset: usize) -> usize {
        offset
    }

    fn host_address(&self, _: usize) -> Option<*mut u8> {
        None
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        out.fill(self.stamp(extent.offset / BLOCK));
        thread::yield_now();
        assert_eq!(out[0], self.stamp(extent.offset / BLOCK), "written while it was being saved");
        Ok(())
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        thread::yield_now();
        if self.failures.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return Err(PagerError::Device("as the test asked".into()));
        }
        self.set_stamp(extent.offset / BLOCK, data[0]);
        Ok(())
    }

    fn is_device(&self) -> bool {
        false
    }
}

/// A context's cache, with one block a layer.
struct Cache {
    engine: Arc<Engine>,
    memory: Arc<Strict>,
    region: Arc<Region>,
    stamps: [u8; BLOCKS],
}

impl Cache {
    fn new(engine: &Arc<Engine>) -> Self {
        let shape = BlockShape { role: Role::Key, channels: 8, transposed: false };
        let kind = Kind::Kv(KvBlock { shape, is_f16: true, position: 0, first_of_stream: true });
        let part = |block| Part {
            extent: Extent::contiguous(block * BLOCK, BLOCK),
            layer: Layer::Block(block as u32),
            kind,
            allocation: block,
        };
        let memory = Arc::new(Strict::default());
        let region = Arc::new(Region::new(memory.clone(), (0..BLOCKS).map(part).collect(), Vec::new(), &[0..1, 1..2]));
        engine.add_region(region.clone());
        Self { engine: engine.clone(), memory, region, stamps: [0; BLOCKS] }
    }

    /// Checks every block in turn, and gives those that `writes` picks a new stamp.
    fn pass(&mut self, writes: fn(usize) -> bool) -> Result<()> {
        let need = |step| Need { write: writes(step), ..Need::read(step, self.region.units(step..step + 1)) };
        let mut pass = self.engine.begin_pass((0..BLOCKS).map(need).collect(), Purpose::Question)?;
        let mut first = 0;
        while first < BLOCKS {
            let Gate::Open { end, .. } = pass.acquire(first, BLOCKS)? else { unreachable!() };
            for block in first..end {
                thread::yield_now();
                assert_eq!(self.memory.stamp(block), self.stamps[block], "block {block}");
                self.stamps[block] += u8::from(writes(block));
                self.memory.set_stamp(block, self.stamps[block]);
            }
            let stats = self.engine.stats();
            assert!(self.engine.app_budget().is_none_or(|budget| stats.resident_bytes <= budget), "{stats:?}");
            pass.release();
            first = end;
        }
        Ok(())
    }

    fn converse(&mut self) {
        for writes in [|_| true, |block| block % 2 == 0, |_| false] {
            while let Err(error) = self.pass(writes) {
                assert!(matches!(error, PagerError::Device(_)), "{error}");
            }
        }
    }

    fn clear(&mut self) {
        self.engine.set_cells(self.region.id, &[0]);
        self.stamps = [0; BLOCKS];
        assert_eq!(self.memory.resident_bytes(), 0);
    }
}

/// Runs `scenario` in many seeded orders. A deadlock fails it too.
fn explore(budget: Option<u64>, scenario: fn(&Arc<Engine>)) {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let run = move || {
        let config = PagerConfig::new(folder.path()).with_write_behind(false);
        let engine = Arc::new(Engine::default());
        let mut state = engine.lock();
        state.settings = Some(Arc::new(Settings { store: Store::scratch(&config).unwrap(), config }));
        state.reset_budget(budget);
        (state.meter.cores, state.meter.depth) = (2, 2);
        drop(state);
        scenario(&engine);
        let stats = engine.stats();
        assert_eq!((stats.resident_bytes, stats.store_bytes), (0, 0), "all regions are gone");
    };
    let config = || {
        let mut config = Config::new();
        (config.stack_size, config.failure_persistence) = (1 << 18, shuttle::FailurePersistence::Print);
        config
    };
    Runner::new(RandomScheduler::new_from_seed(1, 300), config()).run(run.clone());
    Runner::new(PctScheduler::new_from_seed(2, 3, 200), config()).run(run);
}

fn in_background(engine: &Arc<Engine>, work: fn(&Arc<Engine>)) -> thread::JoinHandle<()> {
    let engine = engine.clone();
    thread::spawn(move || work(&engine))
}

fn evict_twice(engine: &Arc<Engine>) {
    for target in [2 * BLOCK as u64, 0] {
        assert!(engine.evict_to(target).unwrap().shortfall.is_none());
    }
}

#[test]
fn passes_survive_eviction_prefetch_flushing_and_failed_restores() {
    explore(None, |engine| {
        let mut cache = Cache::new(engine);
        cache.pass(|_| true).unwrap();
        cache.memory.failures.store(2, Relaxed);
        let others = [
            in_background(engine, evict_twice),
            in_background(engine, |engine| {
                engine.flush().unwrap();
                drop(engine.wait_until_restored());
            }),
        ];
        cache.converse();
        cache.clear();
        cache.converse();
        engine.remove_region(cache.region.id);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn two_contexts_share_the_least_budget_without_deadlock() {
    // One block, and the staging to move one.
    explore(Some(3 * BLOCK as u64), |engine| {
        let converse = |engine: &Arc<Engine>| {
            let mut cache = Cache::new(engine);
            cache.converse();
            engine.remove_region(cache.region.id);
        };
        let threads = [converse, converse, evict_twice].map(|work| in_background(engine, work));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
