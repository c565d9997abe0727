//! Finds the system's signals, and reads how much memory is free.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::os::watch::{Meaning, Watch};
use crate::os::{Headroom, SystemMemory};

/// How fast another program is assumed to take memory, where the monitor has to look for itself.
const FILL_BYTES_PER_SECOND: f64 = 2e9;
const QUICKEST_LOOK: Duration = Duration::from_millis(50);
pub(super) const SLOWEST_LOOK: Duration = Duration::from_secs(10);

/// The default has no source at all.
#[derive(Debug, Default)]
pub(super) struct Sources {
    pub watches: Vec<Watch>,
    memory: SystemMemory,
    /// Whether some limit would kill before any watch fires.
    unwatched_limit: bool,
}

impl Sources {
    pub fn of_this_process() -> Self {
        Self::find(Path::new("/"), env::var_os("MEMORY_PRESSURE_WATCH"), env::var_os("MEMORY_PRESSURE_WRITE"))
    }

    fn find(root: &Path, systemd_path: Option<OsString>, systemd_greeting: Option<OsString>) -> Self {
        let mut sources = Self::default();
        let use_psi = match systemd_path.as_deref().map(Path::new) {
            None => true,
            Some(path) if path == Path::new("/dev/null") => false,
            Some(path) => {
                let greeting = BASE64_STANDARD.decode(systemd_greeting.unwrap_or_default().as_encoded_bytes());
                let greeting = greeting.map_err(|error| io::Error::other(format!("MEMORY_PRESSURE_WRITE: {error}")));
                !sources.add(path, greeting.and_then(|greeting| Watch::systemd(path, &greeting)))
            }
        };
        if use_psi {
            let path = root.join("proc/pressure/memory");
            sources.add(&path, Watch::psi(&path, Meaning::SystemStall));
        }
        let memory = SystemMemory::find(root);
        let machine = memory.meminfo(["MemTotal"])[0].unwrap_or(u64::MAX);
        for cgroup in &memory.cgroups {
            if let Some(room) = cgroup.headroom().filter(|room| room.limit < machine) {
                let watched = sources.add(&cgroup.folder, cgroup.watch(room));
                sources.unwatched_limit |= !(watched && cgroup.warns());
                if let Some(psi) = use_psi.then(|| cgroup.psi()).flatten() {
                    sources.add(&cgroup.folder, psi);
                }
            }
        }
        Self { memory, ..sources }
    }

    fn add(&mut self, path: &Path, watch: io::Result<Watch>) -> bool {
        match &watch {
            Ok(watch) => tracing::debug!(?path, meaning = ?watch.meaning, "watching for memory pressure"),
            Err(error) => tracing::info!(?path, %error, "cannot watch for memory pressure here"),
        }
        watch.map(|watch| self.watches.push(watch)).is_ok()
    }

    pub fn headroom(&self) -> Option<Headroom> {
        self.memory.headroom()
    }

    pub fn own_bytes(&self) -> Option<u64> {
        self.memory.own_bytes()
    }

    /// Whether an event is a stall that eviction can relieve. While much of the machine's memory is
    /// unused, a stall somewhere on it comes from another program's own limit.
    pub fn is_stall(&self, meaning: Meaning) -> bool {
        let ample = || {
            let [free, total] = self.memory.meminfo(["MemFree", "MemTotal"]);
            Some(free? > total? / 10)
        };
        meaning == Meaning::Stall || (meaning == Meaning::SystemStall && ample() != Some(true))
    }

