//! Decides what stays resident, what is compressed and what goes to flash.
//!
//! [`plan`] is a pure function that looks for the placement with the shortest return, as [`predict`] models it.
//!
//! ```
//! use llama_paging::planner::{self, Costs, Item, Tier};
//!
//! let layers: Vec<Item> = (0..4).map(|stage| Item::new(stage, 100 << 20)).collect();
//! let mut costs = Costs::default();
//! costs.compute = vec![0.05; 4];
//!
//! let plan = planner::plan(&layers, &costs, 200 << 20);
//! assert_eq!(plan.tiers, [Tier::Resident, Tier::Resident, Tier::Flash, Tier::Flash]);
//! ```

mod exact;
mod greedy;
mod model;
#[cfg(test)]
mod tests;

use std::time::Duration;

use model::Model;

/// Where something is held. Later tiers are further from use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// In memory, ready for compute.
    #[default]
    Resident,
    /// In memory, encoded.
    Compressed,
    /// Only in storage.
    Flash,
}

/// A piece of weights or KV cache that is placed as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Item {
    /// The stage that first needs it: an index into [`Costs::compute`]. Past the end, it is needed after the last.
    pub stage: usize,
    /// Its size when resident.
    pub bytes: u64,
    /// The bytes to read if it is on flash.
    pub flash_bytes: u64,
    /// Whether the copy on flash is encoded, and so needs decoding too.
    pub flash_decodes: bool,
    /// Its size in the compressed tier, or `None` if it may not go there.
    pub compressed_bytes: Option<u64>,
    /// The bytes that a device's driver copies to bring it back, into one allocation. Zero if no driver has a part.
    pub upload_bytes: u64,
    /// Where it is now.
    pub now: Tier,
}

impl Item {
    /// A resident item that cannot be compressed and lies on flash as it is.
    #[must_use]
    pub fn new(stage: usize, bytes: u64) -> Self {
        Self { stage, bytes, flash_bytes: bytes, ..Self::default() }
    }

    /// The memory that it takes in `tier`.
    #[must_use]
    pub fn bytes_in(&self, tier: Tier) -> u64 {
        match tier {
            Tier::Resident => self.bytes,
            Tier::Compressed => self.compressed_bytes.unwrap_or(self.bytes),
            Tier::Flash => 0,
        }
    }

    /// Whether moving it to the compressed tier is allowed and frees memory.
    fn compresses(&self) -> bool {
        self.now == Tier::Resident && self.bytes_in(Tier::Compressed) < self.bytes
    }
}

/// How fast the machine is. A rate that is not a positive number counts as its default.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Costs {
    /// Bytes a second that storage delivers.
    pub read_rate: f64,
    /// Bytes a second at which one core takes fresh pages and verifies them.
    pub fault_rate: f64,
    /// Bytes a second that one core decodes, counted after decoding.
    pub decode_rate: f64,
    /// Bytes a second that a device's driver uploads, for all threads together. By default there is no limit.
    pub upload_rate: f64,
    /// Seconds that the driver takes for an allocation, during which it uploads nothing.
    pub allocation_seconds: f64,
    /// Cores that restoring and compute share.
    pub cores: usize,
    /// Cores that compute keeps busy: about one for a GPU.
    pub compute_cores: usize,
    /// Seconds of compute for each stage, with everything resident.
    pub compute: Vec<f64>,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            read_rate: 1e9,
            fault_rate: 4e9,
            decode_rate: 2e9,
            upload_rate: f64::INFINITY,
            allocation_seconds: 0.0,
            cores: 1,
            compute_cores: 1,
            compute: Vec::new(),
        }
    }
}

/// A placement, and what it costs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The tier of each item.
    pub tiers: Vec<Tier>,
    /// The time from the start of the return to the end of its last stage.
    pub predicted: Duration,
}

/// A less regular plan, or one that compresses, must take less than this share of the time to be chosen.
const WORTHWHILE: f64 = 0.99;

/// Places `items`, given in forward-pass order, so that they take at most `target` bytes of memory.
///
/// Items only move down, so carrying out the plan restores nothing, and none moves if the target is already met.
/// Between equals, late items go first and neighbours go together. Takes O(n log n) for a given number of stages.
#[must_use]
pub fn plan(items: &[Item], costs: &Costs, target: u64) -> Plan {
    let model = Model::new(costs);
    let held: u128 = items.iter().map(|item| u128::from(item.bytes_in(item.now))).sum();
    let tiers = match held.saturating_sub(target.into()) {
        0 => items.iter().map(|item| item.now).collect(),
        excess => exact::improve(items, &model, target, greedy::place(items, &model, excess)),
    };
    Plan { predicted: predict(items, costs, &tiers), tiers }
}

/// The time that a return takes with each item in the tier at its index.
///
/// Reading from flash and decoding the compressed tier both start at once and go in forward-pass order. A stage
/// computes when its items are back and the stage before it is done. All three share the cores, and whatever comes
/// back to a device waits its turn in the driver.
#[must_use]
pub fn predict(items: &[Item], costs: &Costs, tiers: &[Tier]) -> Duration {
    Duration::try_from_secs_f64(Model::new(costs).seconds(items, tiers)).unwrap_or(Duration::MAX)
}
