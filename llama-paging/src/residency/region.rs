//! A paged buffer, cut into units, and what is known of each.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::codec::{BLOCK_TOKENS, BlockShape, Format};
use crate::error::PagerError;
use crate::memory::{Buffer, Extent, FRAME, Memory};
use crate::planner::Tier;
use crate::restore::Run;
use crate::stats::Layer;
use crate::store::Slot;

/// Never used twice, so a stale one finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RegionId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UnitId {
    pub region: RegionId,
    pub index: usize,
}

/// Consecutive units of one region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Units {
    pub region: RegionId,
    pub range: Range<usize>,
}

impl Units {
    pub(super) fn ids(&self) -> impl DoubleEndedIterator<Item = UnitId> + use<> {
        let region = self.region;
        self.range.clone().map(move |index| UnitId { region, index })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Weights that every token uses.
    Dense,
    /// One expert's weights, used when the router picks it.
    Expert,
    /// A few rows of an embedding table.
    Lookup,
    Kv(KvBlock),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KvBlock {
    pub shape: BlockShape,
    pub is_f16: bool,
    /// Its number in its tensor, counting through all streams.
    pub position: usize,
    pub first_of_stream: bool,
}

/// What never changes about a unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub extent: Extent,
    pub layer: Layer,
    pub kind: Kind,
    /// Units with the same number free memory only together.
    pub allocation: usize,
}

impl Part {
    pub fn bytes(&self) -> u64 {
        self.extent.bytes() as u64
    }

    pub fn kv(&self) -> Option<&KvBlock> {
        if let Kind::Kv(block) = &self.kind { Some(block) } else { None }
    }

