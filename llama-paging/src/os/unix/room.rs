//! How much memory Linux has left for this process.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup::{Cgroup, field};
use crate::os::Headroom;

/// The machine's memory and the process's control groups. The default knows of neither.
#[derive(Debug, Default)]
pub(crate) struct SystemMemory {
    proc: Option<PathBuf>,
    /// Those without a limit too, since one can be set later.
    pub cgroups: Vec<Cgroup>,
}

impl SystemMemory {
    pub fn of_this_process() -> Self {
        Self::find(Path::new("/"))
    }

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
