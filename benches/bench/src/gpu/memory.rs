//! The device memory that a full eviction gives back.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::pair::{Pair, Side};
use super::results::{Case, Memory};
use crate::worker::{Decoded, Evicted, Held, Request, Worker};
use crate::workload::SPARE_CELLS;

pub(super) fn measure(pair: &mut Pair, case: &mut Case) -> Result<()> {
    // A driver may count every process, so stock must be gone.
    pair.close_stock();
    let tokens = pair.workload.context.min(SPARE_CELLS);
    let ours = pair.conversation(Side::Ours)?;
    // A long batch uses the compute buffers and grows the back end's pools, as an app's prompt would have.
    ours.call::<Decoded>(&Request::Decode { tokens, batch: tokens, keep: false })?;
    let before: Held = ours.call(&Request::Settle)?;
    let driver_before_bytes = steady_driver_bytes(ours)?;
    ours.call::<Evicted>(&Request::Evict(0))?;
    let driver_after_bytes = ours.call(&Request::DriverMemory)?;
    let after: Held = ours.call(&Request::Stats)?;
    case.memory = Some(Memory {
        buffer_bytes: before.on_device(),
        buffer_bytes_left: after.on_device(),
        driver_idle_bytes: pair.idle_driver_bytes,
        driver_before_bytes,
        driver_after_bytes,
        unpaged_bytes: after.unpaged,
    });
    Ok(())
}

/// A driver may take a moment to free the memory of a process that has ended, and the pager must not be credited.
fn steady_driver_bytes(worker: &mut Worker) -> Result<u64> {
    let mut last = worker.call(&Request::DriverMemory)?;
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(100));
        let now = worker.call(&Request::DriverMemory)?;
        if now >= last {
            return Ok(now);
        }
        last = now;
    }
    Ok(last)
}
