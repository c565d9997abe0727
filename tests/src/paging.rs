//! A pager for tests, and the comparison with stock that most of them make.

use std::cell::Cell;
use std::fmt::Display;

use llama_paging::{EvictReport, Pager, PagerConfig, PagerError};

use crate::assert_identical;
use crate::fixtures::data_folder;

/// The defaults, plus the trap that turns any touch of evicted memory into a crash.
pub fn pager_config() -> PagerConfig {
    PagerConfig::new(data_folder()).with_trap(true)
}

/// A pager with [`pager_config`]. The caller holds [`exclusive`](crate::exclusive).
#[track_caller]
pub fn pager() -> Pager {
    Pager::new(pager_config()).expect("the pager starts")
}

/// Sets the smallest budget that the pager accepts, and returns it. It holds the smallest batch, and not a large one.
#[track_caller]
pub fn set_smallest_budget(pager: &Pager) -> u64 {
    set_smallest(|bytes| pager.set_budget(Some(bytes)))
}

/// Like [`set_smallest_budget`], for whichever budget `set` sets.
#[track_caller]
pub fn set_smallest(set: impl Fn(u64) -> Result<EvictReport, PagerError>) -> u64 {
    let Err(PagerError::BudgetTooSmall { least, .. }) = set(0) else {
        panic!("a budget of nothing was not refused");
    };
    // The error names a budget that works, and most often the smallest. Only if not does the search go on.
    let (mut refused, mut accepted, mut next) = (0, least, least - 1);
    while refused + 1 < accepted {
        *(if set(next).is_ok() { &mut accepted } else { &mut refused }) = next;
        next = refused.midpoint(accepted);
    }
    set(accepted).expect("the budget is accepted");
    accepted
}

/// Runs `program` with no pager and then under one, and checks that it returns the same bits.
///
/// The program's argument does nothing in the first run. In the second it evicts everything, or, on every third
/// call, half of what a full restore would hold.
#[track_caller]
pub fn assert_like_stock(what: impl Display, program: impl Fn(&dyn Fn()) -> Vec<f32>) {
    println!("{what}");
    let expected = program(&|| {});
    let pager = pager();
    let (calls, released, read_at_first_eviction) = (Cell::new(0), Cell::new(0), Cell::new(None));
    let actual = program(&|| {
        calls.set(calls.get() + 1);
        let target = if calls.get() % 3 == 0 { pager.stats().working_set_bytes / 2 } else { 0 };
        let report = pager.evict_to(target).expect("the eviction works");
        released.set(released.get() + report.resident_before.saturating_sub(report.resident_after));
        read_at_first_eviction.set(read_at_first_eviction.get().or(Some(pager.stats().bytes_read)));
    });
    assert_identical(&expected, &actual, &what);
    assert!(released.get() > 0, "{what}: nothing was evicted");
    assert!(read_at_first_eviction.get() < Some(pager.stats().bytes_read), "{what}: nothing was restored");
}
