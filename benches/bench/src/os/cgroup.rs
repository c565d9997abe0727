//! A memory cgroup that lasts as long as its handle, v1 or v2.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, process};

use anyhow::{Context, Result, ensure};

use super::field;

/// Drop its workers first: the kernel removes only an empty group.
pub(crate) struct Cgroup {
    folder: PathBuf,
    v1: bool,
}

impl Cgroup {
    /// Makes a group with no limit.
    pub fn create() -> Result<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (parent, v1) = parent(&fs::read_to_string("/proc/self/cgroup")?).context("there is no memory cgroup")?;
        let name = format!("llama-paging-bench-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let folder = parent.join(name);
        fs::create_dir(&folder).with_context(|| {
            format!("cannot make a cgroup in {}: run as root, or under `systemd-run --user --scope`", parent.display())
        })?;
        let group = Self { folder, v1 };
        let controlled = group.folder.join("memory.stat").exists();
        ensure!(controlled, "{} does not give its groups the memory controller", parent.display());
        Ok(group)
    }

    /// Bounds RAM at `bytes`, and allows `swap` bytes of swap beyond that. Call it once.
    pub fn limit(&self, bytes: u64, swap: u64) -> Result<()> {
        let (ram_file, swap_file, swap_value) = if self.v1 {
            self.write("memory.swappiness", if swap == 0 { 0 } else { 100 })?;
            ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes + swap)
        } else {
            ("memory.max", "memory.swap.max", swap)
        };
        self.write(ram_file, bytes)?;
        // A kernel can be built without the accounting of swap.
        if self.folder.join(swap_file).exists() { self.write(swap_file, swap_value) } else { Ok(()) }
    }

    /// What the process allocates from now on is charged here.
    pub fn add(&self, pid: u32) -> Result<()> {
        self.write("cgroup.procs", pid.into())
    }

    /// Anonymous memory, page cache and the kernel's own.
    pub fn usage(&self) -> Result<u64> {
        Ok(self.read(if self.v1 { "memory.usage_in_bytes" } else { "memory.current" })?.trim().parse()?)
    }

    /// The highest usage so far, as the kernel tracked it.
    pub fn peak(&self) -> Result<u64> {
        Ok(self.read(if self.v1 { "memory.max_usage_in_bytes" } else { "memory.peak" })?.trim().parse()?)
    }

    pub fn kills(&self) -> Result<u64> {
        let events = self.read(if self.v1 { "memory.oom_control" } else { "memory.events" })?;
        field(&events, "oom_kill").context("the kernel does not count kills")
    }

    pub fn version(&self) -> u8 {
        if self.v1 { 1 } else { 2 }
    }

    fn read(&self, file: &str) -> Result<String> {
        let path = self.folder.join(file);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn write(&self, file: &str, value: u64) -> Result<()> {
        let path = self.folder.join(file);
        fs::write(&path, value.to_string()).with_context(|| format!("cannot write {value} to {}", path.display()))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.folder) {
            eprintln!("cannot remove {}: {error}", self.folder.display());
        }
    }
}

/// Where to make a group, and whether that is v1. It goes inside this process's own group under
/// v1, and beside it under v2, where a group with processes cannot have limited children.
fn parent(memberships: &str) -> Option<(PathBuf, bool)> {
    let own = |controller: &str| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then(|| Path::new(path))
        })
    };
    if let Some(path) = own("memory") {
        let mount = Path::new("/sys/fs/cgroup/memory");
        return Some((mount.join(path).ancestors().find(|folder| folder.is_dir())?.to_owned(), true));
    }
    own("").map(|path| (Path::new("/sys/fs/cgroup").join(path.parent().unwrap_or(path)), false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_v2_group_goes_beside_the_process_s_own() {
        assert_eq!(parent("0::/user.slice/run.scope\n"), Some(("/sys/fs/cgroup/user.slice".into(), false)));
        assert_eq!(parent("3:cpu:/a\n0::/\n"), Some(("/sys/fs/cgroup".into(), false)));
        assert_eq!(parent("3:cpu:/a\n"), None);
    }
}
