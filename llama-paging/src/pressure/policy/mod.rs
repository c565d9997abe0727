//! When to evict and when to restore: a state machine with no clock, file or pager in it.
//!
//! Pressure is on the system's RAM, so it neither empties nor refills a card. Idleness and the background do.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::MonitorConfig;
use crate::layout::Pool;
use crate::os::Headroom;

/// Stalls that are reported this close together are one stall.
const ONE_STALL: Duration = Duration::from_secs(1);
/// The idle timeout in the background. Android freezes a process 10 s after it becomes cached.
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: u32 = 32;
/// Fewer bytes than this are not worth an eviction.
const SLACK: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    /// Memory is short, by an unknown amount: give up this many quarters of the working set.
    Stall {
        quarters: u64,
    },
    Background,
    /// In the background, and on the list of processes to kill.
    Cached,
    Foreground,
    Stop,
}

impl Signal {
    pub fn from_trim_level(level: i32) -> Option<Self> {
        match level {
            ..5 => None,
            5..10 => Some(Self::Stall { quarters: 1 }),
            10..15 => Some(Self::Stall { quarters: 2 }),
            15..20 => Some(Self::Stall { quarters: 4 }),
            20..40 => Some(Self::Background),
            40.. => Some(Self::Cached),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Observation {
    /// Since the monitor started.
    pub now: Duration,
    /// In RAM, and in RAM and on cards together.
    pub resident: u64,
    pub resident_anywhere: u64,
    /// What a decode would bring into RAM, were it not for the monitor.
    pub working_set: u64,
    pub idle_for: Duration,
    /// Under the tightest limit, if any is known.
    pub headroom: Option<Headroom>,
    /// What other programs will take of that before an eviction could end.
    pub expected_growth: u64,
}

impl Observation {
    /// The most that the pager can hold and still leave this many reserves free.
    fn fits(&self, reserves: u64) -> u64 {
        let kept_free = |room: Headroom| reserves * room.reserve() + self.expected_growth;
        self.headroom.map_or(u64::MAX, |room| (self.resident + room.free).saturating_sub(kept_free(room)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Decision {
    /// The monitor's bound on RAM, from now on.
    pub cap: Option<u64>,
    pub evict_ram_to: Option<u64>,
    pub evict_all_to: Option<u64>,
    pub prefetch: Option<Pool>,
    /// When to decide again if no signal comes.
    pub wake_in: Option<Duration>,
}

impl Decision {
    /// The lower of its targets.
    pub fn evict_to(&self) -> Option<u64> {
        self.evict_ram_to.into_iter().chain(self.evict_all_to).min()
    }
}

/// Memory was given up for idleness or for the background, and is not restored unasked.
#[derive(Clone, Copy, Debug)]
struct Sleep {
    since: Duration,
    keep: u64,
    /// What the eviction left, once that has been seen.
    left: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Policy {
    config: MonitorConfig,
    cap: Option<u64>,
    /// The earliest time at which the cap may rise.
    next_raise: Duration,
    last_raise: Option<Duration>,
    last_step: Option<Duration>,
    backoff: u32,
    /// The bytes to keep, while in the background.
    background: Option<u64>,
    sleep: Option<Sleep>,
    /// The last sign of use other than a decode.
    last_use: Duration,
}

impl Policy {
    pub fn new(config: MonitorConfig) -> Self {
        Self {
            config,
            cap: None,
            next_raise: Duration::ZERO,
            last_raise: None,
            last_step: None,
            backoff: 1,
            background: None,
            sleep: None,
            last_use: Duration::ZERO,
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.sleep.is_some()
    }

    /// Takes the signals since the last call, in order. Call it again right after an eviction.
    pub fn decide(&mut self, signals: &[Signal], seen: &Observation) -> Decision {
        let mut decision = Decision::default();
        self.notice_use(seen);
        let mut quarters = 0;
        for &signal in signals {
            match signal {
                Signal::Stall { quarters: these } => quarters = these.max(quarters),
                Signal::Background | Signal::Cached => {
                    let keep = if signal == Signal::Cached { 0 } else { self.config.background_bytes };
                    let keep = keep.min(self.background.unwrap_or(keep));
                    self.background = Some(keep);
                    (decision.evict_all_to, decision.prefetch) = (self.background, None);
                    self.sleep = Some(Sleep { since: seen.now, keep, left: None });
                }
                Signal::Foreground => {
                    (self.background, self.sleep, self.last_use) = (None, None, seen.now);
                    (decision.evict_all_to, decision.prefetch) = (None, Some(Pool::Total));
                }
                Signal::Stop => {}
            }
        }
        let idle_check = self.follow_idleness(seen, &mut decision);
        if !self.follow_pressure(quarters, seen, &mut decision) {
            self.recover(seen, &mut decision);
        }
        let raise_check = self.cap.map(|_| self.next_raise.saturating_sub(seen.now));
        Decision { cap: self.cap, wake_in: idle_check.into_iter().chain(raise_check).min(), ..decision }
    }

    /// Ends a sleep if there has been a decode, or the app has loaded or prefetched something.
    fn notice_use(&mut self, seen: &Observation) {
        let Some(sleep) = &mut self.sleep else { return };
        let left = *sleep.left.get_or_insert(seen.resident_anywhere);
        if seen.idle_for < seen.now - sleep.since {
            self.sleep = None;
        } else if seen.resident_anywhere > left + SLACK {
            (self.sleep, self.last_use) = (None, seen.now);
        }
    }

    /// Returns when to look again. Nothing announces a decode, so a sleep is checked once a timeout.
    fn follow_idleness(&mut self, seen: &Observation, decision: &mut Decision) -> Option<Duration> {
        let idle = self.config.idle_timeout.map(|timeout| (timeout, 0));
        let timeouts = idle.into_iter().chain(self.background.map(|keep| (BACKGROUND_TIMEOUT, keep)));
        let unused_for = seen.idle_for.min(seen.now - self.last_use);
        let mut check = None;
        for (timeout, keep) in timeouts {
            // The idle timeout deepens a sleep that kept something for the background.
            let due = self.sleep.is_none_or(|sleep| sleep.keep > keep);
            if unused_for >= timeout && due {
                decision.evict_all_to = decision.evict_all_to.into_iter().chain([keep]).min();
                self.sleep = Some(Sleep { since: seen.now, keep, left: None });
            }
            let wait = if unused_for < timeout { timeout - unused_for } else { timeout };
            check = check.into_iter().chain([wait]).min();
        }
        check
    }

    /// Lowers the cap if memory is short, or would be after a restore. Returns whether it is.
    fn follow_pressure(&mut self, quarters: u64, seen: &Observation, decision: &mut Decision) -> bool {
        let allowed = self.cap.unwrap_or(u64::MAX).min(seen.working_set);
        let short = allowed.max(seen.resident) > seen.fits(1);
        if !short && quarters == 0 {
            return false;
        }
        let settled = self.last_step.is_none_or(|step| seen.now - step >= ONE_STALL);
        let mut target = if short { seen.fits(2).min(allowed) } else { allowed };
        if quarters > 1 || (quarters == 1 && settled) {
            let held = if self.sleep.is_some() { allowed } else { allowed.min(seen.resident) };
            target = target.min(held.saturating_sub(seen.working_set.div_ceil(4) * quarters));
        }
        // An eviction that fell short is tried again, but not in a loop.
        if target < allowed || (settled && seen.resident > target + SLACK) {
            self.cap = Some(target);
            self.last_step = Some(seen.now);
            decision.evict_ram_to = Some(target);
        }

        let calm = self.config.calm_period;
        if let Some(raise) = self.last_raise.take() {
            let too_soon = seen.now - raise < calm.saturating_mul(2 * self.backoff);
            self.backoff = if too_soon { (2 * self.backoff).min(LONGEST_BACKOFF) } else { 1 };
        }
        self.next_raise = seen.now.saturating_add(calm.saturating_mul(self.backoff));
        true
    }

    /// Raises the cap by a quarter of the working set at a time, while two reserves stay free.
    fn recover(&mut self, seen: &Observation, decision: &mut Decision) {
        let Some(cap) = self.cap.filter(|_| seen.now >= self.next_raise) else { return };
        let raised = (cap + seen.working_set.div_ceil(4)).min(seen.fits(2));
        let worthwhile = seen.headroom.map_or(0, |room| room.reserve() / 2).min(seen.working_set / 4);
        if raised < seen.working_set && raised < cap + worthwhile.max(1) {
            self.next_raise = seen.now.saturating_add(self.config.calm_period);
            return;
        }
        self.cap = Some(raised).filter(|&raised| raised < seen.working_set);
        self.last_raise = Some(seen.now);
        self.next_raise = seen.now.saturating_add(self.config.calm_period / 5);
        if self.sleep.is_none() && self.background.is_none() {
            decision.prefetch.get_or_insert(Pool::Ram);
        }
    }
}
