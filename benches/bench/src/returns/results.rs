//! What a run found. This is also its JSON. Times are in seconds.

use llama_paging_harness::summary::Summary;
use serde::Serialize;

use super::plan::Way;
use crate::args::{Device, Method, Pages};
use crate::os::read_rate::ReadRate;
use crate::report::target::Target;
use crate::worker::Span;

#[derive(Debug, Default, Serialize)]
pub(super) struct Results {
    pub model: String,
    pub conversation: String,
    pub context: u32,
    pub question: u32,
    pub processor: String,
    pub threads: u16,
    pub repeats: u16,
    pub device: Device,
    /// The device that the pager ran on, and the one that stock ran on.
    pub device_name: Option<String>,
    pub stock_device_name: Option<String>,
    /// Whether stock ran on a peer's back end.
    pub peer: bool,
    /// The states of the free pages that were sampled.
    pub pages: Vec<Pages>,
    pub idle_seconds: f64,
    pub read_rate: Option<ReadRate>,
    /// What "100% kept" is.
    pub weights_and_kv_bytes: Option<u64>,
    pub returns: Vec<Row>,
    pub turn: Option<Turn>,
    pub prefetch: Option<Prefetch>,
    pub evict: Option<Evict>,
    pub speeds: Vec<Speed>,
    pub timeline: Option<Timeline>,
    pub notes: Vec<String>,
    pub targets: Vec<Target>,
}

/// One method at one share of memory kept. Single figures are medians.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Row {
    #[serde(flatten)]
    pub way: Way,
    /// A row that was never evicted takes no pages, and is sampled with them as they are.
    pub pages: Pages,
    pub kept_percent: u8,
    pub first_token: Summary,
    /// As the operating system counts it, just before the question.
    pub memory_bytes: u64,
    pub read_bytes: u64,
    pub paged: Option<Paged>,
    pub floor: Option<f64>,
    /// A hash of the logits of each sample.
    #[serde(skip)]
    pub logits: Vec<u64>,
}

/// The pager's own figures for a row.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Paged {
    pub resident_bytes: u64,
    pub compressed_bytes: u64,
    pub device_bytes: u64,
    pub predicted: f64,
    pub stalled: f64,
    pub evicting: f64,
}

/// Saving a conversation after one more turn.
#[derive(Debug, Serialize)]
pub(super) struct Turn {
    pub tokens: u32,
    pub save: Summary,
    /// The most that a turn and its save wrote together.
    pub written_bytes: u64,
    /// Before the first of the turns.
    pub stock_file_bytes: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Prefetch {
    pub resident: Summary,
    pub prefetched: Summary,
}

#[derive(Debug, Serialize)]
pub(super) struct Evict {
    pub stock_save: Summary,
    pub stock_file_bytes: u64,
    /// With write-behind off, so that the eviction itself writes the KV cache, which is `unwritten_bytes`.
    pub evict_unwritten: Summary,
    pub unwritten_bytes: u64,
    /// Once write-behind has caught up.
    pub evict: Summary,
    pub memory_before_bytes: u64,
    pub memory_after_bytes: u64,
    /// Written by an eviction, a return and another eviction, with no new token kept.
    pub rewritten_bytes: u64,
}

/// Tokens a second.
#[derive(Debug, Serialize)]
pub(super) struct Speed {
    pub phase: Phase,
    pub stock: Summary,
    pub ours: Summary,
    /// Ours over stock's: the median over pairs of samples taken one after the other.
    pub ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    Prefill,
    Decode,
    DecodeInContext,
}

impl Phase {
    pub fn label(self) -> &'static str {
        match self {
            Self::Prefill => "prefill, empty context",
            Self::Decode => "decode, empty context",
            Self::DecodeInContext => "decode, full context",
        }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Timeline {
    pub label: String,
    pub kept_percent: u8,
    pub spans: Vec<Span>,
}

impl Row {
    pub fn seconds(&self) -> f64 {
        self.first_token.median
    }
}

impl Results {
    /// Adds a note, unless it is there.
    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The state that is plotted, and that a target is judged in unless it names its own.
    pub fn main_pages(&self) -> Pages {
        self.pages.first().copied().unwrap_or(Pages::AsIs)
    }

    /// The rows of one state of the pages, with those that were never evicted.
    pub fn rows(&self, pages: Pages) -> impl Iterator<Item = &Row> {
        self.returns.iter().filter(move |row| row.pages == pages || row.kept_percent == 100)
    }

    /// The fastest of those rows that `filter` lets through.
    pub fn best(&self, pages: Pages, filter: impl Fn(&Row) -> bool) -> Option<&Row> {
        self.rows(pages).filter(|row| filter(row)).min_by(|a, b| a.seconds().total_cmp(&b.seconds()))
    }

    /// Stock's best way back after it has given back everything.
    pub fn stock_best(&self, pages: Pages) -> Option<&Row> {
        self.best(pages, |row| row.way.is_stock_from_files())
    }

    /// Gives each row of ours its floor: the larger of its time when never evicted, and the time
    /// to read what cannot fit in the memory kept, even if all of that is as compressed as flash.
    pub fn set_floors(&mut self) {
        let (Some(rate), Some(total)) = (self.read_rate, self.weights_and_kv_bytes) else { return };
        let kept = |row: &Row| kept_bytes(total, row.kept_percent);
        let same_sweep = |a: &Row, b: &Row| a.way == b.way;
        for sweep in self.returns.chunk_by_mut(same_sweep).filter(|sweep| sweep[0].way.method == Method::Ours) {
            let Some(resident) = sweep.iter().find(|row| row.kept_percent == 100).map(Row::seconds) else { continue };
            // Each return shows that everything fits in what it kept and what it read.
            let encoded = sweep.iter().map(|row| kept(row) + row.read_bytes).fold(total, u64::min);
            for row in sweep {
                row.floor = Some(resident.max(encoded.saturating_sub(kept(row)) as f64 / rate.bytes_per_second));
            }
        }
    }
}

pub(super) fn kept_bytes(total: u64, percent: u8) -> u64 {
    total * u64::from(percent) / 100
}
