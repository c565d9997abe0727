//! A chat and a memory hog under one limit.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use llama_paging_harness::process::Died;
use llama_paging_harness::summary::{Summary, median_bytes};
use serde::Serialize;

use super::{Ending, start_in};
use crate::args::{Attention, Chat, Device, Pressure};
use crate::os::cgroup::Cgroup;
use crate::os::{files, memory};
use crate::report::Progress;
use crate::worker::{Decoded, Growth, Held, Paging, Request, Worker};
use crate::workload::Workload;

/// Shorter than the monitor's default, so that the chat takes its memory back between rounds.
const CALM: Duration = Duration::from_millis(250);
const LONGEST_RECOVERY: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize)]
pub(super) struct Survival {
    pub cgroup_version: u8,
    pub limit_bytes: u64,
    pub hog_bytes: u64,
    pub hog_bytes_per_second: u64,
    /// For the runs with swap, which are left out where there is not this much.
    pub swap_bytes: u64,
    pub rounds: u32,
    /// Whether the chat was generating before the hog came, in every round.
    pub generating: bool,
    pub runs: Vec<Run>,
}

#[derive(Debug, Serialize)]
pub(super) struct Run {
    pub paged: bool,
    pub swap: bool,
    /// Rounds that both processes outlived, with the logits of a run under no pressure.
    pub survived: u32,
    pub ending: Option<Ending>,
    /// The rate that the hog reached before the limit could slow it, in MiB a second.
    pub hog_rate: Summary,
    /// The next token, with the hog at its largest.
    pub first_token: Summary,
    /// What the cgroup was charged for the chat before the hog came.
    pub memory_before_bytes: u64,
    /// RAM that zram took with the hog at its largest. The cgroup is not charged for it.
    pub zram_bytes: u64,
}

struct Round {
    logits: u64,
    first_token: f64,
    memory_before_bytes: u64,
    zram_bytes: u64,
}

/// The reply is long in the rounds in which the chat is to be generating while the hog grows.
fn reply(round: u32, generating: bool) -> Request {
    Request::Decode { tokens: if generating || round % 2 == 1 { 8 } else { 1 }, batch: 1, keep: true }
}

/// A hog answers this as soon as it has started, and only if it is still alive.
const PING: Request = Request::Hog(Growth { bytes: 0, bytes_per_second: 1, incompressible: false });
const NEXT_TOKEN: Request = Request::Decode { tokens: 1, batch: 1, keep: true };

pub(super) fn measure(workload: &Workload, args: &Pressure, progress: &Progress) -> Result<Survival> {
    let state = workload.state(Attention::Flash, progress)?;
    progress.say("the conversation under no pressure");
    let mut stock = Worker::spawn(None)?;
    stock.open(&workload.setup(Device::Cpu, Attention::Flash, None))?;
    stock.call::<f64>(&Request::Load(state.clone()))?;
    let mut expected = Vec::new();
    for round in 0..args.rounds {
        stock.call::<Decoded>(&reply(round, args.generating))?;
        expected.push(stock.call::<Decoded>(&NEXT_TOKEN)?.logits);
    }
    let limit_bytes = stock.charged_bytes()? * 7 / 5;
    drop(stock);

    let mut survival = Survival {
        cgroup_version: Cgroup::create()?.version(),
        limit_bytes,
        hog_bytes: limit_bytes * u64::from(args.hog) / 100,
        hog_bytes_per_second: u64::from(args.hog_rate) << 20,
        swap_bytes: limit_bytes / 2,
        rounds: args.rounds,
        generating: args.generating,
        runs: Vec::new(),
    };
    for chat in &args.chats {
        let (paged, swap) =
            (matches!(chat, Chat::Ours | Chat::OursSwap), matches!(chat, Chat::StockSwap | Chat::OursSwap));
        if !swap || memory::free_swap_bytes() >= survival.swap_bytes {
            let run = survival.run(workload, &state, (paged, swap), &expected, progress)?;
            progress.log(&format!("  {} rounds survived", run.survived));
            survival.runs.push(run);
        }
    }
    Ok(survival)
}

