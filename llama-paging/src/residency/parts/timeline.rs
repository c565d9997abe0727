//! What happened from an eviction to the end of the next decode.

use std::ops::Range;
use std::time::Instant;

use crate::layout::Layer;
use crate::stats::{Activity, TimelineSpan};

const MAX_SPANS: usize = 16_384;

#[derive(Default)]
pub struct Timeline {
    spans: Vec<(Activity, Layer, Range<Instant>, u64)>,
    recording: bool,
}

impl Timeline {
    pub fn restart(&mut self) {
        *self = Self { spans: Vec::new(), recording: true };
    }

    pub fn record(&mut self, activity: Activity, layer: Layer, time: Range<Instant>, bytes: u64) {
        if self.recording && self.spans.len() < MAX_SPANS {
            self.spans.push((activity, layer, time, bytes));
        }
    }

    /// Returns whether this was the end of a return.
    pub fn finish(&mut self) -> bool {
        std::mem::take(&mut self.recording)
    }

    pub fn spans(&self) -> Vec<TimelineSpan> {
        let Some(origin) = self.spans.iter().map(|span| span.2.start).min() else { return Vec::new() };
        let relative = |(activity, layer, time, bytes): (_, _, Range<Instant>, _)| TimelineSpan {
            activity,
            layer,
            start: time.start - origin,
            end: time.end - origin,
            bytes,
        };
        self.spans.iter().cloned().map(relative).collect()
    }
}
