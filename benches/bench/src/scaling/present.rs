//! Results as tables and targets.

use llama_paging_harness::summary::{mib, time};
use llama_paging_harness::table::table;

use super::measure::Row;
use super::plan::Contender;
use super::{Measured, Results};
use crate::report::target::{Bound, Target, Unit, targets_table};

pub(super) fn targets(series: &[Measured]) -> Vec<Target> {
    let wrong: usize = series.iter().flat_map(|series| &series.rows).map(|row| row.wrong_logits).sum();
    vec![Target::new("decodes whose logits changed", Bound::AtMost(0.0), Unit::Count, Some(wrong as f64))]
}

pub(super) fn tables(results: &Results) -> String {
    let Results { weights, processor, threads, turns, .. } = results;
    let mut text = format!("Seeded models in {weights}; {turns} turns each.\n{processor}, {threads} threads.\n");
    for series in &results.series {
        let header = [series.quantity, "pager", "time", "added", "added CPU time", "peak memory", "read", "written"];
        text += &format!("\n{}.\n{}", series.title, table(header, series.rows.iter().map(cells)));
    }
    text + &targets_table(&results.targets)
}

fn cells(row: &Row) -> [String; 8] {
    let name = match row.contender {
        Contender::Stock => "none (stock)",
        Contender::Idle => "idle",
        Contender::Roomy => "roomy budget",
        Contender::Tight => "tight budget",
        Contender::Streaming => "streaming budget",
        Contender::HalfEvicted => "half evicted",
        Contender::Evicted => "all evicted",
    };
    let added = |seconds: f64| match row.contender {
        Contender::Stock => String::new(),
        _ => format!("{}{}", if seconds < 0.0 { '-' } else { '+' }, time(seconds.abs())),
    };
    let if_any = |bytes: u64| match bytes {
        0 => String::new(),
        1..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        _ => mib(bytes),
    };
    [
        row.size.to_string(),
        row.budget_bytes.map_or_else(|| name.to_owned(), |budget| format!("{name}, {}", mib(budget))),
        row.seconds.time(),
        added(row.added_seconds),
        added(row.added_cpu_seconds),
        row.peak_bytes.map(mib).unwrap_or_default(),
        if_any(row.read_bytes),
        if_any(row.written_bytes),
    ]
}
