//! The measurements.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use llama_paging_harness::summary::{Summary, median, median_bytes, mib};

use super::plan::{Job, Plan, Sweep};
use super::results::{Evict, Paged, Phase, Prefetch, Results, Row, Speed, Timeline, Turn, kept_bytes};
use crate::args::{Attention, Codec, Device, Method};
use crate::os::read_rate::ReadRate;
use crate::os::{self, files, memory};
use crate::report::Progress;
use crate::worker::{Decoded, Evicted, Held, Paging, Request, Setup, Worker};
use crate::workload::{SPARE_CELLS, Workload};

/// Comparisons to within a few percent take this many times the samples.
const FINE: u16 = 5;

const TURN_TOKENS: u32 = 50;

/// One question.
struct Sample {
    answer: Decoded,
    memory_bytes: u64,
    read_bytes: u64,
    paged: Option<Paged>,
}

pub(super) struct Bench<'a> {
    plan: &'a Plan,
    workload: &'a Workload,
    progress: &'a Progress,
    pub results: Results,
}

impl<'a> Bench<'a> {
    pub fn new(plan: &'a Plan, workload: &'a Workload, progress: &'a Progress) -> Result<Self> {
        let mut results = Results {
            model: workload.name.clone(),
            conversation: workload.describe_conversation(),
            context: workload.context,
            question: plan.question,
            processor: os::processor(),
            threads: workload.threads,
            repeats: plan.repeats,
            device: plan.device.kind(),
            peer: plan.peer.is_some(),
            ..Results::default()
        };
        files::make_cold(&workload.model)?;
        if let cached @ 1.. = files::cached_bytes(&workload.model)? {
            results.notes.push(format!(
                "The system says that {} of the model stay in the page cache, as on a tmpfs or when another process \
                 has it mapped. Cold times may be too low, and memory too high.",
                mib(cached)
            ));
        }
        Ok(Self { plan, workload, progress, results })
    }

    pub fn finish(mut self) -> Result<Results> {
        self.results.read_rate =
            self.results.read_rate.map(|rate| rate.measure_again(&self.workload.model)).transpose()?;
        self.results.set_floors();
        Ok(self.results)
    }

    pub fn resident(&mut self, attention: Attention) -> Result<()> {
        let mut worker = self.conversation(attention, None)?;
        let samples = self.repeat(|bench| bench.ask(&mut worker))?;
        self.record(Method::Resident, attention, Codec::Exact, 100, &samples);
        Ok(())
    }

    pub fn reload(&mut self, attention: Attention, mmap: bool) -> Result<()> {
        let state = self.workload.state(attention, self.progress)?;
        let samples = self.repeat(|bench| {
            files::make_cold(&bench.workload.model)?;
            files::make_cold(&state)?;
            let (worker, opening) = bench.start(attention, None, mmap)?;
            bench.ask_anew(worker, opening, &Request::Load(state.clone()))
        })?;
        self.record(Method::Reload, attention, Codec::Exact, 0, &samples).mmap = mmap;
        Ok(())
    }

    pub fn os_paging(&mut self, attention: Attention) -> Result<()> {
        let needed = self.workload.state(attention, self.progress)?.metadata()?.len();
        if memory::free_swap_bytes() < needed {
            let note = "OS paging was left out: there is not enough free swap for the KV cache.";
            self.results.notes.retain(|other| other != note);
            self.results.notes.push(note.to_owned());
            return Ok(());
        }
        let mut worker = self.conversation(attention, None)?;
        let zram_before = memory::zram_bytes();
        let samples = self.repeat(|bench| {
            // The kernel passes over pages that are on their way between its lists.
            for _ in 0..2 {
                worker.call::<()>(&Request::PageOut)?;
                files::make_cold(&bench.workload.model)?;
            }
            let in_zram = memory::zram_bytes().saturating_sub(zram_before);
            let sample = bench.ask(&mut worker)?;
            Ok(Sample { memory_bytes: sample.memory_bytes + in_zram, ..sample })
        })?;
        self.record(Method::OsPaging, attention, Codec::Exact, 0, &samples);
        Ok(())
    }

    /// Whether the workers of so many sweeps fit in memory together, with room to spare.
    pub fn has_room_for(&self, sweeps: usize) -> Result<bool> {
        let state = self.workload.state(self.plan.attention, self.progress)?;
        let each = self.workload.model_bytes()? + state.metadata()?.len();
        Ok(self.plan.device.kind() == Device::Cpu && memory::available_bytes() > each * (sweeps as u64 + 1))
    }

