//! The checks that most tests share.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use llama_paging::{EvictReport, Pager, PagerError, Stats};
use llama_paging_tests::*;

use crate::device::{Device, Kind};

/// What the device's target and budget bound.
pub fn on_device(stats: &Stats) -> u64 {
    stats.device_bytes + stats.device_scratch_bytes
}

/// The host's pinned compute buffer is never paged, so that is the one shortfall that a healthy eviction may have.
#[track_caller]
pub fn assert_complete(report: &EvictReport) {
    assert!(matches!(report.shortfall, None | Some(PagerError::NotPageable { .. })), "{report:?}");
}

/// Checks an idle pager's figures against each other, and against the fake's own count.
#[track_caller]
pub fn assert_adds_up(device: Device, pager: &Pager) {
    let stats = pager.stats();
    let Stats { weight_bytes, kv_bytes, compressed_bytes, scratch_bytes, page_cache_bytes, .. } = stats;
    let parts = weight_bytes + kv_bytes + compressed_bytes + scratch_bytes + page_cache_bytes;
    assert_eq!(stats.resident_bytes, parts, "{stats:?}");
    assert!(stats.device_bytes <= weight_bytes + kv_bytes && stats.device_scratch_bytes <= scratch_bytes, "{stats:?}");
    if device.kind == Kind::Fake {
        // The shared granule of zeros belongs to no buffer.
        let used = device.driver_bytes();
        assert!(used.abs_diff(on_device(&stats)) <= device.granule(), "the fake counts {used} bytes: {stats:?}");
    }
}

/// Runs `program` with no pager and then under one, and checks that it returns the same bits.
///
/// The program's argument does nothing in the first run. In the second it evicts, in turn: everything, all of the
/// device, half of everything, and half of the device.
#[track_caller]
pub fn assert_survives(device: Device, what: impl Display, program: impl Fn(&dyn Fn()) -> Vec<f32>) {
    println!("{what}");
    let expected = program(&|| {});
    let pager = device.pager();
    let (calls, released, first_read) = (Cell::new(0), Cell::new(0), Cell::new(None));
    let actual = program(&|| {
        let (call, stats) = (calls.replace(calls.get() + 1) % 4, pager.stats());
        let (report, most_on_device) = match call {
            0 => (pager.evict_to(0), 0),
            1 => (pager.evict_device_to(0), 0),
            2 => (pager.evict_to(stats.resident_bytes / 2), stats.resident_bytes / 2),
            _ => (pager.evict_device_to(on_device(&stats) / 2), on_device(&stats) / 2),
        };
        let report = report.expect("the eviction works");
        assert_complete(&report);
        assert!(report.device_after <= most_on_device.max(device.floor()), "{what}, eviction {call}: {report:?}");
        assert_adds_up(device, &pager);
        released.set(released.get() + report.device_before.saturating_sub(report.device_after));
        first_read.set(first_read.get().or(Some(pager.stats().bytes_read)));
    });
    assert_identical(&expected, &actual, &what);
    assert!(released.get() > 0, "{what}: nothing left the device");
    let stats = pager.stats();
    assert!(first_read.get() < Some(stats.bytes_read), "{what}: nothing was restored");
    assert_eq!((on_device(&stats), stats.compressed_bytes), (0, 0), "{what}: memory outlives the model: {stats:?}");
}

/// Runs `work`, while another thread calls `step` again and again.
pub fn alongside<T>(mut step: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);

    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                step();
            }
        });
        work()
    })
}

/// Runs `work`, and also returns the most that `measure` gave while it ran or at its end.
pub fn with_peak<T>(measure: impl Fn() -> u64 + Sync, work: impl FnOnce() -> T) -> (T, u64) {
    let mut peak = 0;
    let sample = || {
        peak = peak.max(measure());
        thread::sleep(Duration::from_micros(200));
    };
    let result = alongside(sample, work);
    (result, peak.max(measure()))
}
