//! The ways back after memory was given up, sampled in turns and with the free pages in the same state.

use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use llama_paging_harness::summary::mib;

use super::bench::{Bench, Sample};
use super::plan::Way;
use super::results::{Timeline, kept_bytes};
use crate::args::{Codec, Device, Method, Pages};
use crate::os::free_pages::Reservoir;
use crate::os::read_rate::ReadRate;
use crate::os::{files, memory};
use crate::worker::{Decoded, Held, Paging, Request, Setup, Worker};

/// A way back, and its samples so far.
struct Contender {
    way: Way,
    /// The conversation as stock's state file.
    state: PathBuf,
    kind: Kind,
    /// The memory that the last sample took, if this way holds none between its samples.
    taken_bytes: Option<u64>,
    samples: Vec<(Pages, u8, Sample)>,
}

/// What a way keeps between its samples.
enum Kind {
    /// Nothing: each sample has a new process.
    NewProcess(Box<Setup>),
    /// Stock's mapping of the model, with no pages and no context.
    Mapped(Worker),
    /// Stock with all of its memory.
    OsPaging { worker: Worker, zram_before: u64 },
    /// The pager with all of its memory, and its samples from before any eviction.
    Pager { worker: Worker, resident: Vec<Sample> },
}

impl Bench<'_> {
    /// Whether the workers of these ways fit in memory together, with room to spare.
    pub fn has_room_for(&self, ways: &[Way]) -> Result<bool> {
        let pagers = ways.iter().filter(|way| way.evicts()).count() as u64;
        let needed = self.working_set_bytes()? * (pagers + 1) + self.warm_bytes()?;
        Ok(self.plan.device.kind() == Device::Cpu && memory::available_bytes() > needed)
    }

    /// Samples every point of some ways. They take turns, and each round goes over all points, so that drift falls on
    /// all alike. The states of the pages do not take turns, because the planner learns from each return.
    pub fn take_turns(&mut self, ways: &[Way]) -> Result<()> {
        if ways.iter().any(|way| way.method == Method::Ours) && self.results.read_rate.is_none() {
            self.results.read_rate = Some(ReadRate::measure(&self.workload.model)?);
        }
        let mut reservoir = self.reservoir()?;
        let mut contenders = Vec::new();
        for &way in ways {
            contenders.extend(self.enter(way).with_context(|| format!("cannot start {way}"))?);
        }
        for &pages in &self.plan.pages {
            for round in 1..=self.plan.repeats {
                if ways.len() > 1 {
                    self.progress.say(format!("round {round} of {}{}", self.plan.repeats, pages.suffix()));
                }
                self.round(&mut contenders, pages, round, &mut reservoir)?;
            }
        }
        contenders.into_iter().for_each(|contender| self.record_all(contender));
        Ok(())
    }

    /// Has room for all that the hungriest way takes, unless the machine lacks it.
    pub fn reservoir(&mut self) -> Result<Reservoir> {
        let room = memory::available_bytes().saturating_sub(2 * self.working_set_bytes()?);
        let wanted = self.warm_bytes()?;
        if room < wanted {
            self.results.note(format!(
                "There is too little memory to touch {} before each sample, so methods may find the free pages in \
                 different states.",
                mib(wanted)
            ));
        }
        Ok(Reservoir::new(wanted.min(room)))
    }

    fn working_set_bytes(&self) -> Result<u64> {
        let state = self.workload.state(self.plan.attention, self.progress)?;
        Ok(self.workload.model_bytes()? + state.metadata()?.len())
    }

    /// A reload may hold both files twice, in the page cache and in its buffers. The rest covers compute.
    fn warm_bytes(&self) -> Result<u64> {
        Ok(if self.plan.pages == [Pages::AsIs] { 0 } else { self.working_set_bytes()? * 5 / 2 })
    }

    /// Readies a way for its first sample, unless the machine cannot run it.
    fn enter(&mut self, way: Way) -> Result<Option<Contender>> {
        let state = self.workload.state(way.attention, self.progress)?;
        let stock = Setup { loading: way.loading, ..self.setup(way.attention, None) };
        let kind = match way.method {
            Method::Reload | Method::Direct => Kind::NewProcess(stock.into()),
            Method::Resume => Kind::NewProcess(self.saved_conversation()?.into()),
            Method::Mapped => {
                let mut worker = self.conversation(&stock)?;
                worker.call::<()>(&Request::FreeContext)?;
                Kind::Mapped(worker)
            }
            Method::OsPaging if memory::free_swap_bytes() < state.metadata()?.len() => {
                self.results.note("OS paging was left out: there is not enough free swap for the KV cache.");
                return Ok(None);
            }
            Method::OsPaging => {
                Kind::OsPaging { worker: self.conversation(&stock)?, zram_before: memory::zram_bytes() }
            }
            _ => self.enter_pager(way)?,
        };
        Ok(Some(Contender { way, state, kind, taken_bytes: None, samples: Vec::new() }))
    }

    /// Starts a pager and samples it before any eviction, since a lossy codec changes the cache.
    fn enter_pager(&mut self, Way { method, attention, codec, .. }: Way) -> Result<Kind> {
        let no_overlap = matches!(method, Method::Partial | Method::Serial);
        let compact_kv = self.plan.compact_kv && codec != Codec::Exact;
        let paging = Paging {
            codec,
            compact_kv,
            no_overlap,
            no_compressed_tier: method == Method::Partial,
            ..Paging::default()
        };
        let mut worker = self.conversation(&self.setup(attention, Some(paging)))?;
        let held: Held = worker.call(&Request::Settle)?;
        let total = *self.results.weights_and_kv_bytes.get_or_insert(held.weights_and_kv);
        let resident = self.repeat(|bench| bench.ask(&mut worker))?;
        if codec != Codec::Exact {
            // The first eviction encodes every block, and a device compiles the codec's kernels.
            self.evict_and_ask(&mut worker, 0, || Ok(()))?;
            self.evict_and_ask(&mut worker, total / 2, || Ok(()))?;
        }
        if method == Method::Partial {
            self.results.note(
                "Partial offload is no other system: it is this pager, with overlap and the compressed tier off.",
            );
        }
        Ok(Kind::Pager { worker, resident })
    }

    fn round(
        &mut self,
        contenders: &mut [Contender],
        pages: Pages,
        round: u16,
        reservoir: &mut Reservoir,
    ) -> Result<()> {
        let mut order: Vec<_> = contenders.iter_mut().collect();
        if round.is_multiple_of(2) {
            // No way then always follows the same other.
            order.reverse();
        }
        for percent in 0..100 {
            for contender in order.iter_mut().filter(|contender| self.plan.points_of(contender.way).contains(&percent))
            {
                let way = contender.way;
                let sample = self
                    .sample(contender, pages, percent, reservoir)
                    .with_context(|| format!("cannot sample {way} with {percent}% kept"))?;
                contender.samples.push((pages, percent, sample));
                if let Kind::Pager { worker, .. } = &mut contender.kind
                    && (way.method, round) == (Method::Ours, self.plan.repeats)
                    && self.results.timeline.is_none()
                {
                    let (label, spans) = (way.to_string(), worker.call(&Request::Timeline)?);
                    self.results.timeline = Some(Timeline { label, kept_percent: percent, spans });
                }
            }
        }
        Ok(())
    }

    /// Gives the memory back, brings the free pages into the state `pages`, and asks the question.
    fn sample(&mut self, one: &mut Contender, pages: Pages, percent: u8, reservoir: &mut Reservoir) -> Result<Sample> {
        let holds_nothing = matches!(one.kind, Kind::NewProcess(_) | Kind::Mapped(_));
        if pages == Pages::Idle && holds_nothing && one.taken_bytes.is_none() {
            self.sample(one, Pages::AsIs, percent, reservoir)?;
        }
        let Bench { plan, workload, .. } = *self;
        files::make_cold(&workload.model)?;
        files::make_cold(&one.state)?;
        if pages == Pages::Idle {
            // This takes up what earlier samples freed, so that a way idles only on the memory that it gives back.
            reservoir.fill()?;
        }
        // The reservoir gives back the memory of a way that could not hold on to it while the others had their turns.
        let held_for_it = one.taken_bytes.unwrap_or(0);
        let mut prepare = || match pages {
            Pages::Warm => reservoir.warm(),
            Pages::Idle => {
                reservoir.release(held_for_it);
                thread::sleep(plan.idle);
                Ok(())
            }
            Pages::AsIs => Ok(()),
        };
        let taken_bytes = |worker: &Worker, sample: &Sample| {
            let held = worker.charged_bytes()? + files::cached_bytes(&one.state)?;
            anyhow::Ok(Some(held.saturating_sub(sample.memory_bytes)))
        };

        let load = Request::Load(one.state.clone());
        let sample = match &mut one.kind {
            Kind::NewProcess(setup) => {
                let load = if setup.paging.is_some() {
                    files::make_all_cold(&setup.store)?;
                    Request::Resume
                } else {
                    load
                };
                let mut worker = self.spawn(setup)?;
                prepare()?;
                let sample = self.ask_anew(&mut worker, |bench, worker| bench.open(worker, setup), &load)?;
                one.taken_bytes = taken_bytes(&worker, &sample)?;
                sample
            }
            Kind::Mapped(worker) => {
                let memory_bytes = worker.charged_bytes()?;
                prepare()?;
                let sample = self.ask_anew(worker, |_, worker| worker.call(&Request::NewContext), &load)?;
                let sample = Sample { memory_bytes, ..sample };
                one.taken_bytes = taken_bytes(worker, &sample)?;
                // The model cannot be made cold for the next in turn while this process has its pages mapped.
                worker.call::<()>(&Request::FreeContext)?;
                sample
            }
            Kind::OsPaging { worker, zram_before } => {
                // The kernel passes over pages that are on their way between its lists.
                for _ in 0..2 {
                    worker.call::<()>(&Request::PageOut)?;
                    files::make_cold(&workload.model)?;
                }
                let in_zram = memory::zram_bytes().saturating_sub(*zram_before);
                prepare()?;
                let sample = self.ask(worker)?;
                Sample { memory_bytes: sample.memory_bytes + in_zram, ..sample }
            }
            Kind::Pager { worker, .. } => {
                let keep = kept_bytes(self.results.weights_and_kv_bytes.unwrap_or_default(), percent);
                self.evict_and_ask(worker, keep, prepare)?
            }
        };
        // The next in turn may read the other layout's file, and would leave this one in the page cache.
        files::make_cold(&one.state)?;
        Ok(sample)
    }

    /// The question with no context to start from. The time runs from the start of `open`, which returns its own time,
    /// to the answer. It has the exchanges in between, since a pager goes on reading during those.
    fn ask_anew(
        &mut self,
        worker: &mut Worker,
        open: impl FnOnce(&mut Self, &mut Worker) -> Result<f64>,
        load: &Request,
    ) -> Result<Sample> {
        let before = worker.traffic().unwrap_or_default();
        let opening = open(self, worker)?;
        let start = Instant::now();
        worker.call::<f64>(load)?;
        let loading = start.elapsed().as_secs_f64();
        let mut answer: Decoded = worker.call(&self.question())?;
        answer.seconds += opening + loading;
        let read_bytes = worker.traffic().unwrap_or_default().read - before.read;
        Ok(Sample { answer, memory_bytes: 0, read_bytes, paged: None })
    }

    fn record_all(&mut self, Contender { way, kind, mut samples, .. }: Contender) {
        samples.sort_by_key(|&(pages, percent, _)| (pages, percent));
        for row in samples.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            self.record(way, row[0].0, row[0].1, &row.iter().map(|(.., sample)| *sample).collect::<Vec<_>>());
        }
        if let Kind::Pager { resident, .. } = kind {
            self.record(way, Pages::AsIs, 100, &resident);
        }
    }
}
