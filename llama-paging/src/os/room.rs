//! How much memory the system has left for this process.

/// The room under one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headroom {
    pub limit: u64,
    /// Unused, or held by clean page cache.
    pub free: u64,
}

impl Headroom {
    /// What a monitor keeps free, so that others can go on allocating while an eviction runs.
    pub fn reserve(self) -> u64 {
        (self.limit / 10).min(512 << 20)
    }

    /// Free memory beyond the reserve.
    #[cfg_attr(all(unix, not(any(target_os = "linux", target_os = "android"))), allow(dead_code))]
    pub fn spare(self) -> i128 {
        i128::from(self.free) - i128::from(self.reserve())
    }
}
