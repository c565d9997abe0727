//! Forks and exits.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

/// Grows in each forked child. A process id would not do, since ids are used again.
static GENERATION: AtomicU64 = AtomicU64::new(0);

const NO_FILE: RawFd = -1;
/// A pager locks one file, and a process has one pager.
static CLOSED_IN_CHILD: [AtomicI32; 8] = [const { AtomicI32::new(NO_FILE) }; 8];

/// The process that made something.
///
/// A forked child has copies of its parent's locks but none of its threads, and shares its files. So the child must
/// neither use nor clean up what it has inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        // A `Once` that is running at the moment of a fork would block the child for ever.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Relaxed) && !WATCHING.swap(true, SeqCst) {
            // SAFETY: the handler only uses atomics and `close`, which a forked child may do.
            let refused = unsafe { pthread_atfork(None, None, Some(in_child)) } != 0;
            WATCHING.store(!refused, SeqCst);
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the running process is a fork of this one.
    pub fn is_ancestor(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

// The libc crate does not declare it for Emscripten, which has it.
unsafe extern "C" {
    fn pthread_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> libc::c_int;
}
type Handler = Option<extern "C" fn()>;

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for file in CLOSED_IN_CHILD.iter().map(|slot| slot.swap(NO_FILE, SeqCst)).filter(|&file| file != NO_FILE) {
        // SAFETY: the descriptor's owner is inherited, and so never uses or closes it in this process.
        unsafe { libc::close(file) };
    }
}

/// Has forked children close a descriptor, whose lock they would otherwise keep after their parent has died.
pub(super) fn close_in_children(file: RawFd) {
    let _ = CLOSED_IN_CHILD.iter().any(|slot| slot.compare_exchange(NO_FILE, file, SeqCst, SeqCst).is_ok());
}

/// Undoes [`close_in_children`]. It must come before the descriptor is closed.
pub(super) fn keep_in_children(file: RawFd) {
    let _ = CLOSED_IN_CHILD.iter().any(|slot| slot.compare_exchange(file, NO_FILE, SeqCst, SeqCst).is_ok());
}

/// Has `exit` call `handler` before it destroys any C++ static that exists now.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the C library also runs the handler if the library that holds it is unloaded.
    if unsafe { libc::atexit(handler) } != 0 {
        tracing::warn!("cannot register an exit handler: drop all models before the process exits");
    }
}

/// `exit` leaves other threads running until its handlers have.
pub(crate) fn other_threads_are_gone() -> bool {
    false
}
