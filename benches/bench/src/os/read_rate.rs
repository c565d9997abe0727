//! How fast the disk reads, measured with none of the pager's code.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use serde::Serialize;

use super::files;

const TRIAL_BYTES: u64 = 256 << 20;
const FINAL_BYTES: u64 = 2 << 30;

/// A way to read a file from start to end, and its speed.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct ReadRate {
    pub bytes_per_second: f64,
    pub request_bytes: usize,
    pub depth: usize,
    /// Whether the file system took `O_DIRECT`.
    pub direct: bool,
}

impl ReadRate {
    /// Tries request sizes and depths briefly, and reads the file with the best two.
    pub fn measure(path: &Path) -> Result<Self> {
        let mut trials = Vec::new();
        for (request_bytes, depth) in [(1 << 20, 2), (1 << 20, 4), (1 << 20, 16), (4 << 20, 2), (4 << 20, 8)] {
            trials.push(read(path, request_bytes, depth, TRIAL_BYTES)?);
        }
        trials.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        let [first, second] = [0, 1].map(|n| read(path, trials[n].request_bytes, trials[n].depth, FINAL_BYTES));
        Ok(first?.or_faster(second?))
    }

    /// Reads the file once more in the same way, and keeps the better rate.
    pub fn measure_again(self, path: &Path) -> Result<Self> {
        Ok(self.or_faster(read(path, self.request_bytes, self.depth, FINAL_BYTES)?))
    }

    fn or_faster(self, other: Self) -> Self {
        if other.bytes_per_second > self.bytes_per_second { other } else { self }
    }
}

fn read(path: &Path, request_bytes: usize, depth: usize, limit: u64) -> Result<ReadRate> {
    files::make_cold(path)?;
    let run = || {
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
        let (file, direct) = direct.map(|file| (file, true)).or_else(|_| File::open(path).map(|file| (file, false)))?;
        let end = file.metadata()?.len().min(limit);
        let mut buffers = MmapMut::map_anon(request_bytes * depth)?;
        // Small pages work too, only slower.
        let _ = buffers.advise(Advice::HugePage);
        buffers.fill(1);

        let next = AtomicU64::new(0);
        let reader = |buffer: &mut [u8]| {
            let mut total = 0;
            loop {
                let offset = next.fetch_add(request_bytes as u64, Ordering::Relaxed);
                if offset >= end {
                    return io::Result::Ok(total);
                }
                total += file.read_at(buffer, offset)?;
            }
        };
        let start = Instant::now();
        let total = thread::scope(|scope| {
            let readers: Vec<_> = buffers.chunks_mut(request_bytes).map(|part| scope.spawn(|| reader(part))).collect();
            readers.into_iter().map(|reader| reader.join().expect("a reader does not panic")).sum::<io::Result<usize>>()
        })?;
        let bytes_per_second = total as f64 / start.elapsed().as_secs_f64();
        io::Result::Ok(ReadRate { bytes_per_second, request_bytes, depth, direct })
    };
    run().with_context(|| format!("cannot measure the read rate of {}", path.display()))
}
