//! Tokens a second in a cgroup that holds only part of the model.

use anyhow::{Result, ensure};
use llama_paging_harness::summary::{Summary, median_bytes, mib};
use serde::Serialize;

use super::budget::{fixed_bytes, paged};
use super::start_in;
use crate::args::{Attention, Device};
use crate::os::cgroup::Cgroup;
use crate::os::free_pages::Reservoir;
use crate::os::memory;
use crate::os::read_rate::ReadRate;
use crate::report::Progress;
use crate::worker::{Decoded, Loading, Request, Setup, Worker};
use crate::workload::Workload;

/// These fill the page cache or the budget, and are not timed.
const FIRST_TOKENS: u32 = 4;
const TIMED_TOKENS: u32 = 16;

#[derive(Debug, Serialize)]
pub(super) struct Streaming {
    pub limit_bytes: u64,
    /// Whether the limit is the user's, and not half the model.
    pub is_limit_given: bool,
    pub budget_bytes: u64,
    pub has_experts: bool,
    pub stock: Pace,
    pub ours: Pace,
    pub read_rate: ReadRate,
    /// The tokens a second at which the disk delivers what ours reads for a token. `None` if that is nothing.
    pub flash_bound: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Pace {
    pub tokens_per_second: Summary,
    pub read_bytes_per_token: u64,
    /// Whether the logits are those of stock with no limit and the same repacking.
    pub same_logits: bool,
}

struct Sample {
    answer: Decoded,
    read_bytes: u64,
}

/// Generates from an empty context under `limit_bytes`, or else under half the model plus stock's anonymous memory.
pub(super) fn measure(
    workload: &Workload,
    limit_bytes: Option<u64>,
    repeats: u16,
    progress: &Progress,
) -> Result<Streaming> {
    let model_bytes = workload.model_bytes()?;
    ensure!(
        limit_bytes.is_none_or(|limit| limit < model_bytes),
        "--limit must be less than the model's {}",
        mib(model_bytes)
    );
    progress.say("tokens a second with memory for part of the model");
    let read_rate = ReadRate::measure(&workload.model)?;
    let repacked = Setup { cells: FIRST_TOKENS + TIMED_TOKENS, ..workload.setup(Device::Cpu, Attention::Flash, None) };
    // The system cannot reclaim repacked weights, so stock would be killed with them.
    let stock = Setup { loading: Loading::MAPPED, ..repacked.clone() };

    let unlimited = |setup: &Setup| {
        let mut worker = Worker::spawn(None)?;
        let has_experts = worker.open(setup)?.has_experts;
        let logits = generate(&mut worker, 0)?.answer.logits;
        anyhow::Ok((logits, memory::anonymous_bytes(worker.pid())?, has_experts))
    };
    let (stock_logits, anonymous_bytes, has_experts) = unlimited(&stock)?;
    let (repacked_logits, ..) = unlimited(&repacked)?;
    let (is_limit_given, limit_bytes) =
        (limit_bytes.is_some(), limit_bytes.unwrap_or(model_bytes / 2 + anonymous_bytes));
    let fixed = {
        let cgroup = Cgroup::create()?;
        let mut worker = start_in(&cgroup, &paged(&repacked, None))?;
        worker.call::<Decoded>(&tokens(FIRST_TOKENS))?;
        fixed_bytes(&cgroup, &mut worker)?
    };
    // The margin is the overshoot that a budget is allowed.
    let budget_bytes = limit_bytes.saturating_sub(fixed) * 100 / 105;
    let ours = paged(&repacked, Some(budget_bytes));

    // The two take turns. Each sample has a new process, so that neither finds the model in the other's page cache.
    let sample = |setup: &Setup| {
        let cgroup = Cgroup::create()?;
        cgroup.limit(limit_bytes, 0)?;
        let mut worker = start_in(&cgroup, setup)?;
        generate(&mut worker, limit_bytes)
    };
    let (mut our_samples, mut stock_samples) = (Vec::new(), Vec::new());
    for _ in 0..repeats {
        our_samples.push(sample(&ours)?);
        stock_samples.push(sample(&stock)?);
    }
    let (stock, ours) = (Pace::of(&stock_samples, stock_logits), Pace::of(&our_samples, repacked_logits));
    let read_rate = read_rate.measure_again(&workload.model)?;
    let flash_bound =
        (ours.read_bytes_per_token > 0).then(|| read_rate.bytes_per_second / ours.read_bytes_per_token as f64);
    Ok(Streaming { limit_bytes, is_limit_given, budget_bytes, has_experts, stock, ours, read_rate, flash_bound })
}

fn tokens(tokens: u32) -> Request {
    Request::Decode { tokens, batch: 1, keep: true }
}

/// The timed tokens find `warm_bytes` of free pages that have just been touched.
fn generate(worker: &mut Worker, warm_bytes: u64) -> Result<Sample> {
    worker.call::<Decoded>(&tokens(FIRST_TOKENS))?;
    Reservoir::new(warm_bytes).warm()?;
    let before = worker.traffic().unwrap_or_default().read;
    let answer = worker.call(&tokens(TIMED_TOKENS))?;
    Ok(Sample { answer, read_bytes: worker.traffic().unwrap_or_default().read - before })
}

impl Pace {
    fn of(samples: &[Sample], logits: u64) -> Self {
        Self {
            tokens_per_second: Summary::of(
                samples.iter().map(|sample| f64::from(TIMED_TOKENS) / sample.answer.seconds),
            ),
            read_bytes_per_token: median_bytes(samples.iter().map(|sample| sample.read_bytes))
                / u64::from(TIMED_TOKENS),
            same_logits: samples.iter().all(|sample| sample.answer.logits == logits),
        }
    }
}
