//! Forking the test process.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::child::guard_against_hanging;

/// A forked child, as its parent holds it.
#[must_use = "the child has to be waited for"]
pub struct Forked(libc::pid_t);

impl Forked {
    /// Waits for the child, and panics unless it ended with status 0. A child that hangs ends with `SIGALRM`.
    #[track_caller]
    pub fn assert_succeeds(self, what: impl std::fmt::Display) {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        let status = ExitStatus::from_raw(status);
        assert!(status.success(), "{what}: the forked child ended with {status}");
    }
}

/// Gives `None` in the child, which has to finish with [`end_child`].
pub fn fork() -> Option<Forked> {
    // SAFETY: glibc keeps its allocator usable in the child, and other tests' threads are waiting for `exclusive`.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "fork: {}", std::io::Error::last_os_error());
    if child > 0 {
        return Some(Forked(child));
    }
    guard_against_hanging();
    // The harness's main thread is not in the child, so a panic that unwound would end it with status 0.
    std::panic::set_hook(Box::new(|panic| {
        _ = writeln!(std::io::stderr(), "the forked child {panic}");
        // SAFETY: no preconditions.
        unsafe { libc::_exit(101) }
    }));
    None
}

/// Ends a forked child with status 0, by `exit` if `run_handlers` is set and by `_exit` if not.
pub fn end_child(run_handlers: bool) -> ! {
    // SAFETY: no preconditions.
    unsafe { if run_handlers { libc::exit(0) } else { libc::_exit(0) } }
}
