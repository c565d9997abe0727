//! What the measurements share: starting workers, asking the question, and recording the answers.

use anyhow::Result;
use llama_paging_harness::summary::{Summary, median, median_bytes, mib};

use super::plan::{Plan, Way};
use super::results::{Paged, Results, Row};
use crate::args::{Attention, Device, Method, Pages};
use crate::os::{self, files};
use crate::report::Progress;
use crate::worker::{Decoded, Evicted, Held, Paging, Request, Setup, Worker};
use crate::workload::Workload;

/// One question.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub answer: Decoded,
    pub memory_bytes: u64,
    pub read_bytes: u64,
    pub paged: Option<Paged>,
}

pub(super) struct Bench<'a> {
    pub plan: &'a Plan,
    pub workload: &'a Workload,
    pub progress: &'a Progress,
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
            pages: plan.pages.clone(),
            idle_seconds: plan.idle.as_secs_f64(),
            ..Results::default()
        };
        files::make_cold(&workload.model)?;
        if let cached @ 1.. = files::cached_bytes(&workload.model)? {
            results.note(format!(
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
        let mut worker = self.conversation(&self.setup(attention, None))?;
        let samples = self.repeat(|bench| bench.ask(&mut worker))?;
        self.record(Way::new(Method::Resident, attention), Pages::AsIs, 100, &samples);
        Ok(())
    }

    /// Stock runs on the peer's GPU, if there is a peer.
    pub fn setup(&self, attention: Attention, paging: Option<Paging>) -> Setup {
        let is_peer = self.plan.peer.is_some() && paging.is_none();
        self.workload.setup(if is_peer { Device::Gpu.into() } else { self.plan.device.clone() }, attention, paging)
    }

    /// A fresh process for `setup`, which has loaded nothing.
    pub fn spawn(&self, setup: &Setup) -> Result<Worker> {
        Worker::spawn(self.plan.peer.as_deref().filter(|_| setup.paging.is_none()))
    }

    /// Loads the model and makes an empty context. Returns the time that this took.
    pub fn open(&mut self, worker: &mut Worker, setup: &Setup) -> Result<f64> {
        let opened = worker.open(setup)?;
        let Results { device_name, stock_device_name, .. } = &mut self.results;
        *if setup.paging.is_some() { device_name } else { stock_device_name } = Some(opened.device);
        Ok(opened.seconds)
    }

    /// A fresh worker with an empty context.
    pub fn start(&mut self, setup: &Setup) -> Result<Worker> {
        let mut worker = self.spawn(setup)?;
        self.open(&mut worker, setup)?;
        Ok(worker)
    }

    /// A fresh worker that holds the conversation and has answered the question once.
    pub fn conversation(&mut self, setup: &Setup) -> Result<Worker> {
        let state = self.workload.state(setup.attention, self.progress)?;
        if setup.paging.is_some() {
            files::make_cold(&self.workload.model)?;
        }
        let mut worker = self.start(setup)?;
        worker.call::<f64>(&Request::Load(state))?;
        worker.call::<Decoded>(&self.question())?;
        Ok(worker)
    }

    /// Saves the conversation through a pager, unless that has been done, and returns a setup that can resume it.
    pub fn saved_conversation(&mut self) -> Result<Setup> {
        // A pager locks its folder of conversations, so other pagers do not share it.
        let store = self.workload.scratch("conversations");
        let paging = Paging { durable: true, ..Paging::default() };
        let setup = Setup { store, ..self.setup(self.plan.attention, Some(paging)) };
        if !setup.store.exists() {
            self.conversation(&setup)?.call::<f64>(&Request::Commit)?;
        }
        Ok(Setup { paging: Some(Paging { reads_ahead: true, ..paging }), ..setup })
    }

    pub fn repeat<T>(&mut self, mut sample: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.plan.repeats).map(|_| sample(self)).collect()
    }

    pub fn question(&self) -> Request {
        Request::Decode { tokens: self.plan.question, batch: self.plan.question, keep: false }
    }

    pub fn ask(&self, worker: &mut Worker) -> Result<Sample> {
        let (memory_bytes, before) = (worker.charged_bytes()?, worker.traffic().unwrap_or_default());
        let answer = worker.call(&self.question())?;
        let read_bytes = worker.traffic().unwrap_or_default().read - before.read;
        Ok(Sample { answer, memory_bytes, read_bytes, paged: None })
    }

    /// `between` runs after the eviction, and is not timed.
    pub fn evict_and_ask(
        &self,
        worker: &mut Worker,
        keep: u64,
        between: impl FnOnce() -> Result<()>,
    ) -> Result<Sample> {
        worker.call::<Held>(&Request::Settle)?;
        let evicted: Evicted = worker.call(&Request::Evict(keep))?;
        between()?;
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

    pub fn record(&mut self, way: Way, pages: Pages, kept: u8, samples: &[Sample]) {
        let paged: Vec<_> = samples.iter().filter_map(|sample| sample.paged).collect();
        self.results.returns.push(Row {
            way,
            pages,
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
    }
}
