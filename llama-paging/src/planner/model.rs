//! How long a return takes.
//!
//! Storage, the cores and a device's driver are three resources. For each of them and each stage, the return takes at
//! least the work that restores everything up to that stage, plus the compute from there on. The cores must also get
//! through all restoring and all compute together. The prediction is the greatest of these bounds.

use std::ops::{Add, Sub};

use super::{Costs, Item, Tier};

/// Seconds of each resource: of storage, of all cores together, and of the driver.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) read: f64,
    pub(super) cpu: f64,
    pub(super) driver: f64,
}

impl Load {
    pub(super) fn longer(self) -> f64 {
        self.read.max(self.cpu).max(self.driver)
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self { read: self.read.max(other.read), cpu: self.cpu.max(other.cpu), driver: self.driver.max(other.driver) }
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { read: self.read + other.read, cpu: self.cpu + other.cpu, driver: self.driver + other.driver }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { read: self.read - other.read, cpu: self.cpu - other.cpu, driver: self.driver - other.driver }
    }
}

/// For each stage, the least time that each resource allows the whole return.
#[derive(Clone)]
pub(super) struct Bounds(Vec<Load>);

impl Bounds {
    /// Adds work that must be done before `stage`.
    pub(super) fn add(&mut self, stage: usize, load: Load) {
        self.0[stage..].iter_mut().for_each(|bound| *bound = *bound + load);
    }

    /// The tightest of the bounds that work for `stage` adds to.
    pub(super) fn from(&self, stage: usize) -> Load {
        self.0[stage..].iter().fold(Load::default(), |tightest, bound| tightest.max(*bound))
    }

    pub(super) fn seconds(&self) -> f64 {
        self.from(0).longer()
    }
}

pub(super) struct Model {
    /// Seconds a byte.
    read: f64,
    fault: f64,
    decode: f64,
    upload: f64,
    /// Seconds an item.
    allocation: f64,
    /// The bounds with nothing to restore. There is one stage more than computes.
    pub(super) resident: Bounds,
}

impl Model {
    pub(super) fn new(costs: &Costs) -> Self {
        let defaults = Costs::default();
        let per_byte = |rate: f64, default: f64| 1.0 / if rate > 0.0 { rate.max(1.0) } else { default };
        let cores = costs.cores.max(1) as f64;

        let mut bounds = vec![Load::default(); costs.compute.len() + 1];
        let mut rest = 0.0;
        for (bound, seconds) in bounds.iter_mut().zip(&costs.compute).rev() {
            rest += if seconds.is_finite() { seconds.max(0.0) } else { 0.0 };
            *bound = Load { read: rest, cpu: rest, driver: rest };
        }
        bounds[costs.compute.len()].cpu = rest * (costs.compute_cores as f64 / cores).min(1.0);
        Self {
            read: per_byte(costs.read_rate, defaults.read_rate),
            fault: per_byte(costs.fault_rate, defaults.fault_rate) / cores,
            decode: per_byte(costs.decode_rate, defaults.decode_rate) / cores,
            upload: per_byte(costs.upload_rate, defaults.upload_rate),
            allocation: if costs.allocation_seconds.is_finite() { costs.allocation_seconds.max(0.0) } else { 0.0 },
            resident: Bounds(bounds),
        }
    }

    pub(super) fn stage(&self, item: &Item) -> usize {
        item.stage.min(self.resident.0.len() - 1)
    }

    /// The work that brings `item` back from `tier`.
    pub(super) fn load(&self, item: &Item, tier: Tier) -> Load {
        let cpu = |decodes: bool| item.bytes as f64 * (self.fault + if decodes { self.decode } else { 0.0 });
        let driver = if item.upload_bytes > 0 { self.allocation + item.upload_bytes as f64 * self.upload } else { 0.0 };
        match tier {
            Tier::Resident => Load::default(),
            Tier::Compressed => Load { read: 0.0, cpu: cpu(true), driver },
            Tier::Flash => Load { read: item.flash_bytes as f64 * self.read, cpu: cpu(item.flash_decodes), driver },
        }
    }

    pub(super) fn bounds(&self, items: &[Item], tiers: &[Tier]) -> Bounds {
        let mut stages = vec![Load::default(); self.resident.0.len()];
        for (item, tier) in items.iter().zip(tiers) {
            let stage = &mut stages[self.stage(item)];
            *stage = *stage + self.load(item, *tier);
        }
        let mut so_far = Load::default();
        for (stage, resident) in stages.iter_mut().zip(&self.resident.0) {
            so_far = so_far + *stage;
            *stage = so_far + *resident;
        }
        Bounds(stages)
    }

    pub(super) fn seconds(&self, items: &[Item], tiers: &[Tier]) -> f64 {
        self.bounds(items, tiers).seconds()
    }
}
