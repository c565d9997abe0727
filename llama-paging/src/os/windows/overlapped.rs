//! Requests on an overlapped handle, each of which is waited for.

use std::fs::File;
use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING, HANDLE};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0, OVERLAPPED_0_0};
use windows_sys::core::BOOL;

use super::files::is;
use super::{check, new_event};

/// A longer part is transferred short.
const MAX_REQUEST: usize = 1 << 30;

/// Dropping it waits for its end, until which the system may use its memory.
pub(super) struct Request<'a> {
    file: &'a File,
    state: *mut OVERLAPPED,
    /// Other threads' requests signal the file's handle too, so each has an event of its own.
    _event: OwnedHandle,
    is_pending: bool,
}

impl<'a> Request<'a> {
    pub fn start(file: &'a File, offset: u64, call: impl FnOnce(HANDLE, *mut OVERLAPPED) -> BOOL) -> io::Result<Self> {
        let (event, place) =
            (new_event(true)?, OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 });
        let state = OVERLAPPED {
            Anonymous: OVERLAPPED_0 { Anonymous: place },
            hEvent: event.as_raw_handle(),
            ..Default::default()
        };
        let mut request = Self { file, state: Box::into_raw(Box::new(state)), _event: event, is_pending: false };
        match check(call(file.as_raw_handle(), request.state)) {
            Err(error) if is(&error, &[ERROR_IO_PENDING]) => request.is_pending = true,
            result => result?,
        }
        Ok(request)
    }

    /// Returns the bytes transferred.
    pub fn finish(self) -> io::Result<usize> {
        self.wait()
    }

    fn wait(&self) -> io::Result<usize> {
        let mut len = 0;
        // SAFETY: the request was started on this handle, and its state and its event are alive.
        check(unsafe {
            GetOverlappedResult(self.file.as_raw_handle(), self.state, &raw mut len, self.is_pending.into())
        })?;
        Ok(len as usize)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if self.is_pending {
            let _ = self.wait();
        }
        // SAFETY: `start` made the box, and the request has ended.
        drop(unsafe { Box::from_raw(self.state) });
    }
}

/// Has all of consecutive `parts` in flight at once, and returns the bytes up to the first that ended short.
pub(super) fn transfer<P>(
    file: &File,
    parts: impl Iterator<Item = (P, usize)>,
    mut offset: u64,
    call: impl Fn(HANDLE, P, u32, *mut OVERLAPPED) -> BOOL,
) -> io::Result<usize> {
    let start = |(address, len): (P, usize)| {
        let request =
            Request::start(file, offset, |file, state| call(file, address, len.min(MAX_REQUEST) as u32, state));
        offset += len as u64;
        (request, len)
    };
    let mut total = 0;
    for (request, wanted) in parts.map(start).collect::<Vec<_>>() {
        let len = match request.and_then(Request::finish) {
            Err(error) if is(&error, &[ERROR_HANDLE_EOF]) => 0,
            result => result?,
        };
        total += len;
        if len < wanted {
            break;
        }
    }
    Ok(total)
}
