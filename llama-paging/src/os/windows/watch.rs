//! The event that Windows keeps set while memory is low.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::time::Duration;

use windows_sys::Win32::Foundation::{WAIT_FAILED, WAIT_OBJECT_0};
use windows_sys::Win32::System::Memory::{CreateMemoryResourceNotification, LowMemoryResourceNotification};
use windows_sys::Win32::System::Threading::{INFINITE, SetEvent, WaitForMultipleObjects, WaitForSingleObject};

use super::{new_event, own};

/// What an event says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// Free memory may have changed.
    Look,
    /// Memory is short.
    Stall,
}

#[derive(Debug)]
pub(crate) struct Watch(OwnedHandle);

impl Watch {
    pub fn low_memory() -> io::Result<Self> {
        // SAFETY: the call has no preconditions.
        unsafe { own(CreateMemoryResourceNotification(LowMemoryResourceNotification)) }.map(Self)
    }

    /// Whether memory is low now. For as long as it is, [`wait`] returns at once.
    pub fn is_raised(&self) -> bool {
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(self.0.as_raw_handle(), 0) == WAIT_OBJECT_0 }
    }
}

/// Wakes a thread that is in [`wait`].
#[derive(Debug)]
pub(crate) struct Bell(OwnedHandle);

impl Bell {
    /// Also gives the watch that hears it.
    pub fn new() -> io::Result<(Self, Watch)> {
        let event = new_event(false)?;
        Ok((Self(event.try_clone()?), Watch(event)))
    }

    pub fn ring(&self) {
        // SAFETY: the handle is an open event.
        unsafe { SetEvent(self.0.as_raw_handle()) };
    }
}

/// Sleeps until `bell` rings, a watch fires or `timeout` passes. Returns what the watches said.
pub(crate) fn wait(bell: &mut Watch, watches: &mut [Watch], timeout: Option<Duration>) -> io::Result<Vec<Meaning>> {
    let handles: Vec<_> = watches.iter().chain([&*bell]).map(|watch| watch.0.as_raw_handle()).collect();
    let millis = |timeout: Duration| timeout.as_nanos().div_ceil(1_000_000).min((INFINITE - 1).into()) as u32;
    // SAFETY: the pointer and the count are those of `handles`, which are open.
    match unsafe { WaitForMultipleObjects(handles.len() as u32, handles.as_ptr(), 0, timeout.map_or(INFINITE, millis)) }
    {
        WAIT_FAILED => Err(io::Error::last_os_error()),
        index => Ok(watches.get(index as usize).map(|_| Meaning::Look).into_iter().collect()),
    }
}
