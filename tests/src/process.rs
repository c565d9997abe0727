//! What Linux says that this process holds, as a check on the pager's own figures.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

/// Resident anonymous memory, after the allocator has given back what it can.
pub fn anonymous_bytes() -> u64 {
    // SAFETY: no preconditions.
    unsafe { libc::malloc_trim(0) };
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup").expect("/proc is mounted");
    let line = totals.lines().find_map(|line| line.strip_prefix("Anonymous:")).expect("smaps has the figure");
    line.trim_end_matches("kB").trim().parse::<u64>().expect("the figure is a number") * 1024
}

/// How much of a file is in the page cache.
pub fn cached_bytes(path: impl AsRef<Path>) -> u64 {
    let file = File::open(path).expect("the file opens");
    let len = file.metadata().expect("the file has a size").len() as usize;
    if len == 0 {
        return 0;
    }
    // SAFETY: the mapping is new, is never read and is removed here; `pages` has a byte for each of its pages.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let mut pages = vec![0_u8; len.div_ceil(page)];
        let map = libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(map, libc::MAP_FAILED, "mmap: {}", std::io::Error::last_os_error());
        assert_eq!(libc::mincore(map, len, pages.as_mut_ptr()), 0, "mincore: {}", std::io::Error::last_os_error());
        libc::munmap(map, len);
        (pages.iter().filter(|&&flags| flags & 1 != 0).count() * page) as u64
    }
}

/// Disk space under all files in `folder` that this process has open, unlinked ones included.
pub fn open_file_bytes(folder: impl AsRef<Path>) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let folder = folder.as_ref().canonicalize().expect("the folder exists");
    let descriptors = std::fs::read_dir("/proc/self/fd").expect("/proc is mounted").flatten().map(|entry| entry.path());
    let inside = descriptors.filter(|link| link.read_link().is_ok_and(|target| target.starts_with(&folder)));
    let files: std::collections::HashMap<_, _> =
        inside.filter_map(|link| link.metadata().ok()).map(|file| (file.ino(), file.blocks() * 512)).collect();
    files.values().sum()
}

/// A size from `/proc/self/status`, such as `VmSize`.
pub fn status_bytes(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let line =
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).expect("there is such a figure");
    line.trim_end_matches("kB").trim().parse::<u64>().expect("the figure is a number") * 1024
}

/// Makes `VmHWM`, the peak of resident memory, start again from what is in use now, and returns that.
pub fn reset_peak_memory() -> u64 {
    // SAFETY: no preconditions.
    unsafe { libc::malloc_trim(0) };
    std::fs::write("/proc/self/clear_refs", "5").expect("the peak can be reset");
    status_bytes("VmHWM")
}

/// Sets the soft limit on a resource, or lifts it to the hard one. It holds for the whole process.
pub fn set_limit(resource: libc::__rlimit_resource_t, bytes: Option<u64>) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid for both calls.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = bytes.unwrap_or(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}
