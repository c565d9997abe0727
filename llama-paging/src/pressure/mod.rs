//! Eviction driven by signals from the operating system.
//!
//! A [`Monitor`] gives memory back in steps while it is short, takes it again once
//! things have been calm, and evicts after an idle timeout or when the app goes to the background.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use llama_paging::pressure::{Monitor, MonitorConfig};
//! use llama_paging::{Pager, PagerConfig};
//!
//! let pager = Pager::new(PagerConfig::new("cache"))?;
//! let monitor = Monitor::start(&pager, MonitorConfig::new().with_idle_timeout(Duration::from_secs(300)))?;
//! monitor.on_background(); // Returns at once.
//! monitor.on_foreground();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Signals on Linux
//!
//! | source | use |
//! |---|---|
//! | systemd's `MEMORY_PRESSURE_WATCH` | one step for each event; replaces PSI, and `/dev/null` turns PSI off. One that names another service's cgroup is ignored |
//! | PSI, of the system and of a limited cgroup v2 | one step for each 2 s in which tasks stalled for 150 ms |
//! | the limits of the process's cgroup and its ancestors, v1 or v2 | keeps a tenth of the limit free, at most 512 MiB, and what others will take in 60 ms at their rate |
//! | `MemAvailable` | the same, for the whole machine |
//!
//! These are about RAM, so they leave a discrete card as it is. The idle timeout and the background free the card too.
//!
//! The monitor's thread sleeps until the kernel wakes it. It sets a timer only for the idle
//! timeout, in the background, while it holds the budget down, and where no event would come in
//! time: with none of the first three sources, or under a cgroup v2 `memory.max` with no
//! `memory.high`. There it looks more often the less memory is free.
//!
//! # Signals on Windows, macOS and iOS
//!
//! | source | use |
//! |---|---|
//! | Windows' low-memory notification, Apple's memory pressure source | one step at once, and one for each 2 s that it lasts |
//! | on Windows, available RAM, the limits of the process's job, and the commit limit if there is no page file | as for `MemAvailable`, by a timer |

mod growth;
mod policy;
mod runner;
mod sources;

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use self::policy::Signal;
use self::runner::Runner;
use self::sources::Sources;
use crate::Pager;
use crate::os::Process;
use crate::os::threads::{self, JoinHandle};
use crate::os::watch::Bell;

/// What a [`Monitor`] reacts to.
#[derive(Clone, Debug)]
#[must_use]
pub struct MonitorConfig {
    idle_timeout: Option<Duration>,
    calm_period: Duration,
    background_bytes: u64,
    system_signals: bool,
}

impl Default for MonitorConfig {
    fn default() -> Self {
        Self { idle_timeout: None, calm_period: Duration::from_secs(5), background_bytes: 0, system_signals: true }
    }
}

impl MonitorConfig {
    /// The shortest timer, so that no setting makes the monitor spin.
    const SHORTEST: Duration = Duration::from_millis(50);

    /// Follows the system's signals, with no idle timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Evicts everything once no decode has run for this long, at least 50 ms. Conversations are
    /// kept, and the next decode restores what it needs.
    pub fn with_idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout.max(Self::SHORTEST)), ..self }
    }

    /// How long pressure must stay away before memory is taken back: 5 s by default, and at least
    /// 50 ms. The wait doubles, up to 32 times this, whenever pressure returns right after that.
    pub fn with_calm_period(self, period: Duration) -> Self {
        Self { calm_period: period.max(Self::SHORTEST), ..self }
    }

    /// How many bytes [`Monitor::on_background`] keeps. The default is none.
    pub fn with_background_bytes(self, bytes: u64) -> Self {
        Self { background_bytes: bytes, ..self }
    }

    /// With `false`, the monitor reads nothing from the system, and follows only the idle timeout
    /// and the calls on [`Monitor`].
    pub fn with_system_signals(self, enabled: bool) -> Self {
        Self { system_signals: enabled, ..self }
    }
}

/// A thread that evicts under memory pressure. Its methods never block, so a UI thread may call them.
///
/// Under pressure it bounds resident bytes as a budget does, so decodes stream. Its bound gives way
/// to a decode that needs more, and [`Pager::budget`] stays the app's own. Dropping the monitor
/// waits for an eviction that is under way, and lifts the bound. Run one monitor at a time.
#[derive(Debug)]
#[must_use = "the monitor stops when it is dropped"]
pub struct Monitor {
    owner: Process,
    /// `None` once the monitor is being dropped.
    thread: Option<MonitorThread>,
}

#[derive(Debug)]
struct MonitorThread {
    signals: mpsc::Sender<Signal>,
    bell: Bell,
    handle: JoinHandle,
}

impl Monitor {
    /// Starts watching. A source that is missing or forbidden is passed over, with a `tracing` event.
    ///
    /// # Errors
    ///
    /// If the system refuses a thread or a file descriptor, or the pager is that of a parent process.
    pub fn start(pager: &Pager, config: MonitorConfig) -> io::Result<Self> {
        pager.engine().map_err(io::Error::other)?;
        let (bell, rung) = Bell::new()?;
        let (signals, received) = mpsc::channel();
        let sources = if config.system_signals { Sources::of_this_process() } else { Sources::default() };
        let runner = Runner::new(pager.clone(), config, sources, rung, received);
        let handle = threads::spawn(c"paging-monitor", || runner.run())?;
        Ok(Self { owner: Process::current(), thread: Some(MonitorThread { signals, bell, handle }) })
    }

    /// The app is no longer visible: starts evicting now, before the process can be frozen. What a
    /// decode restores in the background is evicted again 5 s after it.
    pub fn on_background(&self) {
        self.send(Signal::Background);
    }

    /// The app is visible again: starts restoring, as far as pressure allows.
    pub fn on_foreground(&self) {
        self.send(Signal::Foreground);
    }

    /// Takes the level of Android's `onTrimMemory`.
    ///
    /// | level | effect |
    /// |---|---|
    /// | 5, `RUNNING_MODERATE` | gives up a quarter of the working set |
    /// | 10, `RUNNING_LOW` | gives up half |
    /// | 15, `RUNNING_CRITICAL` | gives up everything, and decodes stream |
    /// | 20, `UI_HIDDEN` | as [`Monitor::on_background`] |
    /// | 40, `BACKGROUND`, and above | the same, but keeps nothing |
    ///
    /// A level between two counts as the lower. From Android 14 only 20 and 40 are sent.
    pub fn on_trim_memory(&self, level: i32) {
        if let Some(signal) = Signal::from_trim_level(level) {
            self.send(signal);
        }
    }

    fn send(&self, signal: Signal) {
        if let Some(thread) = self.thread.as_ref().filter(|_| !self.owner.is_ancestor())
            && thread.signals.send(signal).is_ok()
        {
            thread.bell.ring();
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.send(Signal::Stop);
        let thread = self.thread.take();
        if self.owner.is_ancestor() {
            std::mem::forget(thread);
        } else if thread.is_some_and(|thread| thread.handle.join().is_err()) {
            tracing::error!("the pressure monitor panicked");
        }
    }
}
