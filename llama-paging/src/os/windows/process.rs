//! Exits. Windows has no forks.

use std::sync::OnceLock;

use libloading::os::windows::Library;

/// The process that made something, which is always the running one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process;

impl Process {
    pub fn current() -> Self {
        Self
    }

    pub fn is_ancestor(self) -> bool {
        false
    }
}

/// `RtlDllShutdownInProgress`, which has no import library.
static IS_SHUTTING_DOWN: OnceLock<Option<extern "system" fn() -> u8>> = OnceLock::new();

/// Has `exit` call `handler` before it destroys any C++ static that exists now.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the type is that of the function's declaration, and ntdll is never unloaded.
    IS_SHUTTING_DOWN.get_or_init(|| unsafe {
        Some(*Library::open_already_loaded("ntdll.dll").ok()?.get(b"RtlDllShutdownInProgress\0").ok()?)
    });
    // SAFETY: the C library also runs the handler if the library that holds it is unloaded.
    if unsafe { libc::atexit(handler) } != 0 {
        tracing::warn!("cannot register an exit handler: drop all models before the process exits");
    }
}

/// `ExitProcess` ends all other threads before it runs a DLL's exit handlers, so their locks may be held for good.
pub(crate) fn other_threads_are_gone() -> bool {
    IS_SHUTTING_DOWN.get().copied().flatten().is_some_and(|ask| ask() != 0)
}
