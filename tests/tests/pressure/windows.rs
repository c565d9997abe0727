//! Windows' notification of low memory.

use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging_tests::*;
use windows_sys::Win32::System::Memory::{CreateMemoryResourceNotification, LowMemoryResourceNotification};
use windows_sys::Win32::System::Threading::{ResetEvent, SetEvent};

use crate::{NEVER, held, in_conversation};

/// Wine lets a program set the system's event. Windows does not, and there the test fails.
#[test]
fn low_memory_evicts_for_as_long_as_it_lasts() {
    in_conversation(|pager, _, whole| {
        let _monitor = Monitor::start(pager, MonitorConfig::new().with_calm_period(NEVER)).unwrap();
        assert_eq!(held(pager), whole);
        // SAFETY: the handle is an event's, and is never closed.
        let has_evicted = unsafe {
            let low = CreateMemoryResourceNotification(LowMemoryResourceNotification);
            assert_ne!(SetEvent(low), 0, "only Wine can raise the notification: {}", std::io::Error::last_os_error());
            (eventually(|| held(pager) < whole / 2), ResetEvent(low)).0
        };
        assert!(has_evicted, "{} of {whole} bytes are held", held(pager));
    });
}
