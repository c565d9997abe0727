//! Statistics, the memory map and the timeline of a return.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Engine, Kind, Residence, State};
use crate::planner::Tier;
use crate::stats::{Activity, Layer, LayerMap, Stats, TimelineSpan, Unpaged};

const MOST_SPANS: usize = 16_384;

/// What happened from an eviction to the end of the next decode.
#[derive(Default)]
pub(super) struct Timeline {
    spans: Vec<(Activity, Layer, Range<Instant>, u64)>,
    recording: bool,
}

impl Timeline {
    pub fn restart(&mut self) {
        *self = Self { spans: Vec::new(), recording: true };
    }

    pub fn record(&mut self, activity: Activity, layer: Layer, time: Range<Instant>, bytes: u64) {
        if self.recording && self.spans.len() < MOST_SPANS {
            self.spans.push((activity, layer, time, bytes));
        }
    }

    /// Returns whether this was the end of a return.
    pub fn finish(&mut self) -> bool {
        std::mem::take(&mut self.recording)
    }
}

impl State {
    /// The size of what is evicted, but for embedding rows, which are never all restored.
    fn absent_bytes(&self, include: impl Fn(Tier) -> bool) -> u64 {
        let absent =
            self.units().filter(|(_, part, unit)| unit.residence == Residence::Absent && part.kind != Kind::Lookup);
        absent.filter(|(_, _, unit)| unit.tier().is_some_and(&include)).map(|(_, part, _)| part.bytes()).sum()
    }

    pub(super) fn working_set_bytes(&self) -> u64 {
        self.held_bytes() - self.blob_bytes + self.absent_bytes(|_| true)
    }

    /// Whether a pass could have to wait for a restore.
    fn restore_expected(&self) -> bool {
        self.budget.is_some() || self.evicting || self.units().any(|(_, _, unit)| unit.tier() > Some(Tier::Resident))
    }
}

impl Engine {
    pub fn stats(&self) -> Stats {
        let state = self.lock();
        let resident = |test: fn(&super::Region) -> bool| {
            let regions = state.regions.values().map(|entry| &entry.region);
            regions.filter(|region| test(region)).map(|region| region.memory.resident_bytes()).sum()
        };
        let mut stats = Stats {
            resident_bytes: 0,
            weight_bytes: resident(|region| !region.is_kv()),
            kv_bytes: resident(|region| region.is_kv()),
            compressed_bytes: state.blob_bytes,
            scratch_bytes: state.scratch_bytes() + state.staging.bytes(),
            page_cache_bytes: state.store_resident_bytes(),
            device_bytes: resident(|region| region.memory.is_device()),
            working_set_bytes: state.working_set_bytes(),
            flash_bytes: state.absent_bytes(|tier| tier == Tier::Flash),
            store_bytes: state.settings.as_ref().map_or(0, |settings| settings.store.bytes()),
            unpaged_bytes: state.unpaged.iter().map(|(_, note)| note.bytes).sum(),
            bytes_read: state.meter.bytes_read,
            bytes_written: state.meter.bytes_written,
            stalled: state.meter.stalled,
            read_bytes_per_second: state.meter.read_rate(),
        };
        stats.resident_bytes =
            stats.weight_bytes + stats.kv_bytes + stats.compressed_bytes + stats.scratch_bytes + stats.page_cache_bytes;
        stats
    }

    pub fn unpaged(&self) -> Vec<Unpaged> {
        self.lock().unpaged.iter().map(|(_, note)| note.clone()).collect()
    }

    pub fn idle_for(&self) -> Duration {
        self.lock().contexts.idle_for()
    }

    pub fn restore_expected(&self) -> bool {
        self.lock().restore_expected()
    }

    pub fn memory_map(&self) -> Vec<LayerMap> {
        let mut layers = BTreeMap::<_, (u64, u64, BTreeMap<_, Tier>)>::new();
        for (id, part, unit) in self.lock().units() {
            let Some(tier) = unit.tier() else { continue };
            let (resident, total, blocks) = layers.entry(part.layer).or_default();
            if let Some(block) = part.kv() {
                let furthest = blocks.entry((id.region, block.position)).or_default();
                *furthest = tier.max(*furthest);
            } else {
                *total += part.bytes();
                *resident += if tier == Tier::Resident { part.bytes() } else { 0 };
            }
        }
        let describe = |(layer, (weights_resident, weights_total, blocks)): (_, (_, _, BTreeMap<_, _>))| LayerMap {
            layer,
            weights_resident,
            weights_total,
            blocks: blocks.into_values().collect(),
        };
        layers.into_iter().map(describe).collect()
    }

    pub fn timeline(&self) -> Vec<TimelineSpan> {
        let spans = self.lock().timeline.spans.clone();
        let Some(origin) = spans.iter().map(|span| span.2.start).min() else { return Vec::new() };
        let relative = |(activity, layer, time, bytes): (_, _, Range<Instant>, _)| TimelineSpan {
            activity,
            layer,
            start: time.start - origin,
            end: time.end - origin,
            bytes,
        };
        spans.into_iter().map(relative).collect()
    }
}
