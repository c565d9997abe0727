//! Threads on Unix: where they run, and how long they have had.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use rustix::time::{ClockId, clock_gettime};

/// Dropping it lets the thread run on.
#[derive(Debug)]
pub(crate) struct JoinHandle(libc::pthread_t);

// SAFETY: any thread may join or detach another, and both take the handle by value.
unsafe impl Send for JoinHandle {}
// SAFETY: nothing is done through a shared reference.
unsafe impl Sync for JoinHandle {}

impl JoinHandle {
    /// Fails if the thread panicked.
    pub fn join(self) -> Result<(), ()> {
        let mut panicked = ptr::null_mut();
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, &raw mut panicked) };
        if panicked.is_null() { Ok(()) } else { Err(()) }
    }
}

impl Drop for JoinHandle {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Starts a thread that outlives the caller's call. One of `std`'s maps a signal stack once it is running, and aborts
/// the process if the address space has run out by then.
pub(crate) fn spawn<F: FnOnce() + Send + 'static>(name: &'static CStr, work: F) -> io::Result<JoinHandle> {
    extern "C" fn run<F: FnOnce()>(start: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` made the box, and has left it to this thread.
        let (_name, work) = *unsafe { Box::from_raw(start.cast::<(&CStr, F)>()) };
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let _ = rustix::thread::set_name(_name);
        ptr::without_provenance_mut(catch_unwind(AssertUnwindSafe(work)).is_err().into())
    }
    let (start, mut attributes, mut id) =
        (Box::into_raw(Box::new((name, work))), MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before they are used, and the box is freed by the thread or else here.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), 2 << 20);
        let error = libc::pthread_create(id.as_mut_ptr(), attributes.as_ptr(), run::<F>, start.cast());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if error != 0 {
            drop(Box::from_raw(start));
            return Err(io::Error::from_raw_os_error(error));
        }
        Ok(JoinHandle(id.assume_init()))
    }
}

/// Seconds that this thread has spent on a core.
pub(crate) fn thread_time() -> f64 {
    seconds(ClockId::ThreadCPUTime)
}

/// Seconds that all threads have.
pub(crate) fn process_time() -> f64 {
    seconds(ClockId::ProcessCPUTime)
}

fn seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// Asks for short turns on a core, with which Linux from 6.12 lets a thread whose read has finished
/// start the next at once. Its share of the core stays the same. Android forbids apps the call.
pub(crate) fn wake_promptly() {
    #[cfg(target_os = "linux")]
    // SAFETY: both calls are on this thread, with a structure of the size that they are told.
    unsafe {
        let (mut attributes, size) = (std::mem::zeroed::<libc::sched_attr>(), size_of::<libc::sched_attr>());
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = 300_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Keeps this thread off the little cores of a big.LITTLE chip, from which flash is slower.
pub(crate) fn prefer_fast_cores() {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

        static SLOW: std::sync::OnceLock<Vec<usize>> = std::sync::OnceLock::new();
        let slow = SLOW.get_or_init(|| {
            slow_cores(&speeds("cpu_capacity").or_else(|| speeds("cpufreq/cpuinfo_max_freq")).unwrap_or_default())
        });
        if let (false, Ok(mut allowed)) = (slow.is_empty(), sched_getaffinity(None)) {
            slow.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| allowed.unset(core));
            // Refused if the app may use only little cores, as in the background.
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn speeds(attribute: &str) -> Option<Vec<u64>> {
    let read = |core| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/{attribute}")).ok();
    Some((0..).map_while(|core| read(core)?.trim().parse().ok()).collect()).filter(|all: &Vec<_>| !all.is_empty())
}

/// The slowest class of core, if it is clearly slower than the fastest.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn slow_cores(speeds: &[u64]) -> Vec<usize> {
    let (slowest, fastest) = (speeds.iter().min().unwrap_or(&0), speeds.iter().max().unwrap_or(&0));
    (0..speeds.len()).filter(|&core| speeds[core] == *slowest && slowest * 5 < fastest * 4).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::slow_cores;

    #[test]
    fn only_a_clearly_slower_class_is_avoided() {
        assert_eq!(slow_cores(&[380, 380, 870, 870, 870, 1024]), [0, 1]);
        assert_eq!(slow_cores(&[4_600_000, 4_700_000, 4_600_000]), []);
        assert_eq!(slow_cores(&[1024; 4]), []);
        assert_eq!(slow_cores(&[]), []);
    }
}
