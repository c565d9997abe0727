//! Finds Linux's signals: systemd's, PSI and those of control groups.

use std::ffi::OsString;
use std::path::Path;
use std::{env, io};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Sources;
use crate::os::SystemMemory;
use crate::os::watch::{Meaning, Watch, is_of_another_cgroup};

impl Sources {
    pub fn of_this_process() -> Self {
        Self::find(Path::new("/"), env::var_os("MEMORY_PRESSURE_WATCH"), env::var_os("MEMORY_PRESSURE_WRITE"))
    }

    fn find(root: &Path, systemd_path: Option<OsString>, systemd_greeting: Option<OsString>) -> Self {
        let (mut sources, memory) = (Self::default(), SystemMemory::find(root));
        let use_psi = match systemd_path.as_deref().map(Path::new) {
            None => true,
            Some(path) if path == Path::new("/dev/null") => false,
            // GNOME's and KDE's shells are services, and pass their own variable on to the apps that they start.
            Some(path) if is_of_another_cgroup(root, path) => {
                tracing::debug!(?path, "MEMORY_PRESSURE_WATCH was meant for another service");
                true
            }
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

    /// While much of the machine's memory is unused, a stall somewhere on it comes from another program's own limit.
    pub(super) fn has_ample_memory(&self) -> bool {
        let [free, total] = self.memory.meminfo(["MemFree", "MemTotal"]);
        free.zip(total).is_some_and(|(free, total)| free > total / 10)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::os::Headroom;
    use crate::pressure::sources::QUICKEST_LOOK;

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

    #[test]
    fn a_watch_that_was_inherited_from_another_service_is_passed_over() {
        let [user, shell, app] =
            ["", "/session.slice/org.gnome.Shell@wayland.service", "/app.slice/app-gnome-chat-1.scope"]
                .map(|unit| format!("sys/fs/cgroup/user.slice{unit}/memory.pressure"));
        let membership = ("proc/self/cgroup", "0::/user.slice/app.slice/app-gnome-chat-1.scope\n");
        let root = system(&[MEMINFO, PSI, membership, (&user, ""), (&shell, ""), (&app, "")]);
        let with = |path: &str| meanings(&Sources::find(root.path(), Some(root.path().join(path).into()), None));
        assert_eq!(with(&shell), [Meaning::SystemStall]);
        assert_eq!(read(&root, &shell), "");
        assert_eq!([with(&app), with(&user)], [[Meaning::Stall]; 2]);
    }
}
