//! Threads on Windows.

use std::ffi::CStr;
use std::sync::LazyLock;
use std::time::Instant;
use std::{io, thread};

use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessTimes};

/// Dropping it lets the thread run on.
pub(crate) type JoinHandle = thread::JoinHandle<()>;

/// Starts a thread that outlives the caller's call.
pub(crate) fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle> {
    thread::Builder::new().name(name.to_string_lossy().into_owned()).spawn(work)
}

/// Stands in for this thread's time on a core, which Windows counts in ticks of 15.6 ms: longer than what is timed.
pub(crate) fn thread_time() -> f64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

/// Seconds that all threads have spent on cores.
pub(crate) fn process_time() -> f64 {
    let [mut created, mut ended, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the call only fills in the four structures.
    unsafe { GetProcessTimes(GetCurrentProcess(), &raw mut created, &raw mut ended, &raw mut kernel, &raw mut user) };
    let seconds = |time: FILETIME| (u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)) as f64 * 1e-7;
    seconds(kernel) + seconds(user)
}

/// Windows raises a thread's priority by itself when its read finishes.
pub(crate) fn wake_promptly() {}

/// Windows places threads on hybrid chips by itself.
pub(crate) fn prefer_fast_cores() {}
