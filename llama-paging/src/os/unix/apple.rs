//! Files on macOS and iOS.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// There is no `/proc`, and opening `/dev/fd/N` only duplicates the descriptor.
pub use path_of as path_to_reopen;

pub fn path_of(file: BorrowedFd<'_>) -> Option<PathBuf> {
    Some(OsString::from_vec(rustix::fs::getpath(file).ok()?.into_bytes()).into())
}

/// Returns whether transfers now pass the cache by.
pub fn set_direct(file: &File, on: bool) -> bool {
    rustix::fs::fcntl_nocache(file, on).is_ok() && on
}

pub fn drop_cache(_file: &File, _offset: u64, _len: u64) {}

pub fn write_back(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    Ok(())
}

/// APFS takes whole blocks of 4096 bytes, and HFS+ has no holes.
pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset: offset as i64, fp_length: len as i64 };
    // SAFETY: the descriptor is open, and the command reads one such structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub fn is_in_memory(_file: &File) -> bool {
    false
}
