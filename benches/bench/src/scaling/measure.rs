//! Runs one case: stock and each pager have a process, and take turns.

use anyhow::Result;
use llama_paging_harness::summary::{Summary, median};
use serde::Serialize;

use super::plan::{Action, BLOCK_CELLS, Case, Contender, Series};
use crate::args::{Attention, Device};
use crate::os::clock::Timing;
use crate::os::memory;
use crate::worker::{Evicted, Held, Loading, Paging, Request, Setup, Stepped, Worker};
use crate::workload::Workload;

/// Each turn starts with this many untimed decodes, since the other processes have just had the CPU's caches.
const WARM_UP: u32 = 1;

#[derive(Debug, Serialize)]
pub(super) struct Row {
    pub size: u32,
    pub contender: Contender,
    pub budget_bytes: Option<u64>,
    /// A turn gives one sample: the median of its decodes, or the time of its clearing.
    pub seconds: Summary,
    /// The median over the turns of the difference from stock.
    pub added_seconds: f64,
    /// The same for the calling thread's time on a core.
    pub added_cpu_seconds: f64,
    /// The most that the process held during the turns. It is `None` where the kernel cannot restart that count.
    pub peak_bytes: Option<u64>,
    /// The mean for a decode, or for a turn of filling and clearing, by the pager's account.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// The number of decodes whose logits were not stock's.
    pub wrong_logits: usize,
}

/// Returns a row for stock, and one for each of the series' contenders.
pub(super) fn measure(workload: &Workload, series: &Series, case: Case, turns: u16) -> Result<Vec<Row>> {
    let actions = match series.action {
        Action::Decode { steps, .. } => u32::from(turns) * (WARM_UP + steps),
        Action::Clear(_) => turns.into(),
    };
    // One more cell holds the token that every sequence starts with.
    let cells = case.cells.max(actions + 1).next_multiple_of(BLOCK_CELLS);
    let stock = Setup {
        cells: cells * case.sequences,
        sequences: case.sequences,
        // Compute buffers for batches that never run would hide the memory that is of interest.
        max_batch: Some(case.sequences.max(32)),
        // A mapped model would count as the memory of whichever process touched it.
        loading: Loading { mmap: false, ..Loading::default() },
        ..workload.setup(Device::Cpu, Attention::Flash, None)
    };
    let contenders = [Contender::Stock].iter().chain(series.contenders);
    let mut runs = contenders
        .map(|&contender| Run::start(contender, &stock, series.action, workload.model_bytes()?))
        .collect::<Result<Vec<_>>>()?;
    for _ in 0..turns {
        runs.iter_mut().try_for_each(|run| run.turn(series.action))?;
    }

    let (stock_samples, stock_logits) = (runs[0].samples.clone(), runs[0].logits.clone());
    let row = |run: &mut Run| {
        let held: Held = run.worker.call(&Request::Stats)?;
        let pairs = || run.samples.iter().zip(&stock_samples);
        Ok(Row {
            size: case.size,
            contender: run.contender,
            budget_bytes: run.budget,
            seconds: Summary::of(run.samples.iter().map(|sample| sample.seconds)),
            added_seconds: median(pairs().map(|(own, stock)| own.seconds - stock.seconds)),
            added_cpu_seconds: median(pairs().map(|(own, stock)| own.cpu_seconds - stock.cpu_seconds)),
            peak_bytes: memory::peak_bytes(run.worker.pid()).filter(|_| run.peak_was_reset),
            read_bytes: (held.read - run.before.read) / u64::from(actions),
            written_bytes: (held.written - run.before.written) / u64::from(actions),
            wrong_logits: run.logits.iter().zip(&stock_logits).filter(|(own, stock)| own != stock).count(),
        })
    };
    runs.iter_mut().map(row).collect()
}

/// One contender's process, and its samples so far.
struct Run {
    contender: Contender,
    worker: Worker,
    sequences: u32,
    budget: Option<u64>,
    /// The pager's account before the first turn.
    before: Held,
    peak_was_reset: bool,
    samples: Vec<Timing>,
    logits: Vec<u64>,
}

impl Run {
    fn start(contender: Contender, stock: &Setup, action: Action, weight_bytes: u64) -> Result<Self> {
        let mut worker = Worker::spawn(None)?;
        worker.open(&Setup { paging: (contender != Contender::Stock).then(Paging::default), ..stock.clone() })?;
        if let Action::Decode { .. } = action {
            // A sequence has KV or recurrent state only after its first token.
            worker.call::<Stepped>(&Request::Step { sequences: stock.sequences })?;
        }
        let held: Held = worker.call(&Request::Settle)?;
        let budget = match contender {
            Contender::Roomy => Some(2 * held.working_set),
            Contender::Tight => Some(held.working_set.saturating_sub(weight_bytes / 2)),
            Contender::Streaming => Some(weight_bytes / 2),
            Contender::Stock | Contender::Idle | Contender::HalfEvicted | Contender::Evicted => None,
        };
        let budget = budget.map(|budget| budget.max(held.least_budget));
        if let Some(budget) = budget {
            worker.call::<()>(&Request::Budget(budget))?;
        }
        let before = worker.call(&Request::Stats)?;
        let peak_was_reset = memory::reset_peak(worker.pid()).is_ok();
        let sequences = stock.sequences;
        Ok(Self {
            contender,
            worker,
            sequences,
            budget,
            before,
            peak_was_reset,
            samples: Vec::new(),
            logits: Vec::new(),
        })
    }

    fn turn(&mut self, action: Action) -> Result<()> {
        let sample = match action {
            Action::Decode { steps, all_sequences } => {
                let sequences = if all_sequences { self.sequences } else { 1 };
                let times = (0..WARM_UP + steps).map(|_| self.step(sequences)).collect::<Result<Vec<_>>>()?;
                let timed = || times.iter().skip(WARM_UP as usize);
                Timing {
                    seconds: median(timed().map(|time| time.seconds)),
                    cpu_seconds: median(timed().map(|time| time.cpu_seconds)),
                }
            }
            Action::Clear(clear) => {
                self.step(self.sequences)?;
                if self.contender == Contender::Evicted {
                    self.worker.call::<Evicted>(&Request::Evict(0))?;
                }
                self.worker.call(&Request::Clear(clear))?
            }
        };
        self.samples.push(sample);
        Ok(())
    }

    fn step(&mut self, sequences: u32) -> Result<Timing> {
        if self.contender == Contender::HalfEvicted {
            self.worker.call::<Evicted>(&Request::Evict(self.before.working_set / 2))?;
        }
        let stepped: Stepped = self.worker.call(&Request::Step { sequences })?;
        self.logits.push(stepped.logits);
        Ok(stepped.timing)
    }
}
