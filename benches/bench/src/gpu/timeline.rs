//! Where the time of one return went, in figures.

use llama_paging_harness::summary::{mib, time};

use crate::worker::{Activity, Span};

pub(super) const HEADER: [&str; 7] = ["activity", "spans", "bytes", "from", "until", "busy", "over all threads"];

const ACTIVITIES: [(Activity, &str); 4] = [
    (Activity::Read, "read"),
    (Activity::Decode, "check and place"),
    (Activity::Compute, "compute"),
    (Activity::Stall, "compute waits"),
];

/// A row for each activity that took place.
pub(super) fn rows(spans: &[Span]) -> impl Iterator<Item = [String; 7]> {
    let origin = spans.iter().map(|span| span.start).fold(f64::INFINITY, f64::min);
    ACTIVITIES.into_iter().filter_map(move |(activity, name)| {
        let mut spans: Vec<_> = spans.iter().copied().filter(|span| span.activity == activity).collect();
        spans.sort_by(|a, b| a.start.total_cmp(&b.start));
        let bytes: u64 = spans.iter().map(|span| span.bytes).sum();
        Some([
            name.to_owned(),
            spans.len().to_string(),
            if bytes > 0 { mib(bytes) } else { String::new() },
            time(spans.first()?.start - origin),
            time(spans.iter().map(|span| span.end).reduce(f64::max)? - origin),
            time(busy(&spans)),
            time(spans.iter().map(|span| span.end - span.start).sum()),
        ])
    })
}

/// The time during which at least one span ran. They must be sorted by their starts.
fn busy(spans: &[Span]) -> f64 {
    let (mut busy, mut reached) = (0.0, f64::NEG_INFINITY);
    for span in spans {
        busy += (span.end - span.start.max(reached)).max(0.0);
        reached = reached.max(span.end);
    }
    busy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_that_overlap_are_busy_once() {
        let read = |start, end| Span { activity: Activity::Read, stage: 1, start, end, bytes: 8 << 20 };
        let spans = [read(7.0, 8.0), read(1.0, 4.0), read(2.0, 3.0), read(3.0, 5.0)];
        let rows: Vec<_> = rows(&spans).collect();
        assert_eq!(rows, [["read", "4", "32 MiB", "0.00 ms", "7.00 s", "5.00 s", "7.00 s"]]);
    }
}
