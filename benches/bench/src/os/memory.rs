//! A process's memory and I/O, from `/proc`.

use std::collections::HashSet;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};

use super::{field, files};

/// Anonymous and shared memory of process `pid`, plus the page cache of `model` and of every file
/// that the process holds open in `store`, deleted or not. The program's own code is left out.
pub(crate) fn charged_bytes(pid: u32, model: &Path, store: &Path) -> Result<u64> {
    let mut bytes = anonymous_bytes(pid)? + files::cached_bytes(model)?;
    let mut seen = HashSet::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd")).context("cannot list the worker's files")? {
        let link = entry?.path();
        if fs::read_link(&link).is_ok_and(|target| target.starts_with(store))
            && fs::metadata(&link).is_ok_and(|file| file.is_file() && seen.insert(file.ino()))
        {
            bytes += files::cached_bytes(&link)?;
        }
    }
    Ok(bytes)
}

pub(crate) fn anonymous_bytes(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).context("cannot read the worker's status")?;
    // Sandboxes such as gVisor give only the total.
    let anonymous = field(&status, "RssAnon").or_else(|| field(&status, "VmRSS"));
    Ok((anonymous.context("the worker's status has no memory figure")? + field(&status, "RssShmem").unwrap_or(0)) << 10)
}

/// Makes [`peak_bytes`] count from now on.
pub(crate) fn reset_peak(pid: u32) -> io::Result<()> {
    fs::write(format!("/proc/{pid}/clear_refs"), "5")
}

/// The most memory that a process has had in RAM, with its code and other mapped files.
pub(crate) fn peak_bytes(pid: u32) -> Option<u64> {
    Some(field(&fs::read_to_string(format!("/proc/{pid}/status")).ok()?, "VmHWM")? << 10)
}

pub(super) fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// How many pages of a range in this process are in RAM. It must start on a page.
pub(super) fn resident_pages(address: usize, len: usize) -> io::Result<usize> {
    let mut pages = vec![0u8; len.div_ceil(page_size())];
    // SAFETY: the kernel does not touch the range, and `pages` has a byte for each of its pages.
    if unsafe { libc::mincore(address as *mut libc::c_void, len, pages.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages.iter().filter(|&&state| state & 1 == 1).count())
}

/// Whether every whole page of a range in this process is in RAM.
pub(crate) fn is_resident(address: usize, len: usize) -> Result<bool> {
    let start = address.next_multiple_of(page_size());
    let pages = (address + len).saturating_sub(start) / page_size();
    Ok(resident_pages(start, pages * page_size())? == pages)
}

/// Bytes that a process has read from storage and written to it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub read: u64,
    pub written: u64,
}

/// `None` where the kernel keeps no such account.
pub(crate) fn traffic(pid: u32) -> Option<Traffic> {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    Some(Traffic { read: field(&io, "read_bytes")?, written: field(&io, "write_bytes")? })
}

fn meminfo(key: &str) -> u64 {
    fs::read_to_string("/proc/meminfo").ok().and_then(|info| field(&info, key)).unwrap_or(0) << 10
}

pub(crate) fn available_bytes() -> u64 {
    meminfo("MemAvailable")
}

pub(crate) fn free_swap_bytes() -> u64 {
    meminfo("SwapFree")
}

/// The RAM that all zram devices take.
pub(crate) fn zram_bytes() -> u64 {
    let used = |device: fs::DirEntry| {
        fs::read_to_string(device.path().join("mm_stat")).ok()?.split_whitespace().nth(2)?.parse::<u64>().ok()
    };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(used).sum()
}

/// Has the kernel reclaim this process's heap, anonymous mappings and mappings of `model`.
pub(crate) fn page_out(model: &Path) -> Result<()> {
    for range in mappings(|name| name.is_empty() || name == "[heap]" || Path::new(name) == model)? {
        // SAFETY: paging out changes no contents. A mapping that refuses it shows in the memory kept.
        unsafe { libc::madvise(range.start as *mut libc::c_void, range.len(), libc::MADV_PAGEOUT) };
    }
    Ok(())
}

/// Takes the pages of `model` out of this process, which keeps its mapping and reads them again as it touches them.
pub(crate) fn drop_mapped_pages(model: &Path) -> Result<()> {
    for range in mappings(|name| Path::new(name) == model)? {
        // SAFETY: llama.cpp maps its model read-only, so every page that is dropped reads the same from the file.
        if unsafe { libc::madvise(range.start as *mut libc::c_void, range.len(), libc::MADV_DONTNEED) } != 0 {
            return Err(io::Error::last_os_error()).context("cannot drop the model's pages");
        }
    }
    Ok(())
}

/// The addresses of this process's mappings whose names are `wanted`.
fn mappings(wanted: impl Fn(&str) -> bool) -> Result<Vec<Range<usize>>> {
    let mut ranges = Vec::new();
    for line in fs::read_to_string("/proc/self/maps")?.lines() {
        let mut words = line.splitn(6, ' ');
        let (range, name) = (words.next().unwrap_or_default(), words.nth(4).unwrap_or_default().trim());
        if wanted(name) {
            let (start, end) = range.split_once('-').context("a mapping has no range")?;
            ranges.push(usize::from_str_radix(start, 16)?..usize::from_str_radix(end, 16)?);
        }
    }
    Ok(ranges)
}
