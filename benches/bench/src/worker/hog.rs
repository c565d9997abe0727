//! A worker that only takes memory.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memmap2::{Advice, MmapMut};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use super::protocol::Growth;

const STEP: usize = 1 << 20;
const SMALLEST_PAGE: usize = 4096;

/// Takes memory at a steady rate, and returns it with the bytes a second that the first quarter reached.
/// Later steps may wait at a cgroup's limit, which says nothing about how fast the hog came.
pub(super) fn grow(growth: Growth) -> Result<(MmapMut, f64)> {
    let mut memory = MmapMut::map_anon(growth.bytes.try_into()?)?;
    let mut noise = vec![0; STEP];
    SmallRng::seed_from_u64(0).fill_bytes(&mut noise);
    if !growth.incompressible {
        // Faults on small pages cannot keep up with a high rate. If the kernel refuses, the rate reached shows it.
        let _ = memory.advise(Advice::HugePage);
    }
    let (start, quarter, mut reached) = (Instant::now(), memory.len() / 4, 0.0);
    for (index, step) in memory.chunks_mut(STEP).enumerate() {
        let due = Duration::from_secs_f64((index * STEP) as f64 / growth.bytes_per_second as f64);
        thread::sleep(due.saturating_sub(start.elapsed()));
        if (1..=quarter).contains(&(index * STEP)) {
            reached = (index * STEP) as f64 / start.elapsed().as_secs_f64();
        }
        if growth.incompressible {
            step.copy_from_slice(&noise[..step.len()]);
        } else {
            step.iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 1);
        }
    }
    Ok((memory, reached))
}
