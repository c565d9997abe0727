//! Locks and threads: the real ones, or in unit tests the model checker's.

#[cfg(test)]
pub(super) use shuttle::{
    sync::{Condvar, Mutex, MutexGuard},
    thread,
};
#[cfg(not(test))]
pub(super) use std::{
    sync::{Condvar, Mutex, MutexGuard},
    thread,
};

/// `None` if the system cannot give a thread. The work is then left to a caller that waits for it.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Option<thread::JoinHandle<()>> {
    #[cfg(test)]
    if super::tests::NO_THREADS.get() {
        return None;
    }
    crate::os::threads::can_start().then(|| thread::Builder::new().name(name.into()).spawn(work).ok())?
}
