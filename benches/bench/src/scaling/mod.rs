//! `llama-paging bench scaling`: whether a call's cost follows the memory that it touches.

mod measure;
mod plan;
mod present;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use llama_paging_harness::inference::cores;
use serde::Serialize;

use self::measure::Row;
use crate::args::{self, Common, Cost, Scaling, Shape};
use crate::os;
use crate::report::target::Target;
use crate::report::{self, Progress};
use crate::workload::Workload;

#[derive(Debug, Serialize)]
struct Results {
    weights: String,
    processor: String,
    threads: u16,
    turns: u16,
    series: Vec<Measured>,
    targets: Vec<Target>,
}

#[derive(Debug, Serialize)]
struct Measured {
    part: Cost,
    title: String,
    /// What a row's size counts.
    quantity: &'static str,
    rows: Vec<Row>,
}

pub(crate) fn run(common: &Common, args: &Scaling) -> Result<()> {
    ensure!(
        common.model.is_none() && common.context.is_none() && common.shape != Shape::Exaone4,
        "`bench scaling` chooses its own models and contexts: it takes no --model or --context, and no --shape but tiny"
    );
    let costs = Cost::value_variants().iter().filter(|cost| args.parts.is_empty() || args.parts.contains(cost));
    let plan: Vec<_> = costs.flat_map(|&cost| plan::series(cost, common.shape == Shape::Tiny)).collect();
    let progress = Progress::new(plan.iter().map(|series| series.cases.len()).sum())?;

    let mut measured = Vec::new();
    for series in plan {
        let mut rows = Vec::new();
        for &case in &series.cases {
            let workload = Workload::generated(common, case.spec, &series.title, 1, &progress)?;
            let doing = format!("{} ({}: {})", series.title, series.quantity, case.size);
            progress.say(&doing);
            let found = measure::measure(&workload, &series, case, common.repeats);
            rows.extend(found.with_context(|| format!("cannot measure \"{doing}\""))?);
            progress.advance();
        }
        measured.push(Measured { part: series.cost, title: series.title, quantity: series.quantity, rows });
    }
    drop(progress);

    let results = Results {
        weights: args::name(common.weights.unwrap_or_default()).to_uppercase(),
        processor: os::processor(),
        threads: common.threads.unwrap_or_else(cores),
        turns: common.repeats,
        targets: present::targets(&measured),
        series: measured,
    };
    report::publish(common, "scaling", present::tables(&results), &results, Vec::new())
}
