//! Waiting for another thread.

use std::time::{Duration, Instant};

/// Polls until `holds` does, and says whether that happened. The limit only keeps a failure from being a hang.
#[must_use]
pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > Duration::from_secs(120) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}
