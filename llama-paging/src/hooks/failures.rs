//! How an error gets past llama.cpp, which can only say that a call failed.

use std::cell::{Cell, RefCell};

use crate::error::{PagerError, Result, catch_panic};

thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static LAST_ERROR: RefCell<Option<PagerError>> = const { RefCell::new(None) };
}

/// How many failures this thread has had.
pub(super) fn count() -> u64 {
    COUNT.get()
}

pub(crate) fn take_error() -> Option<PagerError> {
    LAST_ERROR.try_with(RefCell::take).ok()?
}

/// Runs a hook's work. An error or a panic is counted, kept for [`take_error`], and gives `on_failure`.
pub(super) fn guard<T>(on_failure: T, work: impl FnOnce() -> Result<T>) -> T {
    catch_panic(work).unwrap_or_else(|error| {
        COUNT.set(COUNT.get() + 1);
        // A hook can run while a thread's locals are being destroyed.
        let _ = LAST_ERROR.try_with(|last| last.replace(Some(error)));
        on_failure
    })
}
