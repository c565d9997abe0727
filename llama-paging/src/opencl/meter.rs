//! Times the driver's allocations and uploads, for the planner.
//!
//! The threads that are in the driver at one time share that time equally. So the sums add up to how long the driver
//! was busy, and waiting for one another is not counted twice.

use std::sync::Mutex;
use std::time::Instant;

use crate::memory::DriverWork;
use crate::sync::lock;

#[derive(Default)]
pub(super) struct Meter(Mutex<State>);

#[derive(Default)]
struct State {
    callers: u32,
    changed: Option<Instant>,
    /// Seconds that a caller would have been charged, had it been there from the start.
    share: f64,
    work: DriverWork,
}

impl State {
    fn advance(&mut self, now: Instant) -> f64 {
        if let Some(before) = self.changed.replace(now).filter(|_| self.callers > 0) {
            self.share += (now - before).as_secs_f64() / f64::from(self.callers);
        }
        self.share
    }

    /// Returns what to pass to `leave`.
    fn enter(&mut self, now: Instant) -> f64 {
        let share = self.advance(now);
        self.callers += 1;
        share
    }

    /// Returns the caller's seconds.
    fn leave(&mut self, now: Instant, entered: f64) -> f64 {
        let share = self.advance(now);
        self.callers -= 1;
        share - entered
    }
}

impl Meter {
    fn time<T>(&self, call: impl FnOnce() -> T, note: impl FnOnce(&mut DriverWork, f64)) -> T {
        let entered = lock(&self.0).enter(Instant::now());
        let result = call();
        let mut state = lock(&self.0);
        let seconds = state.leave(Instant::now(), entered);
        note(&mut state.work, seconds);
        result
    }

    pub fn allocation<T>(&self, call: impl FnOnce() -> T) -> T {
        self.time(call, |work, seconds| {
            work.allocations += 1;
            work.allocation_seconds += seconds;
        })
    }

    pub fn upload<T>(&self, bytes: usize, call: impl FnOnce() -> T) -> T {
        self.time(call, |work, seconds| {
            work.uploaded_bytes += bytes as u64;
            work.upload_seconds += seconds;
        })
    }

    pub fn take(&self) -> DriverWork {
        std::mem::take(&mut lock(&self.0).work)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn callers_share_the_time_in_which_they_overlap_and_idle_time_is_nobodys() {
        let (mut state, start) = (State::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let (first, second) = (state.enter(at(0)), state.enter(at(1)));
        assert_eq!([state.leave(at(5), first), state.leave(at(7), second)], [3.0, 4.0]);
        let third = state.enter(at(20));
        assert_eq!(state.leave(at(21), third), 1.0);
    }
}
