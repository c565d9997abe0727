//! Results as lines while the run goes on, and as tables at its end.

use llama_paging_harness::summary::{mib, time};
use llama_paging_harness::table::table;

use super::results::{Case, Reload, Results, Return};
use super::timeline;
use crate::args::GpuPart;
use crate::report::target::targets_table;
use crate::report::timeline::plot;
use crate::worker::LoadMode;

const SPEED: [&str; 6] = ["tokens/s", "stock", "ours", "ours over stock, in pairs", "overall", "logits"];
const MEMORY: [&str; 6] =
    ["buffers", "given back", "share", "stays: driver's context", "stays: pools and the rest", "listed as unpaged"];
const RETURN: [&str; 10] = [
    "way back",
    "first token",
    "against stock",
    "over reading",
    "evicting",
    "predicted",
    "stalled",
    "kept in RAM",
    "read",
    "logits",
];
const CHECK: [&str; 3] = ["after", "on the device", "logits"];

pub(super) fn tables(results: &Results, with_timelines: bool) -> String {
    let Results { device, processor, repeats, question, .. } = results;
    let mut text = format!("Stock and the pager ran on {device}. The host has {processor}.\n");
    let settings = [
        results.flags.gpu_layers.map(|layers| format!("At most {layers} layers were on the device.\n")),
        results
            .flags
            .device_budget
            .map(|_| "The pager had a device budget, so only its logits have a target.\n".into()),
        results.flags.unified_memory.then(|| "The pager was asked to use unified memory.\n".into()),
    ];
    text.extend(settings.into_iter().flatten());
    text += &format!("A question of {question} tokens, {repeats} repeats. Medians, with the lowest and highest.\n");
    for case in &results.cases {
        text += &format!("\n## {}\n", case.label());
        text += &table(SPEED, speeds(case));
        text += &table(MEMORY, memory(case));
        text +=
            &table(RETURN, from_ram(case).into_iter().chain(from_flash(case)).chain(floor(case)).chain(reloads(case)));
        text += &table(CHECK, checks(case));
        for (way, sample) in returns(case).filter(|_| with_timelines) {
            text += &format!(
                "\nThe last return from {way}:\n{}",
                table(timeline::HEADER, timeline::rows(&sample.timeline))
            );
        }
        text.extend(case.notes.iter().map(|note| format!("\nNote: {note}.\n")));
    }
    text += &format!("\n## Targets for {}, each in its worst case\n", results.backend);
    text += &targets_table(&results.targets);
    text.extend(results.failures.iter().map(|failure| format!("\nFAILED, and so not counted above: {failure}\n")));
    text
}

/// What one part has found, as the rows of its table.
pub(super) fn lines(case: &Case, part: GpuPart) -> Vec<String> {
    match part {
        GpuPart::Speed => in_words(SPEED, speeds(case)),
        GpuPart::Memory => in_words(MEMORY, memory(case)),
        GpuPart::Ram => in_words(RETURN, from_ram(case)),
        GpuPart::Flash => in_words(RETURN, from_flash(case).into_iter().chain(floor(case))),
        GpuPart::Reload => in_words(RETURN, reloads(case)),
        GpuPart::Logits => in_words(CHECK, checks(case)),
    }
}

/// Where the time went in the last return of one part, if it has returns.
pub(super) fn timeline_lines(case: &Case, part: GpuPart) -> Vec<String> {
    let sample = match part {
        GpuPart::Ram => case.ram.as_ref(),
        GpuPart::Flash => case.flash.as_ref(),
        _ => None,
    };
    sample.map(|sample| in_words(timeline::HEADER, timeline::rows(&sample.timeline))).unwrap_or_default()
}

/// The name and the plot of each timeline.
pub(super) fn plots(results: &Results) -> Vec<(String, String)> {
    let mut plots = Vec::new();
    for (index, case) in results.cases.iter().enumerate() {
        for (way, sample) in returns(case) {
            let (title, subtitle) = (format!("One return from {way}"), format!("{}; {}", case.label(), results.device));
            plots
                .push((format!("gpu-{}-{}", index + 1, way.to_lowercase()), plot(&title, &subtitle, &sample.timeline)));
        }
    }
    plots
}

