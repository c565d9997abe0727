//! A pager for tests, and the comparison with stock that most of them make.

use std::cell::Cell;
use std::fmt::Display;

use llama_paging::{Pager, PagerConfig};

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
