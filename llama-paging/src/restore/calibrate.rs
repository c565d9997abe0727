//! First measurements of the CPU and of flash, for before there has been a real restore.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::ModelFile;
use crate::codec::{self, BLOCK_TOKENS, BlockShape, Format, Role};
use crate::error::Result;
use crate::layout::FRAME;
use crate::os::Buffer;
use crate::os::threads::{map_in_parallel, thread_time};
use crate::store::checksum;
use crate::sync::lock;

const DEPTHS: [usize; 4] = [1, 2, 4, 8];
const REQUEST: usize = 1 << 20;
const BYTES_PER_DEPTH: u64 = 48 << 20;
const TIME_PER_DEPTH: Duration = Duration::from_millis(150);
/// The smallest file that is worth measuring on.
pub(crate) const SURVEY_BYTES: u64 = BYTES_PER_DEPTH * DEPTHS.len() as u64;
pub(crate) const SURVEY_STAGING: u64 = (REQUEST * DEPTHS[DEPTHS.len() - 1]) as u64;

/// One core's time to turn a held block into a byte in fresh memory.
pub(crate) fn seconds_per_byte(format: Format) -> Option<f64> {
    let shape = BlockShape { role: Role::Key, channels: 256, transposed: false };
    // Values that spread about zero, as keys do.
    let value = |i: usize| (checksum(&i.to_le_bytes()).count_ones() as f32 - 32.0) / 4.0 + (i % 97) as f32 / 397.0;
    let block: Vec<u8> =
        (0..shape.channels * BLOCK_TOKENS).flat_map(|i| half::f16::from_f32(value(i)).to_le_bytes()).collect();
    let held = codec::encode(format, shape, &block).or((format == Format::Raw).then(|| block.clone()))?;

    let mut memory = Buffer::new(FRAME).ok()?;
    let start = thread_time();
    for out in memory.chunks_exact_mut(block.len()) {
        black_box(checksum(&held));
        codec::decode(format, shape, &held, out).ok()?;
    }
    Some((thread_time() - start) / FRAME as f64).filter(|&seconds| seconds > 0.0)
}

/// The best number of reads in flight, and the speed that it gave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Survey {
    pub depth: usize,
    pub bytes: u64,
    pub seconds: f64,
}

/// Reads a different part of `file` at each depth. `None` if other work got in the way.
pub(crate) fn survey(file: &ModelFile, disturbed: &(dyn Fn() -> bool + Sync)) -> Result<Option<Survey>> {
    let mut trials = Vec::new();
    for (trial, depth) in DEPTHS.into_iter().enumerate() {
        let buffers = (0..depth).map(|_| Buffer::new(REQUEST).map(Mutex::new)).collect::<Result<Vec<_>>>()?;
        // Page faults are no part of what flash costs.
        buffers.iter().for_each(|buffer| lock(buffer).fill(1));
        let (next, bytes, start) = (AtomicU64::new(0), AtomicU64::new(0), Instant::now());
        let read = |buffer: &Mutex<Buffer>| loop {
            let offset = next.fetch_add(REQUEST as u64, Relaxed);
            if disturbed() || offset >= BYTES_PER_DEPTH || start.elapsed() > TIME_PER_DEPTH {
                return Ok(());
            }
            file.read(&mut lock(buffer), trial as u64 * BYTES_PER_DEPTH + offset)?;
            bytes.fetch_add(REQUEST as u64, Relaxed);
        };
        map_in_parallel(&buffers, read)?;
        trials.push(Survey { depth, bytes: bytes.into_inner(), seconds: start.elapsed().as_secs_f64() });
        if disturbed() {
            return Ok(None);
        }
    }
    Ok(best(&trials))
}

/// The least depth within 3% of the fastest. One at a time would leave flash idle while pages are faulted in.
fn best(trials: &[Survey]) -> Option<Survey> {
    let rate = |trial: &Survey| trial.bytes as f64 / trial.seconds;
    let fastest = trials.iter().map(rate).fold(0.0, f64::max);
    let trial = trials.iter().find(|trial| rate(trial) >= 0.97 * fastest)?;
    Some(Survey { depth: trial.depth + 1, ..*trial })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depth_is_one_past_where_flash_stops_gaining() {
        let depth = |seconds: [f64; 4]| {
            let trials: Vec<_> =
                DEPTHS.into_iter().zip(seconds).map(|(depth, seconds)| Survey { depth, bytes: 1, seconds }).collect();
            best(&trials).unwrap().depth
        };
        assert_eq!(depth([1.0, 0.6, 0.4, 0.399]), 5);
        assert_eq!(depth([1.0, 1.1, 1.4, 1.4]), 2);
    }
}
