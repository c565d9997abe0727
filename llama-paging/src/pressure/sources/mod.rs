//! The system's signals, and how much memory is free.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux;

use std::io;
use std::time::{Duration, Instant};

use crate::os::watch::{self, Meaning, Watch};
use crate::os::{Headroom, SystemMemory};

/// How fast another program is assumed to take memory, where the monitor has to look for itself.
const FILL_BYTES_PER_SECOND: f64 = 2e9;
const QUICKEST_LOOK: Duration = Duration::from_millis(50);
pub(super) const SLOWEST_LOOK: Duration = Duration::from_secs(10);
/// A signal that stays raised counts as a stall this often, which is how often PSI reports one.
const RAISED_PERIOD: Duration = Duration::from_secs(2);

/// The default has no source at all.
#[derive(Debug, Default)]
pub(super) struct Sources {
    watches: Vec<Watch>,
    memory: SystemMemory,
    /// Whether some limit would be reached before any watch fires.
    unwatched_limit: bool,
    /// When a raised signal last counted.
    counted_at: Option<Instant>,
}

impl Sources {
    /// Windows raises its signal only when a few dozen MiB are left, and never for a job's limit.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    pub fn of_this_process() -> Self {
        let mut sources = Self { memory: SystemMemory::of_this_process(), unwatched_limit: true, ..Self::default() };
        sources.add("the system's low-memory signal", Watch::low_memory());
        sources
    }

    fn add(&mut self, source: impl std::fmt::Debug, watch: io::Result<Watch>) -> bool {
        match &watch {
            Ok(_) => tracing::debug!(?source, "watching for memory pressure"),
            Err(error) => tracing::info!(?source, %error, "cannot watch for memory pressure here"),
        }
        watch.map(|watch| self.watches.push(watch)).is_ok()
    }

    pub fn headroom(&self) -> Option<Headroom> {
        self.memory.headroom()
    }

    pub fn own_bytes(&self) -> Option<u64> {
        self.memory.own_bytes()
    }

    /// Sleeps until `bell` rings, there is an event, or `timeout` passes.
    pub fn wait(&mut self, bell: &mut Watch, timeout: Option<Duration>) -> io::Result<Vec<Meaning>> {
        if !self.watches.iter().any(Watch::is_raised) {
            return watch::wait(bell, &mut self.watches, timeout);
        }
        let rest = self.counted_at.map_or(Duration::ZERO, |at| RAISED_PERIOD.saturating_sub(at.elapsed()));
        if rest.is_zero() {
            self.counted_at = Some(Instant::now());
            return Ok(vec![Meaning::Stall]);
        }
        watch::wait(bell, &mut Vec::default(), Some(timeout.map_or(rest, |timeout| timeout.min(rest))))
    }

    /// Whether an event is a stall that eviction can relieve.
    pub fn is_stall(&self, meaning: Meaning) -> bool {
        match meaning {
            Meaning::Look => false,
            Meaning::Stall => true,
            #[cfg(any(target_os = "linux", target_os = "android"))]
            Meaning::SystemStall => !self.has_ample_memory(),
        }
    }

    /// When to read the headroom again, if no event would say so in time.
    pub fn next_look(&self, room: Option<Headroom>) -> Option<Duration> {
        let room = room.filter(|_| self.unwatched_limit || self.watches.is_empty())?;
        let until_half_the_reserve = room.free.saturating_sub(room.reserve() / 2) as f64 / FILL_BYTES_PER_SECOND;
        Some(Duration::from_secs_f64(until_half_the_reserve).clamp(QUICKEST_LOOK, SLOWEST_LOOK))
    }
}
