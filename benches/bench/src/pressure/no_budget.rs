//! A model that is larger than its cgroup, under a pager that has been told nothing about it.

use anyhow::{Result, ensure};
use llama_paging_harness::process::Died;
use llama_paging_harness::summary::{Summary, mib};
use serde::Serialize;

use super::{Ending, start_in};
use crate::args::{Attention, Device};
use crate::os::cgroup::Cgroup;
use crate::report::Progress;
use crate::worker::{Decoded, Loading, Paging, Request, Setup, Worker};
use crate::workload::Workload;

const PROMPT_TOKENS: u32 = 32;
const SAMPLE_TOKENS: u32 = 4;

#[derive(Debug, Serialize)]
pub(super) struct NoBudget {
    pub model_bytes: u64,
    pub limit_bytes: u64,
    pub stock: Outcome,
    pub ours: Outcome,
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    pub ending: Option<Ending>,
    /// A process that was killed has no rate.
    pub tokens_per_second: Option<Summary>,
}

/// Loads, prefills and generates under `limit_bytes`, which is three quarters of the model if it is not given.
pub(super) fn measure(
    workload: &Workload,
    limit_bytes: Option<u64>,
    repeats: u16,
    progress: &Progress,
) -> Result<NoBudget> {
    let model_bytes = workload.model_bytes()?;
    let limit_bytes = limit_bytes.unwrap_or(model_bytes / 4 * 3);
    ensure!(limit_bytes < model_bytes, "--limit must be less than the model's {}", mib(model_bytes));
    progress.say(format!("no budget, under a limit of {}", mib(limit_bytes)));

    let cells = PROMPT_TOKENS + SAMPLE_TOKENS * u32::from(repeats);
    let repacked = Setup { cells, ..workload.setup(Device::Cpu, Attention::Flash, None) };
    let outcome = |setup: &Setup| {
        let expected = {
            let mut unlimited = Worker::spawn(None)?;
            unlimited.open(&Setup { paging: None, ..setup.clone() })?;
            generate(&mut unlimited, repeats)?
        };
        let cgroup = Cgroup::create()?;
        cgroup.limit(limit_bytes, 0)?;
        match start_in(&cgroup, setup).and_then(|mut worker| generate(&mut worker, repeats)) {
            Ok(samples) => {
                let changed = samples.iter().zip(&expected).any(|(found, expected)| found.logits != expected.logits);
                let rates = samples.iter().map(|sample| f64::from(SAMPLE_TOKENS) / sample.seconds);
                Ok(Outcome {
                    ending: changed.then_some(Ending::WrongLogits),
                    tokens_per_second: Some(Summary::of(rates)),
                })
            }
            Err(error) if error.is::<Died>() && cgroup.kills()? > 0 => {
                Ok(Outcome { ending: Some(Ending::Killed), tokens_per_second: None })
            }
            Err(error) => Err(error),
        }
    };
    let stock = Setup { loading: Loading::MAPPED, ..repacked.clone() };
    let ours = Setup { paging: Some(Paging::default()), ..repacked };
    Ok(NoBudget { model_bytes, limit_bytes, stock: outcome(&stock)?, ours: outcome(&ours)? })
}

fn generate(worker: &mut Worker, repeats: u16) -> Result<Vec<Decoded>> {
    worker.call::<Decoded>(&Request::Decode { tokens: PROMPT_TOKENS, batch: PROMPT_TOKENS, keep: true })?;
    (0..repeats).map(|_| worker.call(&Request::Decode { tokens: SAMPLE_TOKENS, batch: 1, keep: true })).collect()
}
