//! Models that do not fit: the peak, the speed, and the bytes read.

use anyhow::Result;
use llama_paging_harness::summary::Summary;
use serde::Serialize;

use super::start_in;
use crate::args::{Attention, Device};
use crate::os::cgroup::Cgroup;
use crate::os::{files, memory};
use crate::report::Progress;
use crate::worker::{Decoded, Evicted, Held, Paging, Request, Routed, Setup, Worker};
use crate::workload::Workload;

#[derive(Debug, Serialize)]
pub(super) struct Peak {
    pub budget_bytes: u64,
    /// From before the model was loaded, by the kernel's own high-water mark.
    pub peak_bytes: u64,
    pub fixed_bytes: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Streaming {
    pub limit_bytes: u64,
    pub budget_bytes: u64,
    pub stock: Pace,
    pub ours: Pace,
}

#[derive(Debug, Serialize)]
pub(super) struct Pace {
    pub tokens_per_second: Summary,
    pub read_bytes_per_token: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Experts {
    pub model: String,
    pub budget_bytes: u64,
    /// Means for a token.
    #[serde(flatten)]
    pub routed: Routed,
}

fn paged(setup: &Setup, budget: Option<u64>) -> Setup {
    Setup { paging: Some(Paging { budget, ..Paging::default() }), ..setup.clone() }
}

fn tokens(tokens: u32, batch: u32) -> Request {
    Request::Decode { tokens, batch, keep: true }
}

/// What the cgroup is charged for beyond the pager's share, once that has been given back.
fn fixed_bytes(cgroup: &Cgroup, worker: &mut Worker) -> Result<u64> {
    worker.call::<Evicted>(&Request::Evict(0))?;
    Ok(cgroup.usage()?.saturating_sub(worker.call::<Held>(&Request::Stats)?.resident))
}

/// Loads, prefills and generates with a budget of half the working set, and no limit to help.
pub(super) fn peak(workload: &Workload, progress: &Progress) -> Result<Peak> {
    let state = workload.state(Attention::Flash, progress)?;
    progress.say("the peak under a budget");
    let budget_bytes = (workload.model_bytes()? + state.metadata()?.len()) / 2;
    // The state file is the benchmark's own means of filling the context. Read here, it is charged here.
    files::make_warm(&state)?;
    let cgroup = Cgroup::create()?;
    let mut worker =
        start_in(&cgroup, &paged(&workload.setup(Device::Cpu, Attention::Flash, None), Some(budget_bytes)))?;
    worker.call::<f64>(&Request::Load(state))?;
    worker.call::<Decoded>(&tokens(128, 128))?;
    worker.call::<Decoded>(&tokens(4, 1))?;
    let fixed_bytes = fixed_bytes(&cgroup, &mut worker)?;
    Ok(Peak { budget_bytes, peak_bytes: cgroup.peak()?, fixed_bytes })
}

/// Generates from an empty context under a limit of half the model plus stock's anonymous memory.
pub(super) fn streaming(workload: &Workload, repeats: u16, progress: &Progress) -> Result<Streaming> {
    progress.say("tokens a second with memory for half the model");
    let stock = Setup { cells: 2 + 4 * u32::from(repeats), ..workload.setup(Device::Cpu, Attention::Flash, None) };
    let unlimited = |setup: &Setup, ask: fn(&Cgroup, &mut Worker) -> Result<u64>| {
        let cgroup = Cgroup::create()?;
        let mut worker = start_in(&cgroup, setup)?;
        worker.call::<Decoded>(&tokens(2, 1))?;
        ask(&cgroup, &mut worker)
    };
    let anonymous = unlimited(&stock, |_, worker| memory::anonymous_bytes(worker.pid()))?;
    let limit_bytes = workload.model_bytes()? / 2 + anonymous;
    // The margin is the overshoot that a budget is allowed.
    let budget_bytes = limit_bytes.saturating_sub(unlimited(&paged(&stock, None), fixed_bytes)?) * 100 / 105;

    let pace = |setup: &Setup| {
        let cgroup = Cgroup::create()?;
        cgroup.limit(limit_bytes, 0)?;
        let mut worker = start_in(&cgroup, setup)?;
        worker.call::<Decoded>(&tokens(2, 1))?;
        let before = worker.traffic().unwrap_or_default().read;
        let rates = (0..repeats).map(|_| Ok(4.0 / worker.call::<Decoded>(&tokens(4, 1))?.seconds));
        let tokens_per_second = Summary::of(rates.collect::<Result<Vec<_>>>()?);
        let read = worker.traffic().unwrap_or_default().read - before;
        anyhow::Ok(Pace { tokens_per_second, read_bytes_per_token: read / (4 * u64::from(repeats)) })
    };
    Ok(Streaming { limit_bytes, budget_bytes, stock: pace(&stock)?, ours: pace(&paged(&stock, Some(budget_bytes)))? })
}

pub(super) fn experts(workload: &Workload, progress: &Progress) -> Result<Experts> {
    progress.say("a mixture of experts with memory for a quarter of it");
    let budget_bytes = workload.model_bytes()? / 4;
    let setup = paged(&workload.setup(Device::Cpu, Attention::Flash, None), Some(budget_bytes));
    let routed = Worker::spawn(None)?.call(&Request::Route(setup))?;
    Ok(Experts { model: workload.name.clone(), budget_bytes, routed })
}