    /// Every point of some configurations of the pager, each in its own process. They take turns,
    /// and each round goes over all points, so that drift falls on all alike.
    pub fn sweep(&mut self, sweeps: &[Sweep]) -> Result<()> {
        if sweeps.iter().any(|sweep| sweep.method == Method::Ours) && self.results.read_rate.is_none() {
            self.results.read_rate = Some(ReadRate::measure(&self.workload.model)?);
        }
        let points = if sweeps[0].method == Method::Defaults { &[0][..] } else { &self.plan.points };
        let mut runs = Vec::new();
        for &sweep in sweeps {
            let (worker, resident) = self.begin_sweep(sweep)?;
            runs.push((sweep, worker, resident, points.iter().map(|_| Vec::new()).collect::<Vec<_>>()));
        }
        let total = self.results.weights_and_kv_bytes.unwrap_or_default();
        for round in 1..=self.plan.repeats {
            for (index, &percent) in points.iter().enumerate() {
                for (sweep, worker, _, samples) in &mut runs {
                    samples[index].push(self.evict_and_ask(worker, kept_bytes(total, percent))?);
                    if sweep.method == Method::Ours && round == self.plan.repeats && self.results.timeline.is_none() {
                        let (label, spans) = (Job::Sweep(*sweep).to_string(), worker.call(&Request::Timeline)?);
                        self.results.timeline = Some(Timeline { label, kept_percent: percent, spans });
                    }
                }
            }
        }
        for (Sweep { method, attention, codec }, _, resident, samples) in runs {
            for (&percent, samples) in points.iter().zip(&samples).chain([(&100, &resident)]) {
                self.record(method, attention, codec, percent, samples);
            }
        }
        Ok(())
    }

    /// Starts a sweep's worker and samples it before any eviction, since a lossy codec changes the cache.
    fn begin_sweep(&mut self, Sweep { method, attention, codec }: Sweep) -> Result<(Worker, Vec<Sample>)> {
        let no_overlap = matches!(method, Method::Partial | Method::Serial);
        let paging = Paging { codec, no_overlap, no_compressed_tier: method == Method::Partial, ..Paging::default() };
        let mut worker = self.conversation(attention, Some(paging))?;
        let held: Held = worker.call(&Request::Settle)?;
        let total = *self.results.weights_and_kv_bytes.get_or_insert(held.weights_and_kv);
        let resident = self.repeat(|bench| bench.ask(&mut worker))?;
        if codec != Codec::Exact {
            // The first eviction encodes every block, and a device compiles the codec's kernels.
            self.evict_and_ask(&mut worker, 0)?;
            self.evict_and_ask(&mut worker, total / 2)?;
        }
        Ok((worker, resident))
    }

    pub fn resume(&mut self) -> Result<()> {
        let (attention, paging) = (self.plan.attention, Some(Paging { durable: true, ..Paging::default() }));
        self.conversation(attention, paging)?.call::<f64>(&Request::Commit)?;
        let samples = self.repeat(|bench| {
            files::make_cold(&bench.workload.model)?;
            files::make_all_cold(&bench.workload.store())?;
            let (worker, opening) = bench.start(attention, paging, true)?;
            bench.ask_anew(worker, opening, &Request::Resume)
        })?;
        self.record(Method::Resume, attention, Codec::Exact, 0, &samples);

        let (mut worker, _) = self.start(attention, paging, true)?;
        worker.call::<f64>(&Request::Resume)?;
        let (mut times, mut most) = (Vec::new(), 0);
        for _ in 0..u32::from(self.plan.repeats).min(SPARE_CELLS / TURN_TOKENS) {
            let before = written_bytes(&mut worker)?;
            worker.call::<Decoded>(&Request::Decode { tokens: TURN_TOKENS, batch: TURN_TOKENS, keep: true })?;
            times.push(worker.call(&Request::Commit)?);
            most = most.max(written_bytes(&mut worker)? - before);
        }
        let stock_file_bytes = self.workload.state(attention, self.progress)?.metadata()?.len();
        self.results.turn =
            Some(Turn { tokens: TURN_TOKENS, save: Summary::of(times), written_bytes: most, stock_file_bytes });
        Ok(())
    }

