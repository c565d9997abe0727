//! The monitor's thread and its signals on Linux.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{env, fs, thread};

use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging_tests::*;

use crate::{NEVER, config, held, in_conversation};

#[test]
fn an_idle_monitor_is_never_woken_and_leaves_no_thread() {
    let status = || {
        let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        threads.find_map(|thread| {
            fs::read_to_string(thread.path().join("status")).ok().filter(|text| text.contains("\tpaging-monitor\n"))
        })
    };
    let switches = || status().unwrap().lines().filter(|line| line.contains("ctxt_switches")).collect::<String>();
    in_conversation(|pager, _, _| {
        pager.flush().unwrap();
        let monitor = Monitor::start(pager, config()).unwrap();
        assert!(
            eventually(|| status().is_some_and(|status| status.contains("S (sleeping)"))),
            "the monitor's sleep did not happen"
        );
        // On a busy machine the thread may still be starting. One that polls would never be this quiet.
        let is_quiet = || {
            let before = switches();
            thread::sleep(Duration::from_millis(1500));
            switches() == before
        };
        assert!(eventually(is_quiet), "the monitor keeps waking");
        drop(monitor);
        assert!(eventually(|| status().is_none()), "the end of the thread did not happen");
    });
}

/// Runs again in a child, which gets the variables as it would from systemd.
#[test]
fn an_event_from_systemd_evicts_one_step() {
    const MARK: &str = "LLAMA_PAGING_TEST_SOCKET";
    let Some(socket) = env::var_os(MARK) else {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let mut child = test_in_child("linux::an_event_from_systemd_evicts_one_step");
        child.env(MARK, &socket).env("MEMORY_PRESSURE_WATCH", &socket).env("MEMORY_PRESSURE_WRITE", "aGk=");
        return assert_passes(&mut child);
    };
    in_conversation(|pager, _, whole| {
        let listener = UnixListener::bind(socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        let _monitor = Monitor::start(pager, MonitorConfig::new().with_calm_period(NEVER)).unwrap();
        let (mut systemd, mut greeting) = (listener.accept().expect("the monitor connects as it starts").0, [0; 2]);
        systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        systemd.read_exact(&mut greeting).unwrap();
        assert_eq!((&greeting, held(pager)), (b"hi", whole));

        let before = pager.stats().resident_bytes;
        systemd.write_all(b"x").unwrap();
        assert!(eventually(|| pager.stats().resident_bytes <= before * 4 / 5), "the step did not happen");
        assert!(held(pager) > whole / 4);
    });
}
