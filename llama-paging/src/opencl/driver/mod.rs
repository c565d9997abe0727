//! The border with the OpenCL library: owned handles and checked calls.

/// Calls a function of the library. Gives `None` if the library or the function is missing.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        cl3::load_library().as_ref().ok().and_then(|library| library.$function($($argument),*))
    };
}

/// Calls a function that returns a status.
macro_rules! check {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::opencl::driver::status(stringify!($function), call!($function($($argument),*)))
    };
}

/// Calls a function that returns a pointer, and takes a place for its status last.
macro_rules! create {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut code = 0;
        let made = call!($function($($argument),*, &raw mut code));
        $crate::opencl::driver::status(stringify!($function), made.map(|_| code))
            .map(|()| $crate::opencl::driver::Handle(made.unwrap_or(std::ptr::null_mut())))
    }};
}

mod memory;
mod program;
mod query;
mod queue;

use std::ffi::c_void;
use std::ptr;

pub(super) use memory::{Buffer, Pinned, Shared};
pub(super) use program::{Argument, Kernel, Program};
pub(super) use query::{Facts, all_devices};
pub(super) use queue::{Grid, Queue, Timer};

use super::error::{OpenClError, Result};

/// A pointer from the driver.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handle(*mut c_void);

// SAFETY: OpenCL's objects may be used from any thread. The exception, a kernel's arguments, needs `&mut Kernel`.
unsafe impl Send for Handle {}
// SAFETY: OpenCL locks its objects, and setting a kernel's arguments needs `&mut Kernel`.
unsafe impl Sync for Handle {}

fn status(call: &'static str, code: Option<i32>) -> Result<()> {
    match code.unwrap_or(cl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE) {
        0 => Ok(()),
        code => Err(OpenClError::Call { call, code }),
    }
}

/// A context with one device.
pub(super) struct Context {
    handle: Handle,
    device: Handle,
}

impl Context {
    pub fn new(facts: &Facts) -> Result<Self> {
        let device = facts.device;
        let handle = create!(clCreateContext(ptr::null(), 1, &raw const device.0, None, ptr::null_mut()))?;
        Ok(Self { handle, device })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        call!(clReleaseContext(self.handle.0));
    }
}
