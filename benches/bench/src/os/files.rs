//! The page cache.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use anyhow::{Context, Result};
use memmap2::MmapRaw;

use super::memory;

/// Drops a file from the page cache, but for the pages that a process has mapped.
pub(crate) fn make_cold(path: &Path) -> Result<()> {
    let drop_cache = || {
        let file = File::open(path)?;
        file.sync_all()?;
        // SAFETY: the descriptor is open, and the call touches no memory.
        match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    };
    drop_cache().with_context(|| format!("cannot drop {} from the page cache", path.display()))
}

/// The same for every file under a folder.
pub(crate) fn make_all_cold(folder: &Path) -> Result<()> {
    folder.read_dir()?.try_for_each(|entry| {
        let path = entry?.path();
        if path.is_dir() { make_all_cold(&path) } else { make_cold(&path) }
    })
}

/// Reads a file into the page cache, at this process's expense.
pub(crate) fn make_warm(path: &Path) -> Result<()> {
    make_cold(path)?;
    let read =
        File::open(path).and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut io::sink()));
    read.map(drop).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a file into the page cache from start to end, with enough requests in flight to keep a disk busy.
pub(crate) fn read_ahead(path: &Path) -> Result<()> {
    const READERS: usize = 8;
    const REQUEST_BYTES: usize = 4 << 20;
    let next = AtomicU64::new(0);
    let reader = || {
        let (file, mut buffer) = (File::open(path)?, vec![0; REQUEST_BYTES]);
        while file.read_at(&mut buffer, next.fetch_add(REQUEST_BYTES as u64, Ordering::Relaxed))? > 0 {}
        io::Result::Ok(())
    };
    let read = thread::scope(|scope| {
        let readers = [(); READERS].map(|()| scope.spawn(reader));
        readers.into_iter().try_for_each(|reader| reader.join().expect("a reader does not panic"))
    });
    read.with_context(|| format!("cannot read {}", path.display()))
}

/// How much of a file the page cache holds.
pub(crate) fn cached_bytes(path: &Path) -> Result<u64> {
    let count = || {
        let file = File::open(path)?;
        if file.metadata()?.len() == 0 {
            return Ok(0);
        }
        let map: MmapRaw = memmap2::MmapOptions::new().map_raw_read_only(&file)?;
        memory::resident_pages(map.as_ptr() as usize, map.len()).map(|pages| (pages * memory::page_size()) as u64)
    };
    count().with_context(|| format!("cannot count the cached pages of {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_written_file_is_cached_until_it_is_made_cold() {
        // Beside the test program, since the temporary folder may be a tmpfs.
        let mut file = tempfile::NamedTempFile::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        assert_eq!(cached_bytes(file.path()).unwrap(), 0);
        file.write_all(&vec![1; 1 << 20]).unwrap();
        assert_eq!(cached_bytes(file.path()).unwrap(), 1 << 20);
        make_cold(file.path()).unwrap();
        assert_eq!(cached_bytes(file.path()).unwrap(), 0);
        read_ahead(file.path()).unwrap();
        assert_eq!(cached_bytes(file.path()).unwrap(), 1 << 20);
    }
}
