//! The errors of this crate.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// Why the pager could not do what was asked.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PagerError {
    /// A file could not be opened, read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was being done, such as "read".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: Arc<io::Error>,
    },
    /// The system or the device refused memory.
    #[error("cannot allocate {bytes} bytes: {cause}")]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
        /// Who refused, and why.
        cause: String,
    },
    /// A compute device failed.
    #[error("the device failed: {0}")]
    Device(String),
}

pub(crate) type Result<T, E = PagerError> = std::result::Result<T, E>;
