//! The plot of one return: when each layer was read, decoded and computed.

use super::svg::{COLOURS, GRID, Svg, time_ticks};
use crate::worker::{Activity, Span};

const LEFT: f64 = 70.0;
const RIGHT: f64 = 870.0;
const TOP: f64 = 84.0;
const HEIGHT: f64 = 390.0;

/// In drawing order, each with the share of a row that it fills, so that all show where they overlap.
const KEY: [(Activity, &str, &str, f64); 4] = [
    (Activity::Stall, "compute waits", "#cfcfcf", 1.0),
    (Activity::Compute, "compute", COLOURS[1], 1.0),
    (Activity::Read, "read from flash", COLOURS[0], 0.7),
    (Activity::Decode, "check and decode", COLOURS[2], 0.35),
];

pub(crate) fn plot(title: &str, subtitle: &str, spans: &[Span]) -> String {
    let mut svg = Svg::new(900.0, TOP + HEIGHT + 32.0, title, subtitle);
    let origin = spans.iter().map(|span| span.start).fold(f64::INFINITY, f64::min);
    let ticks = time_ticks(spans.iter().map(|span| span.end - origin).fold(0.0, f64::max));
    let end = ticks.last().map_or(1.0, |tick| tick.0);
    let x = |seconds: f64| LEFT + (RIGHT - LEFT) * seconds / end;
    for (seconds, label) in &ticks {
        svg.line(&[(x(*seconds), TOP), (x(*seconds), TOP + HEIGHT)], GRID, 1.0, false);
        svg.text((x(*seconds), TOP + HEIGHT + 18.0), "middle", label);
    }

    let last = spans.iter().map(|span| span.stage).max().unwrap_or(0);
    let row = HEIGHT / f64::from(last + 1);
    let y = |stage: u32| TOP + row * f64::from(stage);
    for stage in (1..=last).step_by((last as usize).div_ceil(8).max(1)).filter(|&stage| stage < last) {
        svg.text((LEFT - 8.0, y(stage) + row / 2.0 + 4.0), "end", &format!("layer {}", stage - 1));
    }
    svg.text((LEFT - 8.0, y(last) + row / 2.0 + 4.0), "end", "output");
    for (index, (activity, label, colour, share)) in KEY.into_iter().enumerate() {
        let key = LEFT + 150.0 * index as f64;
        svg.square((key + 5.0, TOP - 16.0), colour);
        svg.text((key + 16.0, TOP - 12.0), "start", label);
        for (stage, start, end) in merged(spans, activity, end / (RIGHT - LEFT)) {
            let size = ((x(end) - x(start)).max(0.8), row * 0.9 * share);
            svg.rect((x(start - origin), y(stage)), size, colour);
        }
    }
    svg.finish()
}

/// The spans of one activity, with those of a stage joined where less than `gap` lies between them.
fn merged(spans: &[Span], activity: Activity, gap: f64) -> Vec<(u32, f64, f64)> {
    let chosen = spans.iter().filter(|span| span.activity == activity);
    let mut bars: Vec<_> = chosen.map(|span| (span.stage, span.start, span.end)).collect();
    bars.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    bars.dedup_by(|next, kept| {
        let joins = next.0 == kept.0 && next.1 - kept.2 < gap;
        if joins {
            kept.2 = kept.2.max(next.2);
        }
        joins
    });
    bars
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_join_only_within_a_stage_and_an_activity() {
        let span = |activity, stage, start, end| Span { activity, stage, start, end, bytes: 0 };
        let spans = [
            span(Activity::Read, 1, 1.0, 2.0),
            span(Activity::Read, 1, 0.0, 3.0),
            span(Activity::Compute, 1, 3.0, 5.0),
            span(Activity::Read, 1, 5.0, 6.0),
            span(Activity::Read, 2, 6.0, 7.0),
        ];
        assert_eq!(merged(&spans, Activity::Read, 0.1), [(1, 0.0, 3.0), (1, 5.0, 6.0), (2, 6.0, 7.0)]);
    }
}
