//! Models that do not fit: the peak, and the bytes read.

use anyhow::Result;
use serde::Serialize;

use super::start_in;
use crate::args::{Attention, Device};
use crate::os::cgroup::Cgroup;
use crate::os::files;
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
pub(super) struct Experts {
    pub model: String,
    pub budget_bytes: u64,
    /// Means for a token.
    #[serde(flatten)]
    pub routed: Routed,
}

pub(super) fn paged(setup: &Setup, budget: Option<u64>) -> Setup {
    Setup { paging: Some(Paging { budget, ..Paging::default() }), ..setup.clone() }
}

fn tokens(tokens: u32, batch: u32) -> Request {
    Request::Decode { tokens, batch, keep: true }
}

/// What the cgroup is charged for beyond the pager's share, once that has been given back.
pub(super) fn fixed_bytes(cgroup: &Cgroup, worker: &mut Worker) -> Result<u64> {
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

pub(super) fn experts(workload: &Workload, progress: &Progress) -> Result<Experts> {
    progress.say("a mixture of experts with memory for a quarter of it");
    let budget_bytes = workload.model_bytes()? / 4;
    let setup = paged(&workload.setup(Device::Cpu, Attention::Flash, None), Some(budget_bytes));
    let routed = Worker::spawn(None)?.call(&Request::Route(setup))?;
    Ok(Experts { model: workload.name.clone(), budget_bytes, routed })
}