fn returns(case: &Case) -> impl Iterator<Item = (&str, &Return)> {
    [("RAM", &case.ram), ("flash", &case.flash)].into_iter().filter_map(|(way, sample)| Some((way, sample.as_ref()?)))
}

fn in_words<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let line = |row: [String; N]| {
        let cells = header.iter().zip(row).filter(|(_, cell)| !cell.is_empty());
        cells.map(|(name, cell)| format!("{name} {cell}")).collect::<Vec<_>>().join("; ")
    };
    rows.into_iter().map(line).collect()
}

fn speeds(case: &Case) -> impl Iterator<Item = [String; 6]> {
    case.speeds.iter().map(|speed| {
        let ratio = format!("{:.3}x ({:.3} to {:.3})", speed.ratio.median, speed.ratio.min, speed.ratio.max);
        let overall = format!("{:.3}x", speed.overall_ratio);
        [speed.phase.to_owned(), speed.stock.rate(), speed.ours.rate(), ratio, overall, logits(speed.same_logits)]
    })
}

fn memory(case: &Case) -> Option<[String; 6]> {
    let memory = case.memory?;
    Some([
        mib(memory.buffer_bytes),
        mib(memory.freed_bytes()),
        format!("{:.1}%", memory.share() * 100.0),
        mib(memory.driver_idle_bytes),
        mib(memory.driver_after_bytes.saturating_sub(memory.driver_idle_bytes)),
        mib(memory.unpaged_bytes),
    ])
}

fn from_ram(case: &Case) -> Option<[String; 10]> {
    Some(ours("ours, from host RAM", case.ram.as_ref()?, None, None))
}

fn from_flash(case: &Case) -> Option<[String; 10]> {
    Some(ours("ours, from flash", case.flash.as_ref()?, case.gain(), case.over_floor()))
}

fn ours(way: &str, sample: &Return, gain: Option<f64>, over_floor: Option<f64>) -> [String; 10] {
    let ratio = |ratio: Option<f64>| ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default();
    [
        way.to_owned(),
        sample.first_token.time(),
        ratio(gain),
        ratio(over_floor),
        sample.evict.time(),
        time(sample.predicted),
        time(sample.stalled),
        mib(sample.kept_in_ram_bytes),
        mib(sample.read_bytes),
        logits(sample.same_logits),
    ]
}

fn floor(case: &Case) -> Option<[String; 10]> {
    let floor = case.floor?;
    let (rate, how) = (mib(floor.rate.bytes_per_second as u64), if floor.rate.direct { "direct" } else { "buffered" });
    let mut row = <[String; 10]>::default();
    (row[0], row[1]) = (format!("only reading, at {rate}/s ({how})"), time(floor.seconds()));
    Some(row)
}

fn reloads(case: &Case) -> impl Iterator<Item = [String; 10]> {
    let row = |source, reload: &Reload| {
        let mode = match reload.mode {
            LoadMode::Mmap => "mmap",
            LoadMode::NoMmap => "no mmap",
            LoadMode::DirectIo => "direct I/O",
            LoadMode::ReadAhead => "read ahead",
        };
        let mut row = <[String; 10]>::default();
        (row[0], row[1]) = (format!("stock, from {source}, {mode}"), reload.first_token.time());
        row[RETURN.len() - 1] = logits(reload.same_logits);
        row
    };
    let cold = case.reloads.iter().map(move |reload| row("flash", reload));
    cold.chain(case.cached_reload.iter().map(move |reload| row("the page cache", reload)))
}

fn checks(case: &Case) -> impl Iterator<Item = [String; 3]> {
    case.checks.iter().map(|check| [check.after.to_owned(), mib(check.device_bytes), logits(check.same_logits)])
}

fn logits(same: bool) -> String {
    if same { "identical" } else { "CHANGED" }.to_owned()
}