    /// Whether only some passes use it.
    pub fn is_sparse(&self) -> bool {
        matches!(self.kind, Kind::Expert | Kind::Lookup)
    }
}

/// What never changes about a paged buffer. Restore threads use it without the lock.
pub(crate) struct Region {
    pub id: RegionId,
    pub memory: Arc<dyn Memory>,
    pub parts: Vec<Part>,
    /// Where weights come from, sorted by offset. Empty for KV.
    pub runs: Vec<Run>,
    /// The most memory that one step of a graph can need from this region.
    pub largest_step: u64,
    /// Memory that is committed outside any unit, and never leaves.
    pub fixed_bytes: u64,
    /// The most staging memory that one unit needs.
    pub largest_staging: u64,
}

impl Region {
    /// `steps` are the groups of units that a graph may need at once. No unit is committed yet.
    pub fn new(memory: Arc<dyn Memory>, parts: Vec<Part>, runs: Vec<Run>, steps: &[Range<usize>]) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, fixed_bytes) = (RegionId(NEXT.fetch_add(1, Relaxed)), memory.resident_bytes());
        let mut region = Self { id, memory, parts, runs, largest_step: 0, fixed_bytes, largest_staging: 0 };
        let costs = steps.iter().map(|step| region.memory.commit_cost(&region.extents(step.clone())));
        region.largest_step = costs.max().unwrap_or(0);
        region.largest_staging = (0..region.parts.len()).map(|unit| region.staging(unit..unit + 1)).max().unwrap_or(0);
        region
    }

    pub fn units(&self, range: Range<usize>) -> Units {
        Units { region: self.id, range }
    }

    pub fn extents(&self, units: impl IntoIterator<Item = usize>) -> Vec<Extent> {
        units.into_iter().map(|unit| self.parts[unit].extent).collect()
    }

    pub fn bytes(&self, units: Range<usize>) -> u64 {
        self.parts[units].iter().map(Part::bytes).sum()
    }

    pub fn is_kv(&self) -> bool {
        self.parts.first().is_some_and(|part| part.kv().is_some())
    }

    /// A bound on the memory that moving these units takes, beside their own.
    pub fn staging(&self, units: Range<usize>) -> u64 {
        let straight_into_place = !self.is_kv() && !self.memory.is_device() && !self.runs[0].is_repacked();
        if straight_into_place { 0 } else { 2 * self.bytes(units) }
    }

    /// Whether one job can take on the units from `first` to `next`, given that it can those before `next`.
    /// A job stays within one huge page, so that no two threads fault in the same one.
    pub fn same_job(&self, first: usize, next: usize) -> bool {
        let (start, Some(part)) = (&self.parts[first], self.parts.get(next)) else { return false };
        let follows = match (start.kv(), part.kv()) {
            (Some(start), Some(block)) => block.position == start.position + (next - first),
            _ => self.parts[next - 1].extent.offset + self.parts[next - 1].extent.len == part.extent.offset,
        };
        // A device's pages are not faulted in, and each of its transfers has a fixed cost.
        let reach = if self.memory.is_device() { 4 * FRAME } else { FRAME };
        let near = match part.extent.strips {
            1 => part.extent.offset / reach == start.extent.offset / reach,
            _ => (next + 1 - first) * part.extent.bytes() <= FRAME,
        };
        follows && near && part.layer == start.layer
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Residence {
    /// A KV block with nothing in it. It takes no memory, and reads as zeros.
    #[default]
    Empty,
    /// Evicted. There is a copy.
    Absent,
    /// Committed, and waiting for a restore thread.
    Queued,
    /// A restore thread is writing it.
    Loading,
    Resident,
}

/// A KV block in the compressed tier.
pub(crate) struct Blob {
    pub format: Format,
    pub bytes: Buffer,
}

/// Where a unit can be restored from.
#[derive(Clone)]
pub(crate) enum Origin {
    /// With the checksum that it had when it was first read.
    ModelFile(Option<u64>),
    Slot(Arc<Slot>),
    Blob(Arc<Blob>),
}

/// What changes about a unit.
#[derive(Default)]
pub(super) struct Unit {
    pub residence: Residence,
    /// Calls that are using it, or waiting for it. It cannot be evicted.
    pub pins: u32,
    /// Running passes that will want it soon. It is evicted only for a step that cannot run otherwise.
    pub claims: u32,
    /// A thread is reading it to make a copy, so it may be neither written nor released.
    pub saving: bool,
    /// Part of the set that stays resident under the budget.
    pub kept: bool,
    /// The logarithm of a count of its uses, in which newer ones weigh more.
    pub heat: f64,

    pub in_model_file: bool,
    pub checksum: Option<u64>,
    pub slot: Option<Arc<Slot>>,
    pub blob: Option<Arc<Blob>>,
    /// It has been through a lossy codec, and must not go through one again.
    pub degraded: bool,
    /// Cells in use, as of the last call's end.
    pub used_cells: u16,
    /// Whether a whole block of newer tokens follows.
    pub aged: bool,
    /// Why its last restore failed.
    pub failure: Option<Box<PagerError>>,
}

impl Unit {
    pub fn origin(&self) -> Option<Origin> {
        let blob = self.blob.clone().map(Origin::Blob);
        let slot = || self.slot.clone().map(Origin::Slot);
        blob.or_else(slot).or(self.in_model_file.then_some(Origin::ModelFile(self.checksum)))
    }

    pub fn on_flash(&self) -> bool {
        self.in_model_file || self.slot.is_some()
    }

    pub fn has_copy(&self) -> bool {
        self.on_flash() || self.blob.is_some()
    }

    pub fn is_full(&self) -> bool {
        usize::from(self.used_cells) == BLOCK_TOKENS
    }

    /// Whether no thread is using it or working on it.
    pub fn is_idle(&self) -> bool {
        self.pins == 0 && !self.saving && self.residence != Residence::Loading
    }

    pub fn is_committed(&self) -> bool {
        !matches!(self.residence, Residence::Empty | Residence::Absent)
    }

    pub fn blob_bytes(&self) -> u64 {
        self.blob.as_ref().map_or(0, |blob| blob.bytes.footprint())
    }

    /// `None` for an empty block.
    pub fn tier(&self) -> Option<Tier> {
        match self.residence {
            Residence::Empty => None,
            Residence::Resident => Some(Tier::Resident),
            _ => Some(if self.blob.is_some() { Tier::Compressed } else { Tier::Flash }),
        }
    }
}
