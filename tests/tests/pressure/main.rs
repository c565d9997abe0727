//! The pressure monitor on a real pager. When it acts is tested with its policy; here, that it does.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod room;
#[cfg(windows)]
mod windows;

use std::thread;
use std::time::Duration;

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

fn held(pager: &Pager) -> u64 {
    let stats = pager.stats();
    stats.weight_bytes + stats.kv_bytes
}

/// Runs `test` in the middle of a conversation, with the bytes that it holds, and checks that the
/// conversation then goes on as stock's does.
fn in_conversation(test: impl FnOnce(&Pager, &mut LlamaContext, u64)) {
    let _exclusive = exclusive();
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
            assert!(eventually(|| held(pager) < whole / 20), "the eviction did not happen");
            monitor.on_foreground();
            assert!(eventually(|| held(pager) > whole * 9 / 10), "the restore did not happen");
        }
    });
}

#[test]
fn the_idle_timeout_evicts_after_every_use() {
    in_conversation(|pager, context, whole| {
        let _monitor = Monitor::start(pager, config().with_idle_timeout(Duration::from_millis(50))).unwrap();
        for _ in 0..3 {
            aside(context);
            assert!(eventually(|| held(pager) < whole / 20), "the eviction did not happen");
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
        assert!(eventually(|| held(pager) < whole / 20), "the eviction did not happen");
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
        assert!(
            eventually(|| pager.stats().bytes_read > read + whole / 2 && held(pager) > whole * 9 / 10),
            "the restore did not happen"
        );
    });
}

#[test]
fn decodes_are_right_under_a_storm_of_calls() {
    in_conversation(|pager, context, whole| {
        let expected = aside(context);
        let monitor = Monitor::start(pager, config().with_calm_period(Duration::ZERO)).unwrap();
        let enough_read = pager.stats().bytes_read + 3 * whole;
        thread::scope(|scope| {
            let decodes = scope.spawn(|| {
                let mut decodes = 0;
                let has_stormed = || {
                    assert_identical(&expected, &aside(context), "storm");
                    decodes += 1;
                    decodes >= 10 && pager.stats().bytes_read > enough_read
                };
                assert!(eventually(has_stormed), "little was evicted");
            });
            for level in [5, 20, 10, 40, 15].into_iter().cycle().take_while(|_| !decodes.is_finished()) {
                monitor.on_trim_memory(level);
                thread::sleep(Duration::from_millis(3));
                monitor.on_foreground();
            }
        });
    });
}
