//! The memory limits of this process's control groups, v1 and v2.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::watch::{Meaning, Watch};
use crate::os::Headroom;

/// cgroup v1 shows "no limit" as a number near `i64::MAX`.
const NO_LIMIT: u64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    One,
    Two,
}

#[derive(Debug)]
pub(crate) struct Cgroup {
    pub folder: PathBuf,
    version: Version,
}

impl Cgroup {
    /// The process's own groups and their ancestors that have a memory controller, where `root` is `/`.
    pub fn all(root: &Path) -> Vec<Self> {
        let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let mut groups = Vec::new();
        for line in memberships.lines() {
            let Some((controllers, path)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) else {
                continue;
            };
            let (version, mount, marker) = match controllers {
                "" => (Version::Two, "sys/fs/cgroup", "memory.max"),
                _ if controllers.split(',').any(|name| name == "memory") => {
                    (Version::One, "sys/fs/cgroup/memory", "memory.limit_in_bytes")
                }
                _ => continue,
            };
            // A container sees its own group at the mount point, and the deeper folders do not exist.
            let folders = Path::new(path.trim_start_matches('/')).ancestors().map(|path| root.join(mount).join(path));
            groups.extend(folders.filter(|folder| folder.join(marker).exists()).map(|folder| Self { folder, version }));
        }
        groups
    }

    fn number(&self, file: &str) -> Option<u64> {
        fs::read_to_string(self.folder.join(file)).ok()?.trim().parse().ok().filter(|&number| number < NO_LIMIT)
    }

    /// `None` without a limit.
    pub fn headroom(&self) -> Option<Headroom> {
        let (limits, usage, cache, unwritten) = match self.version {
            Version::One => (
                &["memory.limit_in_bytes"][..],
                "memory.usage_in_bytes",
                ["total_inactive_file", "total_active_file"],
                ["total_dirty", "total_writeback"],
            ),
            Version::Two => (
                &["memory.max", "memory.high"][..],
                "memory.current",
                ["inactive_file", "active_file"],
                ["file_dirty", "file_writeback"],
            ),
        };
        let limit = limits.iter().filter_map(|file| self.number(file)).min()?;
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let sum = |keys: [&str; 2]| keys.iter().filter_map(|key| field(&stat, key)).sum::<u64>();
        let held = self.number(usage)?.saturating_sub(sum(cache).saturating_sub(sum(unwritten)));
        Some(Headroom { limit, free: limit.saturating_sub(held) })
    }

    /// Events that say when to read [`Cgroup::headroom`] again.
    pub fn watch(&self, room: Headroom) -> io::Result<Watch> {
        if self.version == Version::Two {
            return Watch::counters(&self.folder.join("memory.events"));
        }
        // Page cache can hold the usage at the limit, where no threshold is crossed but reclaim runs.
        let thresholds = (1..=16).filter_map(|step| room.limit.checked_sub(step * room.reserve() * 3 / 8));
        let thresholds = thresholds.map(|bytes| ("memory.usage_in_bytes", bytes.to_string()));
        Watch::cgroup_events(&self.folder, thresholds.chain([("memory.pressure_level", "low".to_owned())]))
    }

    /// Whether [`Cgroup::watch`] fires before the group's limit kills. `memory.max` alone does not.
    pub fn warns(&self) -> bool {
        let below_max = |high| self.number("memory.max").is_none_or(|max| high < max);
        self.version == Version::One || self.number("memory.high").is_some_and(below_max)
    }

    pub fn psi(&self) -> Option<io::Result<Watch>> {
        (self.version == Version::Two).then(|| Watch::psi(&self.folder.join("memory.pressure"), Meaning::Stall))
    }
}

/// The number after `key` on a line of `memory.stat` or `/proc/meminfo`.
pub(super) fn field(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix([' ', ':']))?;
    rest.split_whitespace().next()?.parse().ok()
}
