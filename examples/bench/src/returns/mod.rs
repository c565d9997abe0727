//! `llama-paging bench`: how soon the first token comes after memory was given back.

mod measure;
mod plan;
mod present;
mod results;
mod targets;

use anyhow::Result;

use self::measure::Bench;
use self::plan::{Job, Plan};
use crate::args::{Common, Device, Returns};
use crate::report::{self, Progress};
use crate::workload::Workload;

pub(crate) fn run(common: &Common, args: &Returns) -> Result<()> {
    let plan = Plan::new(args, common.repeats)?;
    let progress = Progress::new(plan.jobs.len())?;
    let workload = Workload::new(common, if plan.device == Device::Cpu { 8192 } else { 32768 }, &progress)?;

    let mut bench = Bench::new(&plan, &workload, &progress)?;
    for job in &plan.jobs {
        progress.say(job.to_string());
        let known = bench.results.returns.len();
        match *job {
            Job::Resident(attention) => bench.resident(attention),
            Job::Reload { attention, mmap } => bench.reload(attention, mmap),
            Job::OsPaging(attention) => bench.os_paging(attention),
            Job::Sweep { method, attention, codec } => bench.sweep(method, attention, codec),
            Job::Resume => bench.resume(),
            Job::Prefetch => bench.prefetch(),
            Job::Evict => bench.evict(),
            Job::Speed => bench.speed(),
        }
        .map_err(|error| error.context(format!("cannot measure {job}")))?;
        for row in &bench.results.returns[known..] {
            progress.log(&format!("  {:>3}% kept: {}", row.kept_percent, row.first_token.time()));
        }
        progress.advance();
    }
    let mut results = bench.finish()?;
    drop(progress);

    results.targets = targets::targets(&results);
    report::publish(common, "return", present::tables(&results), &results, present::plots(&results))
}
