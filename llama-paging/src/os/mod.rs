//! Every system call that the pager makes: pages, files, waits, threads, and the life of the process.
//!
//! The files here have what all systems share. `unix` and `windows` have the same names for the rest.

mod buffer;
pub(crate) mod files;
mod pages;
mod room;
pub(crate) mod threads;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

pub(crate) use buffer::Buffer;
pub(crate) use files::io_alignment;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) use pages::LooseFrame;
pub(crate) use pages::{HUGE_PAGE, Pages};
pub(crate) use room::Headroom;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use system::loose::LooseFrame;
pub(crate) use system::pages::{Mapping, UNCOMMITTED_READS_AS_ZEROS, page_size, trim_allocator};
pub(crate) use system::process::{Process, at_exit, other_threads_are_gone};
pub(crate) use system::room::SystemMemory;
pub(crate) use system::{address_space, watch};
#[cfg(unix)]
use unix as system;
#[cfg(windows)]
use windows as system;
