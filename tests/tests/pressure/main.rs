//! The pressure monitor on a real pager. When it acts is tested with its policy; here, that it does.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use llama_paging::context::LlamaContext;
use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

const SPEC: Spec = Spec::tiny(Family::Qwen3).with_shape(Shape { layers: 12, ..Shape::TINY });
const NEVER: Duration = Duration::from_secs(3600);

/// Deaf to whatever else runs on this machine.
fn config() -> MonitorConfig {
    MonitorConfig::new().with_system_signals(false)
}

#[track_caller]
fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "{what} did not happen");
        thread::sleep(Duration::from_millis(2));
    }
}

fn held(pager: &Pager) -> u64 {
    let stats = pager.stats();
    stats.weight_bytes + stats.kv_bytes
}

/// Runs `test` in the middle of a conversation, with the bytes that it holds, and checks that the
/// conversation then goes on as stock's does.
fn in_conversation(test: impl FnOnce(&Pager, &mut LlamaContext, u64)) {
    let _turn = turn();
    let expected = {
        let model = load(SPEC);
        let mut context = context(&model, context_params(1024));
        decode(&mut context, &tokens(1, 300));
        decode(&mut context, &tokens(2, 8))
    };
    let folder = scratch();
    let pager = Pager::new(PagerConfig::new(folder.path()).with_trap(true)).unwrap();
    let model = load(SPEC);
    let mut context = context(&model, context_params(1024));
    decode(&mut context, &tokens(1, 300));
    test(&pager, &mut context, held(&pager));
    assert_identical(&expected, &decode(&mut context, &tokens(2, 8)), "after the monitor");
}

/// A decode that leaves the conversation as it was.
fn aside(context: &mut LlamaContext) -> Vec<f32> {
    let logits = decode(context, &tokens(3, 2));
    context.kv_cache_seq_rm(0, Some(300), None).unwrap();
    logits
}

#[test]
fn the_background_evicts_and_the_foreground_restores() {
    in_conversation(|pager, _, whole| {
        let monitor = Monitor::start(pager, config()).unwrap();
        for leave in [Monitor::on_background, |monitor: &Monitor| monitor.on_trim_memory(40)] {
            leave(&monitor);
            eventually("the eviction", || held(pager) < whole / 20);
            monitor.on_foreground();
            eventually("the restore", || held(pager) > whole * 9 / 10);
        }
    });
}

#[test]
fn the_idle_timeout_evicts_after_every_use() {
    in_conversation(|pager, context, whole| {
        let _monitor = Monitor::start(pager, config().with_idle_timeout(Duration::from_millis(50))).unwrap();
        for _ in 0..3 {
            aside(context);
            eventually("the eviction", || held(pager) < whole / 20);
        }
    });
}

#[test]
fn pressure_bounds_decodes_but_fails_none() {
    in_conversation(|pager, context, whole| {
        let expected = aside(context);
        pager.set_budget(Some(100 * whole)).unwrap();
        let monitor = Monitor::start(pager, config().with_calm_period(NEVER)).unwrap();
        monitor.on_trim_memory(15);
        eventually("the eviction", || held(pager) < whole / 20);
        assert_identical(&expected, &aside(context), "under pressure");
        assert!(held(pager) < whole / 2);

        // A larger batch than any before it needs more than the least budget so far.
        decode(context, &tokens(4, 512));
        context.kv_cache_seq_rm(0, Some(300), None).unwrap();
        assert_eq!(pager.budget(), Some(100 * whole));

        drop(monitor);
        pager.wait_until_restored().unwrap();
        assert!(held(pager) > whole * 9 / 10);
    });
}

#[test]
fn calm_restores() {
    in_conversation(|pager, _, whole| {
        let read = pager.stats().bytes_read;
        let monitor = Monitor::start(pager, config().with_calm_period(Duration::from_millis(50))).unwrap();
        monitor.on_trim_memory(15);
        eventually("the restore", || pager.stats().bytes_read > read + whole / 2 && held(pager) > whole * 9 / 10);
    });
}

#[test]
fn decodes_are_right_under_a_storm_of_calls() {
    in_conversation(|pager, context, _| {
        let expected = aside(context);
        let monitor = Monitor::start(pager, config().with_calm_period(Duration::ZERO)).unwrap();
        thread::scope(|scope| {
            let decodes = scope.spawn(|| (0..10).for_each(|_| assert_identical(&expected, &aside(context), "storm")));
            for level in [5, 20, 10, 40, 15].into_iter().cycle().take_while(|_| !decodes.is_finished()) {
                monitor.on_trim_memory(level);
                thread::sleep(Duration::from_millis(3));
                monitor.on_foreground();
            }
        });
    });
}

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
        eventually("the monitor's sleep", || status().is_some_and(|status| status.contains("S (sleeping)")));
        thread::sleep(Duration::from_millis(100));
        let before = switches();
        thread::sleep(Duration::from_millis(500));
        assert_eq!(switches(), before);
        drop(monitor);
        eventually("the end of the thread", || status().is_none());
    });
}

/// Runs again in a child, which gets the variables as it would from systemd.
#[test]
fn an_event_from_systemd_evicts_one_step() {
    const MARK: &str = "LLAMA_PAGING_TEST_SOCKET";
    let Some(socket) = env::var_os(MARK) else {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "an_event_from_systemd_evicts_one_step"]).env(MARK, &socket);
        let output = child.env("MEMORY_PRESSURE_WATCH", &socket).env("MEMORY_PRESSURE_WRITE", "aGk=").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
        return;
    };
    in_conversation(|pager, _, whole| {
        let listener = UnixListener::bind(socket).unwrap();
        let _monitor = Monitor::start(pager, MonitorConfig::new().with_calm_period(NEVER)).unwrap();
        let (mut systemd, mut greeting) = (listener.accept().unwrap().0, [0; 2]);
        systemd.read_exact(&mut greeting).unwrap();
        assert_eq!((&greeting, held(pager)), (b"hi", whole));

        let before = pager.stats().resident_bytes;
        systemd.write_all(b"x").unwrap();
        eventually("the step", || pager.stats().resident_bytes <= before * 4 / 5);
        assert!(held(pager) > whole / 4);
    });
}
