//! Results as tables and plots.

use llama_paging_harness::summary::{Summary, geometric_mean, mib, time};
use llama_paging_harness::table::table;

use super::results::{Results, Row};
use super::targets::over_partial;
use crate::args::{self, Codec, Device, Method, Pages};
use crate::report::plot::{self, Series};
use crate::report::target::targets_table;
use crate::report::timeline;

pub(super) fn tables(results: &Results) -> String {
    let notes: String = results.notes.iter().map(|note| format!("\n{note}\n")).collect();
    let parts = [
        returns(results),
        stock_best(results),
        gains(results),
        others(results),
        speeds(results),
        targets_table(&results.targets),
    ];
    heading(results) + &parts.concat() + &notes
}

fn heading(results: &Results) -> String {
    let Results { model, conversation, question, processor, threads, repeats, .. } = results;
    let mut text = format!("{model}; {conversation}; a question of {question} tokens.\n");
    text += &format!("{processor}, {threads} threads. Medians of {repeats}, with the lowest and highest sample.\n");
    for (who, device) in [("The pager", &results.device_name), ("Stock", &results.stock_device_name)] {
        if let Some(device) = device.as_ref().filter(|_| results.device != Device::Cpu) {
            text += &format!("{who} ran on {device}.\n");
        }
    }
    if let Some(total) = results.weights_and_kv_bytes {
        text += &format!("Weights and KV cache take {}.\n", mib(total));
    }
    if let Some(rate) = results.read_rate {
        let (best, how) = (mib(rate.bytes_per_second as u64), if rate.direct { "direct" } else { "buffered" });
        text +=
            &format!("The disk reads {best}/s ({how}, {} requests of {} KiB).\n", rate.depth, rate.request_bytes >> 10);
    }
    if results.pages.contains(&Pages::Idle) && !results.returns.is_empty() {
        text +=
            &format!("Samples with idle pages come {} after the memory was given back.\n", time(results.idle_seconds));
    }
    text
}

fn returns(results: &Results) -> String {
    let bytes = |bytes: Option<u64>| bytes.filter(|&bytes| bytes > 0).map(mib).unwrap_or_default();
    let seconds = |seconds: Option<f64>| seconds.map(time).unwrap_or_default();
    let row = |row: &Row| {
        [
            row.way.to_string(),
            if row.pages == Pages::AsIs { String::new() } else { args::name(row.pages) },
            format!("{}%", row.kept_percent),
            row.first_token.time(),
            seconds(row.paged.map(|paged| paged.predicted)),
            seconds(row.floor),
            seconds(row.paged.map(|paged| paged.stalled)),
            bytes(Some(row.memory_bytes)),
            bytes(row.paged.map(|paged| paged.compressed_bytes)),
            bytes(row.paged.map(|paged| paged.device_bytes)),
            bytes(Some(row.read_bytes)),
        ]
    };
    let header = [
        "method",
        "pages",
        "kept",
        "first token",
        "predicted",
        "floor",
        "stalled",
        "memory",
        "compressed",
        "on device",
        "read",
    ];
    table(header, results.returns.iter().map(row))
}

fn gains(results: &Results) -> String {
    let row = |(pages, codec): (Pages, Codec)| {
        let gains: Vec<_> =
            (0..100).filter_map(|kept| Some((kept, over_partial(results, pages, codec, kept)?))).collect();
        let each: Vec<_> = gains.iter().map(|(kept, gain)| format!("{gain:.2}x at {kept}%")).collect();
        let mean = geometric_mean(&gains.iter().map(|gain| gain.1).collect::<Vec<_>>());
        (!gains.is_empty()).then(|| [format!("{codec:?}{}", pages.suffix()), each.join(", "), format!("{mean:.2}x")])
    };
    let cases =
        results.pages.iter().flat_map(|&pages| [Codec::Exact, Codec::Q8, Codec::Q4].map(|codec| (pages, codec)));
    table(["KV", "ours against itself as partial offload", "geometric mean"], cases.filter_map(row))
}