impl Survival {
    fn run(
        &self,
        workload: &Workload,
        state: &Path,
        (paged, swap): (bool, bool),
        expected: &[u64],
        progress: &Progress,
    ) -> Result<Run> {
        let cgroup = Cgroup::create()?;
        cgroup.limit(self.limit_bytes, if swap { self.swap_bytes } else { 0 })?;
        files::make_warm(state)?;
        let paging = paged.then(|| Paging { monitor: Some(CALM), ..Paging::default() });
        let mut chat = start_in(&cgroup, &workload.setup(Device::Cpu, Attention::Flash, paging))?;
        // Like an app in the background, the chat is the first to be killed.
        fs::write(format!("/proc/{}/oom_score_adj", chat.pid()), "1000")?;
        chat.call::<f64>(&Request::Load(state.to_owned()))?;
        let whole = chat.call::<Held>(&Request::Settle)?.weights_and_kv;

        let (mut rounds, mut hog_rates, mut ending) = (Vec::new(), Vec::new(), None);
        for (round, &expected) in (0..).zip(expected) {
            progress.say(format!("{}: round {} of {}", label(paged, swap), round + 1, self.rounds));
            match recover(&mut chat, whole).and_then(|()| self.round(round, &cgroup, &mut chat, swap, &mut hog_rates)) {
                Ok(round) if round.logits == expected => rounds.push(round),
                Ok(_) => ending = Some(Ending::WrongLogits),
                Err(error) if error.is::<Died>() && cgroup.kills()? > 0 => ending = Some(Ending::Killed),
                Err(error) => return Err(error),
            }
            if ending.is_some() {
                break;
            }
        }
        Ok(Run {
            paged,
            swap,
            survived: rounds.len().try_into()?,
            ending,
            hog_rate: Summary::of(hog_rates),
            first_token: Summary::of(rounds.iter().map(|round| round.first_token)),
            memory_before_bytes: median_bytes(rounds.iter().map(|round| round.memory_before_bytes)),
            zram_bytes: median_bytes(rounds.iter().map(|round| round.zram_bytes)),
        })
    }

    /// Adds the hog's rate to `hog_rates` even if the chat is killed.
    fn round(
        &self,
        round: u32,
        cgroup: &Cgroup,
        chat: &mut Worker,
        swap: bool,
        hog_rates: &mut Vec<f64>,
    ) -> Result<Round> {
        let (memory_before_bytes, zram_before) = (cgroup.usage()?, memory::zram_bytes());

        // A hypervisor takes back pages that stay free, and faults on those are too slow for a fast hog.
        let warm_up = Growth { bytes: self.hog_bytes, bytes_per_second: u64::MAX, incompressible: false };
        Worker::spawn(None)?.call::<f64>(&Request::Hog(warm_up))?;

        let mut hog = Worker::spawn(None)?;
        cgroup.add(hog.pid())?;
        hog.call::<f64>(&PING)?;
        let growth =
            Growth { bytes: self.hog_bytes, bytes_per_second: self.hog_bytes_per_second, incompressible: swap };
        if self.generating {
            chat.send(&reply(round, true))?;
            hog.send(&Request::Hog(growth))?;
        } else {
            hog.send(&Request::Hog(growth))?;
            if round % 2 == 1 {
                // By now the hog is about to use up what was free.
                thread::sleep(Duration::from_secs_f64(growth.bytes as f64 / growth.bytes_per_second as f64 / 8.0));
            }
            chat.send(&reply(round, false))?;
        }
        let replied = chat.receive::<Decoded>();
        hog_rates.push(hog.receive::<f64>()? / f64::from(1 << 20));
        replied?;
        let zram_bytes = memory::zram_bytes().saturating_sub(zram_before);
        let token: Decoded = chat.call(&NEXT_TOKEN)?;
        // Fails if the hog was killed in the chat's place.
        hog.call::<f64>(&PING)?;
        Ok(Round { logits: token.logits, first_token: token.seconds, memory_before_bytes, zram_bytes })
    }
}

/// Waits until the chat has its `whole` size again, so that each round counts as new pressure.
fn recover(chat: &mut Worker, whole: u64) -> Result<()> {
    let start = Instant::now();
    while chat.call::<Held>(&Request::Stats)?.weights_and_kv < whole && start.elapsed() < LONGEST_RECOVERY {
        thread::sleep(CALM / 5);
    }
    // The pager counts memory from when its restore is queued.
    chat.call::<Held>(&Request::Settle)?;
    thread::sleep(2 * CALM);
    Ok(())
}

pub(super) fn label(paged: bool, swap: bool) -> String {
    format!("{}, {} swap", if paged { "ours" } else { "stock" }, if swap { "with" } else { "no" })
}
