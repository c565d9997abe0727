//! `llama-paging bench`: how soon the first token comes after memory was given back.

mod bench;
mod costs;
mod plan;
mod present;
mod results;
mod targets;
mod turns;

use anyhow::Result;

use self::bench::Bench;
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
    let rivals: Vec<_> = plan.jobs.iter().filter_map(Job::rival).collect();
    let together = rivals.len() > 1 && bench.has_room_for(&rivals)?;
    for job in &plan.jobs {
        let in_turns = together && job.rival().is_some();
        if in_turns && job.rival() != Some(rivals[0]) {
            continue;
        }
        let name = if in_turns { format!("{} ways back, in turns", rivals.len()) } else { job.to_string() };
        progress.say(&name);
        let known = bench.results.returns.len();
        match *job {
            Job::Resident(attention) => bench.resident(attention),
            Job::Return(_) if in_turns => bench.take_turns(&rivals),
            Job::Return(way) => bench.take_turns(&[way]),
            Job::SaveTurns => bench.save_turns(),
            Job::Prefetch => bench.prefetch(),
            Job::Evict => bench.evict(),
            Job::Speed => bench.speed(),
        }
        .map_err(|error| error.context(format!("cannot measure {name}")))?;
        for row in &bench.results.returns[known..] {
            let (pages, time) = (row.pages.suffix(), row.first_token.time());
            progress.log(&format!("  {}, {}% kept{pages}: {time}", row.way, row.kept_percent));
        }
        (0..if in_turns { rivals.len() } else { 1 }).for_each(|_| progress.advance());
    }
    let mut results = bench.finish()?;
    drop(progress);

    results.targets = targets::targets(&results);
    report::publish(common, "return", present::tables(&results), &results, present::plots(&results))
}