    /// When to read the headroom again, if no event would say so in time.
    pub fn next_look(&self, room: Option<Headroom>) -> Option<Duration> {
        let room = room.filter(|_| self.unwatched_limit || self.watches.is_empty())?;
        let until_half_the_reserve = room.free.saturating_sub(room.reserve() / 2) as f64 / FILL_BYTES_PER_SECOND;
        Some(Duration::from_secs_f64(until_half_the_reserve).clamp(QUICKEST_LOOK, SLOWEST_LOOK))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal: 8000000 kB\nMemFree: 9 kB\nMemAvailable: 4000000 kB\n");
    const PSI: (&str, &str) = ("proc/pressure/memory", "");

    fn system(files: &[(&str, &str)]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn find(root: &TempDir) -> Sources {
        Sources::find(root.path(), None, None)
    }

    fn read(root: &TempDir, name: &str) -> String {
        fs::read_to_string(root.path().join(name)).unwrap()
    }

    fn meanings(sources: &Sources) -> Vec<Meaning> {
        sources.watches.iter().map(|watch| watch.meaning).collect()
    }

    #[test]
    fn with_psi_no_timer_is_needed_and_without_it_meminfo_is_polled() {
        let root = system(&[MEMINFO, PSI]);
        let sources = find(&root);
        assert_eq!(read(&root, PSI.0), "some 150000 2000000\0");
        assert_eq!(sources.next_look(sources.headroom()), None);

        let root = system(&[MEMINFO]);
        let sources = find(&root);
        assert_eq!(sources.headroom(), Some(Headroom { limit: 8_192_000_000, free: 4_096_000_000 }));
        assert_eq!(sources.next_look(sources.headroom()).unwrap().as_millis(), 1913);
        assert_eq!(sources.next_look(Some(Headroom { limit: 1 << 30, free: 0 })), Some(QUICKEST_LOOK));
    }

    #[test]
    fn a_stall_elsewhere_counts_only_while_the_machine_is_full() {
        let root = system(&[MEMINFO, PSI]);
        let sources = find(&root);
        assert!(sources.is_stall(Meaning::SystemStall) && !sources.is_stall(Meaning::Look));
        fs::write(root.path().join(MEMINFO.0), "MemTotal: 100 kB\nMemFree: 50 kB\n").unwrap();
        assert!(!sources.is_stall(Meaning::SystemStall) && sources.is_stall(Meaning::Stall));
    }

    #[test]
    fn the_tightest_ancestor_of_a_v2_group_counts_and_clean_cache_is_free() {
        let root = system(&[
            MEMINFO,
            PSI,
            ("proc/self/cgroup", "0::/slice/app\n"),
            ("sys/fs/cgroup/slice/app/memory.max", "max\n"),
            ("sys/fs/cgroup/slice/memory.max", "1000\n"),
            ("sys/fs/cgroup/slice/memory.high", "max\n"),
            ("sys/fs/cgroup/slice/memory.current", "900\n"),
            ("sys/fs/cgroup/slice/memory.stat", "file_dirty 10\nfile 999\ninactive_file 200\nactive_file 30\n"),
            ("sys/fs/cgroup/slice/memory.events", "max 0\n"),
            ("sys/fs/cgroup/slice/memory.pressure", ""),
        ]);
        let sources = find(&root);
        assert_eq!(sources.headroom(), Some(Headroom { limit: 1000, free: 320 }));
        assert_eq!(meanings(&sources), [Meaning::SystemStall, Meaning::Look, Meaning::Stall]);
        assert!(sources.next_look(sources.headroom()).is_some());

        fs::write(root.path().join("sys/fs/cgroup/slice/memory.high"), "800\n").unwrap();
        let sources = find(&root);
        assert_eq!(sources.headroom(), Some(Headroom { limit: 800, free: 120 }));
        assert_eq!(sources.next_look(sources.headroom()), None);
    }

    #[test]
    fn a_container_s_v1_group_is_found_at_the_mount_point() {
        let control = "sys/fs/cgroup/memory/cgroup.event_control";
        let root = system(&[
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1234\n0::/\nnonsense\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n"),
            ("sys/fs/cgroup/memory/memory.pressure_level", ""),
            (control, ""),
        ]);
        let sources = find(&root);
        assert_eq!(sources.headroom(), Some(Headroom { limit: 1000, free: 400 }));
        assert_eq!(sources.next_look(sources.headroom()), None);
        let events = read(&root, control);
        assert!(events.contains(" 925\n") && events.contains(" 850\n") && events.ends_with(" low\n"), "{events}");

        fs::remove_file(root.path().join(control)).unwrap();
        assert!(find(&root).next_look(sources.headroom()).is_some());
    }

    #[test]
    fn systemd_s_watch_replaces_psi_unless_it_is_unusable() {
        let root = system(&[MEMINFO, PSI, ("watch", "")]);
        let with = |path: &Path, greeting: &str| {
            meanings(&Sources::find(root.path(), Some(path.into()), Some(greeting.into())))
        };
        assert_eq!(with(&root.path().join("watch"), "c29tZSAxIDIA"), [Meaning::Stall]);
        assert_eq!(read(&root, "watch"), "some 1 2\0");
        assert_eq!(with(Path::new("/dev/null"), ""), []);
        assert_eq!(with(&root.path().join("watch"), "not base64"), [Meaning::SystemStall]);
        assert_eq!(with(&root.path().join("absent"), ""), [Meaning::SystemStall]);
    }
}
