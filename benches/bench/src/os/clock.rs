//! Time on the clock, and time on a core.

use std::time::Duration;

use anyhow::Result;
use llama_paging_harness::summary::seconds;
use serde::{Deserialize, Serialize};

/// How long a call took.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub seconds: f64,
    /// The calling thread's time on a core, which leaves out its waits for flash.
    pub cpu_seconds: f64,
}

impl Timing {
    pub fn of(work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let before = thread_time()?;
        let seconds = seconds(work)?;
        Ok(Self { seconds, cpu_seconds: (thread_time()? - before).as_secs_f64() })
    }
}

fn thread_time() -> Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`, which outlives it.
    if unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) } != 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}
