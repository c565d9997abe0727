//! Ctrl-C ends a run through its errors, so that cgroups and scratch files are removed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Makes SIGINT and SIGTERM fail the next [`check`]. A second Ctrl-C ends the process at once.
pub fn catch() -> Result<()> {
    flag::register_conditional_default(SIGINT, ASKED.clone())?;
    flag::register(SIGINT, ASKED.clone())?;
    flag::register(SIGTERM, ASKED.clone())?;
    Ok(())
}

/// Fails once the run has been asked to stop.
pub fn check() -> Result<()> {
    ensure!(!ASKED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
