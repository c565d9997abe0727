//! Files on Linux and Android.

use std::ffi::{c_int, c_uint};
use std::fs::{self, File};
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;

use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_setfl, fstatfs};

/// A path that opens the file again, even if it has been renamed or deleted.
pub fn path_to_reopen(file: BorrowedFd<'_>) -> Option<PathBuf> {
    Some(format!("/proc/self/fd/{}", file.as_raw_fd()).into())
}

pub fn path_of(file: BorrowedFd<'_>) -> Option<PathBuf> {
    fs::read_link(path_to_reopen(file)?).ok()
}

/// Returns whether transfers now pass the cache by. Read-ahead would only fill it.
pub fn set_direct(file: &File, on: bool) -> bool {
    let _ = fadvise(file, 0, None, Advice::Random);
    fcntl_setfl(file, if on { OFlags::DIRECT } else { OFlags::empty() }).is_ok() && on && !is_always_buffered(file)
}

/// ext4 and f2fs take `O_DIRECT` for a compressed or encrypted file, and buffer it all the same. From Linux 6.1 they
/// tell. Android kills an app for the call before API level 30.
fn is_always_buffered(_file: &File) -> bool {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};
        let found = statx(_file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
        // QEMU passes on the mask without the alignment, so the alignment alone will not do.
        let special = StatxAttributes::COMPRESSED | StatxAttributes::ENCRYPTED | StatxAttributes::VERITY;
        let found = found.ok().filter(|found| found.stx_attributes.intersects(special));
        found.is_some_and(|found| found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 && found.stx_dio_offset_align == 0)
    }
    #[cfg(target_os = "android")]
    false
}

/// A length of zero means the rest of the file.
pub fn drop_cache(file: &File, offset: u64, len: u64) {
    let _ = fadvise(file, offset, NonZeroU64::new(len), Advice::DontNeed);
}

/// Waits until a buffered write has left the cache's dirty list, so that it can be dropped. `fdatasync` would also
/// write metadata, which on f2fs can take a checkpoint of the whole file system.
pub fn write_back(file: &File, offset: u64, len: u64) -> io::Result<()> {
    const WAIT_WRITE_AND_WAIT: c_uint = 1 | 2 | 4;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    let run = |call: SyncFileRange| unsafe { call(file.as_raw_fd(), offset as i64, len as i64, WAIT_WRITE_AND_WAIT) };
    match sync_file_range().map(run) {
        Some(0) => Ok(()),
        // The kernel reports a failed write only once, so `fdatasync` would now succeed.
        Some(_)
            if matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EIO | libc::ENOSPC | libc::EDQUOT)) =>
        {
            Err(io::Error::last_os_error())
        }
        _ => file.sync_data(),
    }
}

type SyncFileRange = unsafe extern "C" fn(c_int, i64, i64, c_uint) -> c_int;

#[cfg(target_os = "linux")]
fn sync_file_range() -> Option<SyncFileRange> {
    Some(libc::sync_file_range)
}

/// Bionic has it from API level 26, so a library that named it would not link for an earlier one.
#[cfg(target_os = "android")]
fn sync_file_range() -> Option<SyncFileRange> {
    // SAFETY: the name is a C string, and the type is that of the function's declaration.
    static FOUND: std::sync::LazyLock<Option<SyncFileRange>> = std::sync::LazyLock::new(|| unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"sync_file_range".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<SyncFileRange>>(address)
    });
    *FOUND
}

pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
}

pub fn is_in_memory(file: &File) -> bool {
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    fstatfs(file).is_ok_and(|found| TMPFS_AND_RAMFS.contains(&(found.f_type as u32)))
}
