//! The plot of time to first token against memory kept.

use llama_paging_harness::summary::Summary;

use super::svg::{COLOURS, GRID, Svg, time_ticks};

const LEFT: f64 = 64.0;
const RIGHT: f64 = 560.0;
const TOP: f64 = 66.0;
const BOTTOM: f64 = 370.0;

pub(crate) struct Series {
    pub label: String,
    /// The percentage kept, and the time in seconds. One point is drawn as a square.
    pub points: Vec<(u8, Summary)>,
    /// Whether this is the floor of the series before it, and not a measurement.
    pub floor: bool,
}

pub(crate) fn plot(subtitle: &str, series: &[Series]) -> String {
    let mut svg = Svg::new(1000.0, 420.0, "Time to first token against memory kept", subtitle);
    let slowest = series.iter().flat_map(|series| &series.points).map(|(_, time)| time.max).fold(0.0, f64::max);
    let ticks = time_ticks(slowest);
    let end = ticks.last().map_or(1.0, |tick| tick.0);
    let x = |percent: u8| LEFT + 14.0 + (RIGHT - LEFT - 28.0) * f64::from(percent) / 100.0;
    let y = |seconds: f64| BOTTOM - (BOTTOM - TOP) * seconds / end;
    for (seconds, label) in &ticks {
        svg.line(&[(LEFT, y(*seconds)), (RIGHT, y(*seconds))], GRID, 1.0, false);
        svg.text((LEFT - 8.0, y(*seconds) + 4.0), "end", label);
    }
    for percent in [0, 25, 50, 75, 100] {
        svg.text((x(percent), BOTTOM + 18.0), "middle", &format!("{percent}%"));
    }
    svg.text((x(50), BOTTOM + 38.0), "middle", "weights and KV cache kept in memory (bars: fastest to slowest sample)");

    let mut colours = COLOURS.iter().cycle();
    let mut colour = COLOURS[0];
    for (row, series) in series.iter().enumerate() {
        if !series.floor {
            colour = colours.next().unwrap_or(&colour);
        }
        let key = (RIGHT + 36.0, TOP + 22.0 * row as f64);
        svg.text((key.0 + 22.0, key.1 + 4.0), "start", &series.label);
        let path: Vec<_> = series.points.iter().map(|&(percent, time)| (x(percent), y(time.median))).collect();
        if path.len() > 1 || series.floor {
            let width = if series.floor { 1.2 } else { 2.0 };
            svg.line(&path, colour, width, series.floor);
            svg.line(&[(key.0 - 14.0, key.1), (key.0 + 14.0, key.1)], colour, width, series.floor);
        }
        if series.floor {
            continue;
        }
        for &(percent, time) in &series.points {
            svg.line(&[(x(percent), y(time.min)), (x(percent), y(time.max))], colour, 1.2, false);
        }
        for &point in path.iter().chain([&key]) {
            if path.len() > 1 { svg.dot(point, colour) } else { svg.square(point, colour) }
        }
    }
    svg.finish()
}
