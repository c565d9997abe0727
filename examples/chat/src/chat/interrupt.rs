//! Ctrl-C stops the work in hand.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::SIGINT;
use signal_hook::flag;

pub struct Interrupt {
    pressed: Arc<AtomicBool>,
    is_idle: Arc<AtomicBool>,
}

/// Work that Ctrl-C may stop, until this is dropped.
pub struct Stoppable<'a>(&'a Interrupt);

impl Interrupt {
    /// With `ends_when_idle`, Ctrl-C ends the program while there is nothing to stop. At a terminal it must not:
    /// a batch can take seconds to stop, and people press again.
    pub fn install(ends_when_idle: bool) -> io::Result<Self> {
        let interrupt = Self { pressed: Arc::default(), is_idle: Arc::new(AtomicBool::new(true)) };
        flag::register(SIGINT, Arc::clone(&interrupt.pressed))?;
        if ends_when_idle {
            flag::register_conditional_default(SIGINT, Arc::clone(&interrupt.is_idle))?;
        }
        Ok(interrupt)
    }

    pub fn begin(&self) -> Stoppable<'_> {
        self.pressed.store(false, Ordering::Relaxed);
        self.is_idle.store(false, Ordering::Relaxed);
        Stoppable(self)
    }
}

impl Stoppable<'_> {
    pub fn is_stopped(&self) -> bool {
        self.0.pressed.load(Ordering::Relaxed)
    }
}

impl Drop for Stoppable<'_> {
    fn drop(&mut self) {
        self.0.is_idle.store(true, Ordering::Relaxed);
    }
}
