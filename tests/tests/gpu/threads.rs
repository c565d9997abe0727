//! Evictions from another thread, and contexts that share the device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use llama_paging::context::LlamaContext;
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::checks::{alongside, assert_complete, assert_survives, on_device, with_peak};
use crate::device::Device;
use crate::small;

on_each_device!(evictions_during_decodes, two_contexts_in_turn, two_contexts_at_once_under_the_least_budget);

fn evictions_during_decodes(device: Device) {
    let program = |between: &mut dyn FnMut()| {
        let model = device.load(Spec::tiny(Family::Qwen3));
        let mut context = context(&model, flash_params(512, true).with_n_ubatch(32));
        let mut all = Vec::new();
        for (seed, count) in (0..).zip([96, 1, 1, 8, 1, 1].repeat(3)) {
            all.extend(decode(&mut context, &tokens(seed, count)));
            between();
        }
        all
    };
    let expected = program(&mut || ());

    let pager = device.pager();
    let (mut rng, mut released, evictions) = (SmallRng::seed_from_u64(0), 0, AtomicU64::new(0));
    let evict = || {
        let target = pick(&mut rng, &[0, on_device(&pager.stats()) / 2]);
        let report = if rng.random() { pager.evict_to(target) } else { pager.evict_device_to(target) }.unwrap();
        assert_complete(&report);
        released += report.device_before.saturating_sub(report.device_after);
        evictions.fetch_add(1, Relaxed);
        thread::sleep(Duration::from_micros(rng.random_range(0..8000)));
    };
    // The decodes keep pace with the evictions, so a fast card cannot finish before they start.
    let mut decodes = 0;
    let mut keep_pace = || {
        decodes += 1;
        assert!(eventually(|| evictions.load(Relaxed) >= decodes), "the evictions have stopped");
    };
    let actual = alongside(evict, || program(&mut keep_pace));
    assert_identical(&expected, &actual, "evicted meanwhile");
    assert!(released > 0, "nothing left the device");
}

fn two_contexts_in_turn(device: Device) {
    assert_survives(device, "two models, with a context each", |evict| {
        let models = [Family::Qwen3, Family::Qwen2].map(|family| device.load(small(family)));
        let mut contexts: Vec<_> = models.iter().map(|model| context(model, flash_params(512, true))).collect();
        let mut all = Vec::new();
        for (seed, count) in (0..).zip([40, 8, 1]) {
            for context in &mut contexts {
                all.extend(decode(context, &tokens(seed, count)));
                evict();
            }
        }
        // The context that is left must not lose memory that the two shared.
        contexts.remove(0);
        all.extend(decode(&mut contexts[0], &tokens(3, 1)));
        all
    });
}

fn two_contexts_at_once_under_the_least_budget(device: Device) {
    let (spec, params) = (device.deep(Family::Qwen3), || flash_params(256, true).with_n_ubatch(32));
    let talk = |context: &mut LlamaContext, prompt| converse(context, prompt, || ());
    let prompts = [8, 40];
    let expected = prompts.map(|prompt| talk(&mut context(&device.load(spec), params()), prompt));

    let pager = device.pager();
    let model = device.load(spec);
    let mut contexts = [(); 2].map(|()| context(&model, params()));
    let budget = pager.least_device_budget();
    pager.set_device_budget(Some(budget)).unwrap();
    let run = || {
        thread::scope(|scope| {
            for ((context, prompt), expected) in contexts.iter_mut().zip(prompts).zip(&expected) {
                scope.spawn(move || assert_identical(expected, &talk(context, prompt), "side by side"));
            }
        });
    };
    let ((), peak) = with_peak(|| on_device(&pager.stats()), run);
    assert!(peak <= budget, "{peak} of {budget}");
}
