//! Whether threads can start, and work that is spread over them.

use std::thread;
pub(crate) use std::thread::sleep;

use super::address_space;
pub(crate) use super::system::threads::{
    JoinHandle, prefer_fast_cores, process_time, spawn, thread_time, wake_promptly,
};
use crate::error::{Result, catch_panic};

/// Whether [`thread_time`] goes on while the thread waits.
pub(crate) const THREAD_TIME_COUNTS_WAITS: bool = cfg!(windows);

/// What a thread that ggml starts maps for its stack, with the usual limit.
pub(crate) const STACK_BYTES: u64 = 8 << 20;

/// Whether there is address space for a thread that allocates. glibc reserves 128 MiB for each, and several may start
/// at once. Callers do the work themselves if not.
pub(crate) fn can_start() -> bool {
    address_space::check(512 << 20).is_ok()
}

/// Runs `work` on each item, on threads of their own as far as they can start. Fails with the first failure.
pub(crate) fn map_in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = |item| catch_panic(|| work(item));
    thread::scope(|scope| {
        let start = |item| can_start().then(|| thread::Builder::new().spawn_scoped(scope, move || work(item)).ok())?;
        let started: Vec<_> = items.iter().map(start).collect();
        let finish = |(item, started): (_, Option<thread::ScopedJoinHandle<'_, _>>)| match started {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => work(item),
        };
        items.iter().zip(started).map(finish).collect()
    })
}

pub(crate) fn available_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}
