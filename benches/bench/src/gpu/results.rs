//! What a run found. This is also its JSON. Times are in seconds.

use llama_paging_harness::summary::Summary;
use serde::Serialize;

use crate::args::DeviceArgs;
use crate::os::read_rate::ReadRate;
use crate::report::target::Target;
use crate::worker::{LoadMode, Span};

#[derive(Debug, Default, Serialize)]
pub(super) struct Results {
    pub device: String,
    /// ggml's name for the back end.
    pub backend: String,
    pub flags: DeviceArgs,
    pub processor: String,
    pub repeats: u16,
    pub question: u32,
    pub cases: Vec<Case>,
    pub failures: Vec<String>,
    pub targets: Vec<Target>,
}

/// One model at one context. A part that did not run leaves its field empty.
#[derive(Debug, Default, Serialize)]
pub(super) struct Case {
    pub model: String,
    pub context: u32,
    #[serde(skip)]
    pub has_ram_target: bool,
    pub speeds: Vec<Speed>,
    pub memory: Option<Memory>,
    pub ram: Option<Return>,
    pub flash: Option<Return>,
    pub floor: Option<Floor>,
    /// Stock's returns from cold files.
    pub reloads: Vec<Reload>,
    /// Stock's return with both files in the page cache.
    pub cached_reload: Option<Reload>,
    pub checks: Vec<Check>,
    pub notes: Vec<String>,
}

/// Tokens a second.
#[derive(Debug, Serialize)]
pub(super) struct Speed {
    pub phase: &'static str,
    pub stock: Summary,
    pub ours: Summary,
    /// Ours over stock's, in pairs of samples taken one after the other.
    pub ratio: Summary,
    /// The same for all samples together, which shows a rare cost that a median hides.
    pub overall_ratio: f64,
    pub same_logits: bool,
}

/// Device memory around `evict_to(0)`.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Memory {
    /// Weights, KV and compute buffers, as the pager counts them.
    pub buffer_bytes: u64,
    pub buffer_bytes_left: u64,
    /// The driver's count before the model was loaded: its own context, and any other program.
    pub driver_idle_bytes: u64,
    pub driver_before_bytes: u64,
    pub driver_after_bytes: u64,
    /// What the pager lists as unpaged, on the device or the host.
    pub unpaged_bytes: u64,
}

/// Single figures are medians.
#[derive(Debug, Serialize)]
pub(super) struct Return {
    pub evict: Summary,
    pub first_token: Summary,
    pub predicted: f64,
    pub stalled: f64,
    pub kept_in_ram_bytes: u64,
    pub read_bytes: u64,
    pub same_logits: bool,
    /// The last sample's.
    #[serde(skip)]
    pub timeline: Vec<Span>,
}

/// The bytes of a return from flash, and the best rate that the disk had reached by then.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Floor {
    pub bytes: u64,
    pub rate: ReadRate,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Reload {
    pub mode: LoadMode,
    pub first_token: Summary,
    /// Loading a state can move a sliding window's cells, and so change how stock rounds. No target counts this.
    pub same_logits: bool,
}

/// The logits of one turn, against stock's.
#[derive(Debug, Serialize)]
pub(super) struct Check {
    pub after: &'static str,
    /// The weights and KV that were on the device when the turn began.
    pub device_bytes: u64,
    pub same_logits: bool,
}

impl Memory {
    pub fn freed_bytes(&self) -> u64 {
        self.driver_before_bytes.saturating_sub(self.driver_after_bytes)
    }

    /// The share of the buffers that the driver got back, which is none if the pager holds none of them.
    pub fn share(&self) -> f64 {
        if self.buffer_bytes == 0 { 0.0 } else { self.freed_bytes() as f64 / self.buffer_bytes as f64 }
    }
}

impl Floor {
    pub fn seconds(&self) -> f64 {
        self.bytes as f64 / self.rate.bytes_per_second
    }
}

impl Case {
    pub fn label(&self) -> String {
        format!("{}, {} tokens", self.model, self.context)
    }

    /// How many times sooner the first token comes from flash than by stock's fastest reload.
    pub fn gain(&self) -> Option<f64> {
        let stock = self.reloads.iter().map(|reload| reload.first_token.median).reduce(f64::min)?;
        Some(stock / self.flash.as_ref()?.first_token.median)
    }

    pub fn over_floor(&self) -> Option<f64> {
        Some(self.flash.as_ref()?.first_token.median / self.floor?.seconds())
    }

    /// For each comparison with stock, whether the logits were the same.
    pub fn comparisons(&self) -> impl Iterator<Item = bool> {
        let returns = self.ram.iter().chain(&self.flash).map(|sample| sample.same_logits);
        let speeds = self.speeds.iter().map(|speed| speed.same_logits);
        returns.chain(speeds).chain(self.checks.iter().map(|check| check.same_logits))
    }
}