fn stock_best(results: &Results) -> String {
    let row = |row: &Row| [format!("{}{}", row.way, row.pages.suffix()), row.first_token.time()];
    let rows = results.pages.iter().filter_map(|&pages| results.stock_best(pages));
    table(["stock's best way back", "first token"], rows.map(row))
}

fn others(results: &Results) -> String {
    let mut rows = Vec::new();
    if let Some(times) = &results.prefetch {
        rows.push(("first token after prefetch has finished", times.prefetched.time()));
        rows.push(("the same question again, with nothing evicted", times.resident.time()));
    }
    if let Some(evict) = &results.evict {
        let memory = format!("{} and {}", mib(evict.memory_before_bytes), mib(evict.memory_after_bytes));
        rows.push((
            "stock's save and sync",
            format!("{} for {}", evict.stock_save.time(), mib(evict.stock_file_bytes)),
        ));
        rows.push((
            "evict_to(0) with write-behind off, which does not sync",
            format!("{} for {}", evict.evict_unwritten.time(), mib(evict.unwritten_bytes)),
        ));
        rows.push(("evict_to(0) once writing has caught up", evict.evict.time()));
        rows.push(("memory before and after evict_to(0)", memory));
    }
    if let Some(turn) = &results.turn {
        let save = format!("{} for {} tokens, with {} written", turn.save.time(), turn.tokens, mib(turn.written_bytes));
        rows.push(("saving a conversation after a turn", save));
    }
    table(["what", "measured"], rows.into_iter().map(|(what, measured)| [what.to_owned(), measured]))
}

fn speeds(results: &Results) -> String {
    let rows = results.speeds.iter().map(|speed| {
        [speed.phase.label().to_owned(), speed.stock.rate(), speed.ours.rate(), format!("{:.3}x", speed.ratio)]
    });
    table(["tokens/s with nothing evicted", "stock", "ours", "ours over stock, in pairs"], rows)
}

pub(super) fn plots(results: &Results) -> Vec<(&'static str, String)> {
    let device = results.device_name.as_ref().filter(|_| results.device != Device::Cpu).unwrap_or(&results.processor);
    let (Results { model, context, question, .. }, pages) = (results, results.main_pages().suffix());
    let subtitle = format!("{model}, {context} tokens, a question of {question}{pages}. {device}");
    let mut plots = Vec::new();
    if !results.returns.is_empty() {
        plots.push(("return", plot::plot(&subtitle, &series(results))));
    }
    if let Some(one) = &results.timeline {
        let title = format!("One return with {}% kept: {}", one.kept_percent, one.label);
        plots.push(("timeline", timeline::plot(&title, &subtitle, &one.spans)));
    }
    plots
}

/// The sweeps, and each of stock's methods at its best setting.
fn series(results: &Results) -> Vec<Series> {
    let point = |row: &Row| (row.kept_percent, row.first_token);
    let (mut series, pages) = (Vec::new(), results.main_pages());
    for method in [Method::Ours, Method::Partial, Method::Serial] {
        let rows: Vec<_> = results.rows(pages).filter(|row| row.way.method == method).collect();
        for sweep in rows.chunk_by(|a, b| a.way == b.way) {
            let points = sweep.iter().copied().map(point).collect();
            series.push(Series { label: sweep[0].way.to_string(), points, floor: false });
            let floor = sweep.iter().map(|row| Some((row.kept_percent, Summary::of([row.floor?]))));
            if let Some(points) = floor.collect() {
                series.push(Series { label: "its floor".to_owned(), points, floor: true });
            }
        }
    }
    let best = |method| results.best(pages, |row| row.way.method == method);
    for row in [results.stock_best(pages), best(Method::OsPaging), best(Method::Resident)].into_iter().flatten() {
        series.push(Series { label: row.way.to_string(), points: vec![point(row)], floor: false });
    }
    series
}
