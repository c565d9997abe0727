//! The monitor's thread: it waits, asks the policy, and tells the pager.

use std::io;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use super::MonitorConfig;
use super::policy::{Decision, Observation, Policy, Signal};
use super::sources::{SLOWEST_LOOK, Sources};
use super::watch::{self, Watch};
use crate::{EvictReport, Pager, PagerError};

/// Reclaim can send thousands of events a second. They are taken no more often than this.
const EVENT_PACE: Duration = Duration::from_millis(4);

pub(super) struct Runner {
    pager: Pager,
    policy: Policy,
    sources: Sources,
    bell: Watch,
    signals: Receiver<Signal>,
    /// The budget that the app asked for.
    wanted: Option<u64>,
    /// The pager's budget as last set or seen. If it is another now, the app has set it.
    known: Option<u64>,
}

impl Runner {
    pub fn new(pager: Pager, config: MonitorConfig, sources: Sources, bell: Watch, signals: Receiver<Signal>) -> Self {
        let budget = pager.budget();
        Self { pager, policy: Policy::new(config), sources, bell, signals, wanted: budget, known: budget }
    }

    pub fn run(mut self) {
        if let Err(error) = self.follow() {
            tracing::error!(%error, "the pressure monitor cannot wait for events, and stops");
        }
        self.bound_budget(None);
    }

    fn follow(&mut self) -> io::Result<()> {
        let start = Instant::now();
        let mut signals = Vec::new();
        loop {
            signals.extend(self.signals.try_iter());
            if signals.contains(&Signal::Stop) {
                return Ok(());
            }
            let seen = self.observe(start);
            let decision = self.policy.decide(&signals, &seen);
            signals.clear();
            self.carry_out(&decision, &seen);
            if decision.evict_to.is_some() {
                continue;
            }

            let look = self.sources.next_look(seen.headroom);
            let look = look.map(|look| if self.policy.is_asleep() { SLOWEST_LOOK } else { look });
            let timeout = decision.wake_in.into_iter().chain(look).min();
            let waiting = Instant::now();
            let events = watch::wait(&mut self.bell, &mut self.sources.watches, timeout)?;
            if !events.is_empty() {
                thread::sleep(EVENT_PACE.saturating_sub(waiting.elapsed()));
            }
            if events.into_iter().any(|event| self.sources.is_stall(event)) {
                signals.push(Signal::Stall { quarters: 1 });
            }
        }
    }

    fn observe(&mut self, start: Instant) -> Observation {
        self.notice_budget();
        // A restore moves bytes from free to resident meanwhile. The lower figure counts none twice.
        let before = self.pager.stats().resident_bytes;
        let headroom = self.sources.headroom();
        let stats = self.pager.stats();
        Observation {
            now: start.elapsed(),
            resident: stats.resident_bytes.min(before),
            working_set: stats.working_set_bytes.min(self.wanted.unwrap_or(u64::MAX)),
            idle_for: self.pager.idle_for(),
            headroom,
        }
    }

    fn carry_out(&mut self, decision: &Decision, seen: &Observation) {
        if decision.evict_to.is_some() || decision.prefetch {
            tracing::debug!(?decision, ?seen, "the pressure monitor acts");
        }
        self.bound_budget(decision.cap);
        // The budget has done this already, unless a decode needs more than the target.
        if let Some(target) = decision.evict_to.filter(|&target| self.known.is_none_or(|budget| target < budget)) {
            report(self.pager.evict_to(target));
        }
        if decision.prefetch {
            self.pager.prefetch();
        }
    }

    fn notice_budget(&mut self) {
        let budget = self.pager.budget();
        if budget != self.known {
            (self.wanted, self.known) = (budget, budget);
        }
    }

    /// Sets the lower of the app's budget and `cap`, but never less than a decode needs.
    fn bound_budget(&mut self, cap: Option<u64>) {
        self.notice_budget();
        let cap = cap.map(|cap| cap.max(self.pager.least_budget()));
        let budget = self.wanted.into_iter().chain(cap).min();
        if budget != self.known {
            let result = self.pager.set_budget(budget);
            // If the app set another while this call waited, the next look finds it.
            if result.is_ok() || self.pager.budget() == budget {
                self.known = budget;
            }
            report(result);
        }
    }
}

fn report(result: Result<EvictReport, PagerError>) {
    if let Some(error) = result.map_or_else(Some, |report| report.shortfall) {
        tracing::warn!(%error, "the pressure monitor could not give back all that it meant to");
    }
}
