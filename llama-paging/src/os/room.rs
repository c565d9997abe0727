//! How much memory the system has left for this process.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup::{Cgroup, field};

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
    pub fn spare(self) -> i128 {
        i128::from(self.free) - i128::from(self.reserve())
    }
}

/// The machine's memory and the process's control groups. The default knows of neither.
#[derive(Debug, Default)]
pub(crate) struct SystemMemory {
    proc: Option<PathBuf>,
    /// Those without a limit too, since one can be set later.
    pub cgroups: Vec<Cgroup>,
}

impl SystemMemory {
    /// `root` is `/`, or a folder that stands in for it.
    pub fn find(root: &Path) -> Self {
        Self { proc: Some(root.join("proc")), cgroups: Cgroup::all(root) }
    }

    /// Lines of `/proc/meminfo`, in bytes.
    pub fn meminfo<const N: usize>(&self, keys: [&str; N]) -> [Option<u64>; N] {
        self.sizes("meminfo", keys)
    }

    /// What this process holds that is not page cache.
    pub fn own_bytes(&self) -> Option<u64> {
        self.sizes("self/status", ["RssAnon"])[0]
    }

    fn sizes<const N: usize>(&self, file: &str, keys: [&str; N]) -> [Option<u64>; N] {
        let text = self.proc.as_ref().and_then(|proc| fs::read_to_string(proc.join(file)).ok()).unwrap_or_default();
        keys.map(|key| Some(field(&text, key)? << 10))
    }

    /// The room under the tightest limit, the machine's size included.
    pub fn headroom(&self) -> Option<Headroom> {
        let [limit, free] = self.meminfo(["MemTotal", "MemAvailable"]);
        let machine = limit.zip(free).map(|(limit, free)| Headroom { limit, free });
        self.cgroups.iter().filter_map(Cgroup::headroom).chain(machine).min_by_key(|room| room.spare())
    }
}
