//! Locks and threads: the real ones, or in unit tests the model checker's.

use std::ffi::CStr;

#[cfg(test)]
pub(super) use shuttle::sync::{Condvar, Mutex, MutexGuard};
#[cfg(not(test))]
pub(super) use std::sync::{Condvar, Mutex, MutexGuard};

/// `None` if the system cannot give a thread. The work is then left to a caller that waits for it.
#[cfg(not(test))]
pub(super) fn spawn(
    name: &'static CStr,
    work: impl FnOnce() + Send + 'static,
) -> Option<crate::os::threads::JoinHandle> {
    use crate::os::threads;
    threads::can_start().then(|| threads::spawn(name, work).ok())?
}

#[cfg(test)]
pub(super) fn spawn(_: &CStr, work: impl FnOnce() + Send + 'static) -> Option<shuttle::thread::JoinHandle<()>> {
    (!super::tests::NO_THREADS.get()).then(|| shuttle::thread::spawn(work))
}
