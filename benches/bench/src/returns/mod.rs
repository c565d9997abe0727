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
use crate::worker::Worker;
use crate::workload::Workload;

pub(crate) fn run(common: &Common, args: &Returns) -> Result<()> {
    let plan = Plan::new(args, common.repeats)?;
    let progress = Progress::new(plan.jobs.len())?;
    if plan.device.kind().is_llama_gpu() {
        // A missing plug-in should not have to wait for a model and its prefill.
        Worker::probe(&plan.device)?;
    }
    let workload = Workload::new(common, if plan.device.kind() == Device::Cpu { 8192 } else { 32768 }, &progress)?;

    let mut bench = Bench::new(&plan, &workload, &progress)?;
    let rivals = plan.jobs.iter().filter_map(Job::rival).count();
    let together = rivals > 1 && bench.has_room_for(rivals)?;
    for jobs in plan.jobs.chunk_by(|a, b| together && a.rival().is_some() && b.rival().is_some()) {
        let job = jobs.iter().map(Job::to_string).collect::<Vec<_>>().join(", ");
        progress.say(&job);
        let known = bench.results.returns.len();
        match jobs[0] {
            Job::Resident(attention) => bench.resident(attention),
            Job::Reload { attention, mmap } => bench.reload(attention, mmap),
            Job::OsPaging(attention) => bench.os_paging(attention),
            Job::Sweep(sweep) if jobs.len() == 1 => bench.sweep(&[sweep]),
            Job::Sweep(_) => bench.sweep(&jobs.iter().filter_map(Job::rival).collect::<Vec<_>>()),
            Job::Resume => bench.resume(),
            Job::Prefetch => bench.prefetch(),
            Job::Evict => bench.evict(),
            Job::Speed => bench.speed(),
        }
        .map_err(|error| error.context(format!("cannot measure {job}")))?;
        for row in &bench.results.returns[known..] {
            progress.log(&format!("  {}, {}% kept: {}", row.label(), row.kept_percent, row.first_token.time()));
        }
        jobs.iter().for_each(|_| progress.advance());
    }
    let mut results = bench.finish()?;
    drop(progress);

    results.targets = targets::targets(&results);
    report::publish(common, "return", present::tables(&results), &results, present::plots(&results))
}
