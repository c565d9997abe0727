//! Random calls with random evictions give what the same calls give with no pager.
//!
//! `LLAMA_PAGING_TEST_SEEDS=100..900` runs other seeds. With `--nocapture`, each call is printed as it ends.

mod script;
mod setup;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use llama_paging::{Pager, PagerConfig, PagerError};
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use self::setup::Setup;

fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there are choices")
}

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("LLAMA_PAGING_TEST_SEEDS") else { return default };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("LLAMA_PAGING_TEST_SEEDS is a range such as 100..900")
}

/// Runs each seed's script with no pager, then under one. `drive` is handed the second run, to start with an action
/// of its choice between the calls.
fn check(default: Range<u64>, trap: bool, drive: impl Fn(&Pager, SmallRng, &mut dyn FnMut(&mut dyn FnMut()))) {
    let _exclusive = exclusive();
    for seed in seeds(default) {
        let (setup, folder) = (Setup::new(seed), scratch());
        println!("seed {seed}: {setup:?}");
        let mut expected = Vec::new();
        script::run(setup, folder.path(), &|| false, |step| expected.push(step));
        assert!(expected.iter().any(|step| !step.logits.is_empty()), "seed {seed} decodes nothing");

        let mut rng = SmallRng::seed_from_u64(seed.rotate_left(32));
        let config = PagerConfig::new(folder.path())
            .with_trap(trap)
            .with_write_behind(rng.random())
            .with_overlap(rng.random_bool(0.8))
            .with_compressed_tier(rng.random_bool(0.8));
        let pager = Pager::new(config).unwrap();
        let mut expected = expected.into_iter();
        drive(&pager, rng, &mut |between| {
            script::run(setup, folder.path(), &|| raise_budget(&pager), |step| {
                println!("  {}", step.summary);
                let stock = expected.next().expect("both runs have as many steps");
                let what = format!("seed {seed}, {}", stock.summary);
                assert_eq!(stock.summary, step.summary, "seed {seed}; the pager says {:?}", pager.take_error());
                assert!(stock.saved == step.saved, "{what}: the saved bytes differ");
                if !stock.logits.is_empty() {
                    assert_identical(&stock.logits, &step.logits, what);
                }
                between();
            });
        });
        assert_eq!(expected.len(), 0);
        let stats = pager.stats();
        assert!(stats.bytes_read > setup.spec.weight_bytes().unwrap() * 3 / 2, "seed {seed} only loaded: {stats:?}");
        assert_eq!((stats.weight_bytes, stats.kv_bytes, stats.compressed_bytes), (0, 0, 0), "seed {seed} leaks");
    }
}

/// A batch larger than any before can need more than the budget. The error names a budget that works.
fn raise_budget(pager: &Pager) -> bool {
    match pager.take_error() {
        None => false,
        Some(PagerError::BudgetTooSmall { budget, least }) if least > budget => {
            println!("    budget raised from {budget} to {least}");
            pager.set_budget(Some(least)).unwrap();
            true
        }
        Some(error) => panic!("the decode failed: {error}"),
    }
}

/// One thing that an app or the system might ask of the pager.
fn disturb(pager: &Pager, rng: &mut SmallRng) {
    let target = match rng.random_range(0..10) {
        0..3 => 0,
        3..7 => rng.random_range(0..=pager.stats().working_set_bytes),
        7 => return pager.flush().unwrap(),
        8 => return pager.wait_until_restored().unwrap(),
        _ => return,
    };
    let report = pager.evict_to(target).unwrap();
    println!("    evict to {target}: {} left", report.resident_after);
    if rng.random_bool(0.3) {
        pager.prefetch();
    }
}

#[test]
fn evictions_between_calls() {
    check(0..16, true, |pager, mut rng, run| run(&mut || disturb(pager, &mut rng)));
}

#[test]
fn evictions_without_the_trap() {
    check(16..20, false, |pager, mut rng, run| run(&mut || disturb(pager, &mut rng)));
}

#[test]
fn changing_budgets() {
    check(24..32, true, |pager, mut rng, run| {
        run(&mut || {
            let least = pager.least_budget();
            let most = pager.stats().working_set_bytes.max(least);
            let between = rng.random_range(least..=most);
            let budget = pick(&mut rng, &[Some(least), Some(least), Some(between), None]);
            println!("    budget {budget:?}");
            pager.set_budget(budget).unwrap();
            disturb(pager, &mut rng);
        });
    });
}

#[test]
fn evictions_from_another_thread() {
    struct StopOnDrop<'a>(&'a AtomicBool);

    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    check(32..40, true, |pager, mut rng, run| {
        let stop = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = StopOnDrop(stop);
            scope.spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    disturb(pager, &mut rng);
                    std::thread::sleep(Duration::from_micros(rng.random_range(0..4000)));
                }
            });
            run(&mut || {});
        });
    });
}
