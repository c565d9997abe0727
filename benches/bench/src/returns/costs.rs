//! What paging costs apart from a return: saving, prefetching, evicting, and speed with nothing evicted.

use std::fs;

use anyhow::Result;
use llama_paging_harness::summary::{Summary, median, median_bytes};

use super::bench::Bench;
use super::results::{Evict, Phase, Prefetch, Speed, Turn};
use crate::args::{Attention, Device, Pages};
use crate::worker::{Decoded, Evicted, Held, Paging, Request, Worker};
use crate::workload::SPARE_CELLS;

/// Comparisons to within a few percent take this many times the samples.
const FINE: u16 = 5;

const TURN_TOKENS: u32 = 50;

impl Bench<'_> {
    /// Adds turns to the saved conversation, so it comes after the samples that resume it.
    pub fn save_turns(&mut self) -> Result<()> {
        let setup = self.saved_conversation()?;
        let mut worker = self.start(&setup)?;
        worker.call::<f64>(&Request::Resume)?;
        let (mut times, mut most) = (Vec::new(), 0);
        for _ in 0..u32::from(self.plan.repeats).min(SPARE_CELLS / TURN_TOKENS) {
            let before = written_bytes(&mut worker)?;
            worker.call::<Decoded>(&Request::Decode { tokens: TURN_TOKENS, batch: TURN_TOKENS, keep: true })?;
            times.push(worker.call(&Request::Commit)?);
            most = most.max(written_bytes(&mut worker)? - before);
        }
        let stock_file_bytes = self.workload.state(setup.attention, self.progress)?.metadata()?.len();
        self.results.turn =
            Some(Turn { tokens: TURN_TOKENS, save: Summary::of(times), written_bytes: most, stock_file_bytes });
        Ok(())
    }

    pub fn prefetch(&mut self) -> Result<()> {
        let mut worker = self.conversation(&self.setup(self.plan.attention, Some(Paging::default())))?;
        let (mut resident, mut prefetched) = (Vec::new(), Vec::new());
        for _ in 0..self.plan.repeats * FINE {
            worker.call::<Evicted>(&Request::Evict(0))?;
            worker.call::<Held>(&Request::Settle)?;
            prefetched.push(worker.call::<Decoded>(&self.question())?.seconds);
            resident.push(worker.call::<Decoded>(&self.question())?.seconds);
        }
        self.results.prefetch = Some(Prefetch { resident: Summary::of(resident), prefetched: Summary::of(prefetched) });
        Ok(())
    }

    pub fn evict(&mut self) -> Result<()> {
        let mut reservoir = self.reservoir()?;
        let is_warm = self.plan.pages.contains(&Pages::Warm);
        let mut prepare = || if is_warm { reservoir.warm() } else { Ok(()) };
        let file = self.workload.scratch("saved.state");
        let (mut saves, mut stock_file_bytes) = (Vec::new(), 0);
        let (mut evictions, mut unwritten_bytes) = (Vec::new(), Vec::new());
        let unwritten = self.setup(Attention::Flash, Some(Paging { no_write_behind: true, ..Paging::default() }));
        let mut stock = self.conversation(&self.setup(Attention::Flash, None))?;
        for _ in 0..self.plan.repeats {
            prepare()?;
            saves.push(stock.call(&Request::Save(file.clone()))?);
            stock_file_bytes = file.metadata()?.len();
            fs::remove_file(&file)?;

            // A block is written only once, so each sample needs a new pager.
            let mut worker = self.conversation(&unwritten)?;
            let before = written_bytes(&mut worker)?;
            prepare()?;
            evictions.push(worker.call::<Evicted>(&Request::Evict(0))?.seconds);
            unwritten_bytes.push(written_bytes(&mut worker)? - before);
        }
        drop(stock);

        let mut worker = self.conversation(&self.setup(Attention::Flash, Some(Paging::default())))?;
        worker.call::<Held>(&Request::Settle)?;
        let memory_before_bytes = worker.charged_bytes()?;
        let samples = self.repeat(|bench| bench.evict_and_ask(&mut worker, 0, || Ok(())))?;
        let before = written_bytes(&mut worker)?;
        worker.call::<Evicted>(&Request::Evict(0))?;
        worker.call::<Decoded>(&self.question())?;
        worker.call::<Evicted>(&Request::Evict(0))?;
        self.results.evict = Some(Evict {
            stock_save: Summary::of(saves),
            stock_file_bytes,
            evict_unwritten: Summary::of(evictions),
            unwritten_bytes: median_bytes(unwritten_bytes),
            evict: Summary::of(samples.iter().filter_map(|sample| Some(sample.paged?.evicting))),
            memory_before_bytes,
            memory_after_bytes: median_bytes(samples.iter().map(|sample| sample.memory_bytes)),
            rewritten_bytes: written_bytes(&mut worker)? - before,
        });
        Ok(())
    }

    /// Stock and the pager take turns, each in its own process.
    pub fn speed(&mut self) -> Result<()> {
        let state = self.workload.state(Attention::Flash, self.progress)?;
        let mut workers = [
            self.start(&self.setup(Attention::Flash, None))?,
            self.start(&self.setup(Attention::Flash, Some(Paging::default())))?,
        ];
        let (prompt, reply) = if self.plan.device.kind() == Device::Cpu { (64, 4) } else { (512, 32) };
        for (phase, tokens, batch) in
            [(Phase::Prefill, prompt, prompt), (Phase::Decode, 2 * reply, 1), (Phase::DecodeInContext, reply, 1)]
        {
            let request = Request::Decode { tokens, batch, keep: false };
            for worker in &mut workers {
                if phase == Phase::DecodeInContext {
                    worker.call::<f64>(&Request::Load(state.clone()))?;
                }
                worker.call::<Decoded>(&request)?;
                worker.call::<Held>(&Request::Settle)?;
            }
            let mut rates = [Vec::new(), Vec::new()];
            for round in 0..usize::from(self.plan.repeats * FINE) {
                for side in [round % 2, 1 - round % 2] {
                    rates[side].push(f64::from(tokens) / workers[side].call::<Decoded>(&request)?.seconds);
                }
            }
            let ratio = median(rates[0].iter().zip(&rates[1]).map(|(stock, ours)| ours / stock));
            let [stock, ours] = rates.map(Summary::of);
            self.results.speeds.push(Speed { phase, stock, ours, ratio });
        }
        Ok(())
    }
}

/// The larger of the system's count and the pager's.
fn written_bytes(worker: &mut Worker) -> Result<u64> {
    Ok(worker.call::<Held>(&Request::Stats)?.written.max(worker.traffic().unwrap_or_default().written))
}
