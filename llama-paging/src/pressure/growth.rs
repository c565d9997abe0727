//! Foresees what other programs will take while an eviction runs.
//!
//! A reserve alone is too short a warning: at 4000 MiB/s, the tenth of a 600 MiB limit is gone in 15 ms.

use std::time::Duration;

use crate::os::Headroom;

/// Time for the monitor to get a core on a busy machine, stop a pass, and free its memory.
const LEAD: Duration = Duration::from_millis(60);
/// Over less time than this, one huge page would look like a flood.
const SHORTEST_SPAN: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug)]
struct Reading {
    at: Duration,
    limit: u64,
    others: u64,
}

#[derive(Debug, Default)]
pub(super) struct Growth {
    last: Option<Reading>,
}

impl Growth {
    /// The bytes that others will take soon, at their rate since the last call. This process holds `own` of the limit.
    pub fn expected(&mut self, at: Duration, room: Headroom, own: u64) -> u64 {
        let now = Reading { at, limit: room.limit, others: room.limit.saturating_sub(room.free + own) };
        let Some(last) = self.last.replace(now).filter(|last| last.limit == now.limit) else { return 0 };
        let taken = now.others.saturating_sub(last.others);
        (taken as f64 * LEAD.div_duration_f64((now.at - last.at).max(SHORTEST_SPAN))) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last forecast of readings, each of a time in ms, a limit, what is free and what this process holds.
    fn after(readings: &[(u64, u64, u64, u64)]) -> u64 {
        let mut growth = Growth::default();
        let read =
            |_, &(ms, limit, free, own)| growth.expected(Duration::from_millis(ms), Headroom { limit, free }, own);
        readings.iter().fold(0, read)
    }

    #[test]
    fn a_neighbour_is_expected_to_keep_its_rate() {
        assert_eq!(after(&[(0, 1000, 500, 400), (6, 1000, 476, 400)]), 240);
        assert_eq!(after(&[(0, 1000, 500, 400), (6, 1000, 576, 300)]), 240);
        assert_eq!(after(&[(0, 1000, 500, 400), (6000, 1000, 476, 400)]), 0);
        assert_eq!(after(&[(0, 1000, 500, 400), (0, 1000, 498, 400)]), 30);
    }

    #[test]
    fn a_restore_or_another_limit_is_no_growth() {
        assert_eq!(after(&[(0, 1000, 500, 400), (6, 1000, 300, 600)]), 0);
        assert_eq!(after(&[(0, 1000, 500, 400), (6, 9000, 500, 400)]), 0);
        assert_eq!(after(&[(0, 1000, 500, 400), (6, 1000, 600, 400)]), 0);
    }
}
