//! The errors of the OpenCL device.

use crate::error::PagerError;

/// Why an OpenCL device could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenClError {
    /// The system's OpenCL library did not load.
    #[error("cannot load the OpenCL library (set OPENCL_DYLIB_PATH if it is in an unusual place): {0}")]
    NoLibrary(String),
    /// No device is installed, or each one was refused.
    #[error("no usable OpenCL device: {0}")]
    NoDevice(String),
    /// The driver's compiler rejected a kernel.
    #[error("the OpenCL kernel {kernel} did not build: {log}")]
    Build {
        /// The kernel's source file.
        kernel: String,
        /// What the compiler said.
        log: String,
    },
    /// The device refused memory.
    #[error("cannot allocate {bytes} bytes on the OpenCL device: {cause}")]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
        /// Why it was refused.
        cause: String,
    },
    /// A call to the driver failed.
    #[error("{call} failed with {} ({code})", cl3::error_codes::error_text(*code))]
    Call {
        /// The OpenCL function.
        call: &'static str,
        /// Its error code.
        code: i32,
    },
    /// llama.cpp asked for something that the device cannot do.
    #[error("the OpenCL device cannot {0}")]
    Unsupported(String),
}

pub(super) type Result<T, E = OpenClError> = std::result::Result<T, E>;

impl From<OpenClError> for PagerError {
    fn from(error: OpenClError) -> Self {
        match error {
            OpenClError::OutOfMemory { bytes, cause } => Self::OutOfMemory { bytes, cause },
            other => Self::Device(other.to_string()),
        }
    }
}
