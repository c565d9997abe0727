//! Files on a Unix with no direct I/O and no holes.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

pub use path_of as path_to_reopen;

pub fn path_of(_file: BorrowedFd<'_>) -> Option<PathBuf> {
    None
}

pub fn set_direct(_file: &File, _on: bool) -> bool {
    false
}

pub fn drop_cache(_file: &File, _offset: u64, _len: u64) {}

pub fn write_back(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    Ok(())
}

pub fn punch_hole(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn is_in_memory(_file: &File) -> bool {
    false
}