    pub fn prefetch(&mut self) -> Result<()> {
        let mut worker = self.conversation(self.plan.attention, Some(Paging::default()))?;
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
        let mut stock = self.conversation(Attention::Flash, None)?;
        let (file, mut stock_file_bytes) = (self.workload.scratch("saved.state"), 0);
        let stock_save = Summary::of(self.repeat(|_| {
            let seconds = stock.call(&Request::Save(file.clone()))?;
            stock_file_bytes = file.metadata()?.len();
            fs::remove_file(&file)?;
            Ok(seconds)
        })?);
        drop(stock);

        let mut worker = self.conversation(Attention::Flash, Some(Paging::default()))?;
        worker.call::<Held>(&Request::Settle)?;
        let memory_before_bytes = worker.charged_bytes()?;
        let samples = self.repeat(|bench| bench.evict_and_ask(&mut worker, 0))?;
        let before = written_bytes(&mut worker)?;
        worker.call::<Evicted>(&Request::Evict(0))?;
        worker.call::<Decoded>(&self.question())?;
        worker.call::<Evicted>(&Request::Evict(0))?;
        self.results.evict = Some(Evict {
            stock_save,
            stock_file_bytes,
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
            self.start(Attention::Flash, None, true)?.0,
            self.start(Attention::Flash, Some(Paging::default()), true)?.0,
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

    /// A fresh worker with an empty context, and the time that it took to open.
    fn start(&mut self, attention: Attention, paging: Option<Paging>, mmap: bool) -> Result<(Worker, f64)> {
        let peer = self.plan.peer.as_deref().filter(|_| paging.is_none());
        let device = if peer.is_some() { Device::Gpu.into() } else { self.plan.device.clone() };
        let mut worker = Worker::spawn(peer)?;
        let opened = worker.open(&Setup { mmap, ..self.workload.setup(device, attention, paging) })?;
        let name = if paging.is_some() { &mut self.results.device_name } else { &mut self.results.stock_device_name };
        *name = Some(opened.device);
        Ok((worker, opened.seconds))
    }

    /// A fresh worker that holds the conversation and has answered the question once.
    fn conversation(&mut self, attention: Attention, paging: Option<Paging>) -> Result<Worker> {
        let state = self.workload.state(attention, self.progress)?;
        if paging.is_some() {
            files::make_cold(&self.workload.model)?;
        }
        let (mut worker, _) = self.start(attention, paging, true)?;
        worker.call::<f64>(&Request::Load(state))?;
        worker.call::<Decoded>(&self.question())?;
        Ok(worker)
    }

    fn repeat<T>(&mut self, mut sample: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.plan.repeats).map(|_| sample(self)).collect()
    }

    fn question(&self) -> Request {
        Request::Decode { tokens: self.plan.question, batch: self.plan.question, keep: false }
    }

    fn ask(&self, worker: &mut Worker) -> Result<Sample> {
        let (memory_bytes, before) = (worker.charged_bytes()?, worker.traffic().unwrap_or_default());
        let answer = worker.call(&self.question())?;
        let read_bytes = worker.traffic().unwrap_or_default().read - before.read;
        Ok(Sample { answer, memory_bytes, read_bytes, paged: None })
    }

    /// The question in a new process. The time runs from the start of opening to the answer, with
    /// the exchanges in between, since a pager goes on reading during those.
    fn ask_anew(&self, mut worker: Worker, opening: f64, load: &Request) -> Result<Sample> {
        let start = Instant::now();
        worker.call::<f64>(load)?;
        let loading = start.elapsed().as_secs_f64();
        let mut answer: Decoded = worker.call(&self.question())?;
        answer.seconds += opening + loading;
        Ok(Sample { answer, memory_bytes: 0, read_bytes: worker.traffic().unwrap_or_default().read, paged: None })
    }

    fn evict_and_ask(&self, worker: &mut Worker, keep: u64) -> Result<Sample> {
        worker.call::<Held>(&Request::Settle)?;
        let evicted: Evicted = worker.call(&Request::Evict(keep))?;
        let before: Held = worker.call(&Request::Stats)?;
        let sample = self.ask(worker)?;
        let after: Held = worker.call(&Request::Stats)?;
        let paged = Paged {
            resident_bytes: before.resident,
            compressed_bytes: before.compressed,
            device_bytes: before.device,
            predicted: evicted.predicted_return,
            stalled: after.stalled - before.stalled,
            evicting: evicted.seconds,
        };
        // Some sandboxes count no reads.
        let read_bytes = if sample.read_bytes == 0 { after.read - before.read } else { sample.read_bytes };
        Ok(Sample { read_bytes, paged: Some(paged), ..sample })
    }

    fn record(&mut self, method: Method, attention: Attention, codec: Codec, kept: u8, samples: &[Sample]) -> &mut Row {
        let paged: Vec<_> = samples.iter().filter_map(|sample| sample.paged).collect();
        let index = self.results.returns.len();
        self.results.returns.push(Row {
            method,
            attention,
            codec,
            mmap: true,
            kept_percent: kept,
            first_token: Summary::of(samples.iter().map(|sample| sample.answer.seconds)),
            memory_bytes: median_bytes(samples.iter().map(|sample| sample.memory_bytes)),
            read_bytes: median_bytes(samples.iter().map(|sample| sample.read_bytes)),
            paged: (!paged.is_empty()).then(|| Paged {
                resident_bytes: median_bytes(paged.iter().map(|paged| paged.resident_bytes)),
                compressed_bytes: median_bytes(paged.iter().map(|paged| paged.compressed_bytes)),
                device_bytes: median_bytes(paged.iter().map(|paged| paged.device_bytes)),
                predicted: median(paged.iter().map(|paged| paged.predicted)),
                stalled: median(paged.iter().map(|paged| paged.stalled)),
                evicting: median(paged.iter().map(|paged| paged.evicting)),
            }),
            floor: None,
            logits: samples.iter().map(|sample| sample.answer.logits).collect(),
        });
        &mut self.results.returns[index]
    }
}

/// The larger of the system's count and the pager's.
fn written_bytes(worker: &mut Worker) -> Result<u64> {
    Ok(worker.call::<Held>(&Request::Stats)?.written.max(worker.traffic().unwrap_or_default().written))
}
