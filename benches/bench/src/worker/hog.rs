//! A worker that only takes memory.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memmap2::MmapMut;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

/// Takes `bytes` at a steady rate, and fills them with what does not compress.
pub(super) fn grow(bytes: u64, bytes_per_second: u64) -> Result<MmapMut> {
    const STEP: usize = 1 << 20;
    let mut memory = MmapMut::map_anon(bytes.try_into()?)?;
    let mut noise = vec![0; STEP];
    SmallRng::seed_from_u64(0).fill_bytes(&mut noise);
    let start = Instant::now();
    for (index, step) in memory.chunks_mut(STEP).enumerate() {
        let due = Duration::from_secs_f64((index * STEP) as f64 / bytes_per_second as f64);
        thread::sleep(due.saturating_sub(start.elapsed()));
        step.copy_from_slice(&noise[..step.len()]);
    }
    Ok(memory)
}
