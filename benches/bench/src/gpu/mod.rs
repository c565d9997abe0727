//! `llama-paging bench gpu`: the targets for one of llama.cpp's GPU back ends.

mod logits;
mod memory;
mod pair;
mod plan;
mod present;
mod reload;
mod results;
mod returns;
mod speed;
mod targets;
mod timeline;

use anyhow::{Context, Result, ensure};
use llama_paging_harness::interrupt;

use self::pair::{Pair, QUESTION};
use self::plan::Job;
use self::results::{Case, Results};
use crate::args::{self, Common, Device, DeviceArgs, Gpu, GpuPart};
use crate::os;
use crate::os::read_rate::ReadRate;
use crate::report::{self, Progress};
use crate::worker::Worker;

pub(crate) fn run(common: &Common, args: &Gpu) -> Result<()> {
    let mut flags = args.device.clone();
    let kind = *flags.device.get_or_insert(Device::Gpu);
    ensure!(kind.is_llama_gpu(), "bench gpu is for llama.cpp's GPU back ends; plain bench measures the CPU and OpenCL");
    ensure!(flags.gpu_layers != Some(0), "-ngl 0 leaves nothing on the device to measure");
    let probed = Worker::probe(&flags)?;
    let results = Results {
        device: probed.device,
        backend: probed.backend.context("the device is not a GPU")?,
        flags: flags.clone(),
        processor: os::processor(),
        repeats: common.repeats,
        question: QUESTION,
        ..Results::default()
    };

    let jobs = plan::jobs(common, &args.parts);
    let progress = Progress::new(jobs.iter().map(|job| job.parts.len()).sum())?;
    progress.show(&format!("running on {}", results.device));
    let mut run = Run { device: &flags, shows_timelines: args.timeline, progress, read_rate: None, results };
    for job in jobs.iter().take_while(|_| interrupt::check().is_ok()) {
        match run.measure(job) {
            // The other jobs would fail in the same way, and there is nothing to report yet.
            Err(error) if run.results.cases.is_empty() => return Err(error),
            Err(error) => run.fail(&error),
            Ok(()) => {}
        }
    }
    let Run { progress, mut results, .. } = run;
    drop(progress);

    results.targets = targets::targets(&results);
    let (names, plots): (Vec<_>, Vec<_>) = present::plots(&results).into_iter().unzip();
    let plots = names.iter().map(String::as_str).zip(plots).filter(|_| args.timeline).collect();
    report::publish(common, "gpu", present::tables(&results, args.timeline), &results, plots)?;
    interrupt::check()?;
    ensure!(results.failures.is_empty(), "{} of the measurements failed", results.failures.len());
    Ok(())
}

struct Run<'a> {
    device: &'a DeviceArgs,
    shows_timelines: bool,
    progress: Progress,
    read_rate: Option<ReadRate>,
    results: Results,
}

impl Run<'_> {
    /// Runs a job's parts. One that fails is recorded, and the next gets new workers.
    fn measure(&mut self, job: &Job) -> Result<()> {
        let workload = job.workload(&self.progress)?;
        let mut pair = Pair::new(&workload, job, self.device);
        let (model, context) = (workload.name.clone(), workload.context);
        let mut case = Case { model, context, has_ram_target: job.has_ram_target(), ..Case::default() };
        for &part in job.parts.iter().take_while(|_| interrupt::check().is_ok()) {
            let what = format!("{}: {}", case.label(), args::name(part));
            self.progress.say(&what);
            let measured = match part {
                GpuPart::Speed => speed::measure(&mut pair, &mut case),
                GpuPart::Logits => logits::measure(&mut pair, &mut case),
                GpuPart::Reload => reload::measure(&mut pair, &mut case),
                GpuPart::Ram => returns::from_ram(&mut pair, &mut case),
                GpuPart::Flash => returns::from_flash(&mut pair, &mut case, &mut self.read_rate),
                GpuPart::Memory => memory::measure(&mut pair, &mut case),
            };
            self.show(&case, part);
            if let Err(error) = measured {
                self.fail(&error.context(what));
                pair.close();
            }
            self.progress.advance();
        }
        self.results.cases.push(case);
        Ok(())
    }

    /// Prints a part's figures at once, so that a run that is cut short still has them.
    fn show(&self, case: &Case, part: GpuPart) {
        let mut lines = present::lines(case, part);
        if self.shows_timelines {
            lines.extend(present::timeline_lines(case, part));
        }
        lines.iter().for_each(|line| self.progress.show(&format!("  {line}")));
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.progress.show(&format!("FAILED: {error:#}"));
        self.results.failures.push(format!("{error:#}"));
    }
}
