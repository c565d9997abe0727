//! Windows 10 and later.

pub(super) mod files;
mod names;
mod overlapped;
pub(super) mod pages;
pub(super) mod process;
pub(super) mod room;
pub(super) mod threads;
pub(crate) mod watch;

use std::io;
use std::os::windows::io::{HandleOrNull, OwnedHandle};

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Threading::CreateEventW;
use windows_sys::core::BOOL;

/// Windows has no limit on address space. Its limits on committed memory are in [`room`].
pub(crate) mod address_space {
    use crate::error::Result;

    pub(crate) fn is_limited() -> bool {
        false
    }

    pub(crate) fn check(_bytes: u64) -> Result<()> {
        Ok(())
    }
}

/// Takes the result of the call that has just been made.
fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// The call that has just been made has given this handle, or null.
unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: the handle is new, so nothing else closes it.
    unsafe { HandleOrNull::from_raw_handle(handle) }.try_into().map_err(|_| io::Error::last_os_error())
}

/// An event that is not set. Unless it `stays_set`, a wait resets it.
fn new_event(stays_set: bool) -> io::Result<OwnedHandle> {
    // SAFETY: both pointers may be null.
    unsafe { own(CreateEventW(std::ptr::null(), stays_set.into(), 0, std::ptr::null())) }
}
