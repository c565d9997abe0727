//! Every system call that the pager makes: pages, files, waits, threads, and the life of the process.

pub(crate) mod address_space;
mod buffer;
mod cgroup;
pub(crate) mod files;
mod pages;
mod process;
mod room;
pub(crate) mod threads;
pub(crate) mod watch;

pub(crate) use buffer::Buffer;
pub(crate) use files::ALIGNMENT;
pub(crate) use pages::{HUGE_PAGE, Mapping, Pages, page_size, trim_allocator};
pub(crate) use process::{Process, at_exit};
pub(crate) use room::{Headroom, SystemMemory};
