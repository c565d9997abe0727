//! A budget holds at all times, and only what is used is read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use llama_paging::{Layer, Pager, PagerConfig, PagerError};
use llama_paging_tests::*;

fn deep(family: Family) -> Spec {
    Spec::tiny(family).with_shape(Shape { layers: 24, ..Shape::TINY })
}

#[test]
fn half_the_memory_is_never_exceeded_from_loading_on_and_a_fixed_set_stays() {
    let _exclusive = exclusive();
    for weights in [Weights::F16, Weights::Q4_0] {
        let (folder, spec) = (scratch(), deep(Family::Llama).with_weights(weights));
        let params = || context_params(1024).with_n_ubatch(32);
        let stock = converse(&mut context(&load(spec), params()), 300, || ());
        // Two blocks of F16 keys and two of values in each layer.
        let Shape { layers, kv_heads, head_size, .. } = spec.shape;
        let working_set = spec.weight_bytes().unwrap() + (layers * 4 * 256 * kv_heads * head_size * 2) as u64;
        let budget = working_set / 2;

        let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_budget(budget)).unwrap();
        let (done, mut reads) = (AtomicBool::new(false), Vec::new());
        let (paged, peak) = thread::scope(|scope| {
            let watch = scope.spawn(|| {
                let samples = std::iter::repeat_with(|| (thread::yield_now(), pager.stats().resident_bytes).1);
                samples.take_while(|_| !done.load(Relaxed)).max().unwrap_or(0)
            });
            let run = scope
                .spawn(|| converse(&mut context(&load(spec), params()), 300, || reads.push(pager.stats().bytes_read)))
                .join();
            done.store(true, Relaxed);
            (run.unwrap(), watch.join().unwrap())
        });
        assert_identical(&stock, &paged, format!("{weights:?}"));
        assert!(peak <= budget && peak > budget / 2, "{peak} of {budget}");
        // Evicting the least recently used would read it all for each token, and reading a layer's weights again after
        // its attention would come to 82%.
        let per_token = reads[3] - reads[2];
        assert!(per_token >= working_set - budget && per_token < working_set * 4 / 5, "{per_token} of {working_set}");
    }
}

#[test]
fn a_budget_that_is_too_small_names_the_least_that_works() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let spec = Spec::tiny(Family::Qwen3);
    let stock = decode(&mut context(&load(spec), context_params(512)), &tokens(0, 40));
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_budget(1000)).unwrap();
    let model = load(spec);
    let mut context = context(&model, context_params(512));
    let Err(PagerError::BudgetTooSmall { budget: 1000, least }) = try_decode(&pager, &mut context, &tokens(0, 40))
    else {
        panic!("the decode did not refuse the budget");
    };
    assert!(matches!(pager.set_budget(Some(2000)), Err(PagerError::BudgetTooSmall { .. })));
    assert_eq!(pager.budget(), Some(1000));
    pager.set_budget(Some(least)).unwrap();
    assert_identical(&stock, &decode(&mut context, &tokens(0, 40)), "the least budget");
    assert!(least <= pager.least_budget() && least < pager.stats().working_set_bytes / 2);
}

#[test]
fn contexts_on_several_threads_share_the_least_budget() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let spec = Spec::tiny(Family::Llama);
    let stock = converse(&mut context(&load(spec), context_params(512)), 100, || ());
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    let model = load(spec);
    let mut contexts = [(); 3].map(|()| context(&model, context_params(512)));
    converse(&mut contexts[0], 100, || ());
    contexts[0].clear_kv_cache();
    pager.set_budget(Some(pager.least_budget() + (256 << 10))).unwrap();
    thread::scope(|scope| {
        for context in &mut contexts {
            scope.spawn(|| assert_identical(&stock, &converse(context, 100, || ()), "side by side"));
        }
    });
}

#[test]
fn only_picked_experts_and_looked_up_rows_are_read() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let shape = Shape { experts: 16, experts_used: 2, vocabulary: 8192, ..Shape::TINY };
    let spec = Spec::tiny(Family::Qwen3Moe).with_shape(shape).with_tied(false);
    let stock = decode(&mut context(&load(spec), context_params(256)), &tokens(0, 1));
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    let model = load(spec);
    pager.evict_to(0).unwrap();
    let before = pager.stats().bytes_read;
    assert_identical(&stock, &decode(&mut context(&model, context_params(256)), &tokens(0, 1)), "one token");

    let map = pager.memory_map();
    // Three F16 matrices. The picked experts together are as wide as a dense layer.
    let expert_bytes = 3 * 2 * shape.width * shape.ffn / shape.experts_used;
    assert!(pager.stats().bytes_read - before <= map.iter().map(|layer| layer.weights_resident).sum());
    for layer in map {
        let missing = (layer.weights_total - layer.weights_resident) as usize;
        match layer.layer {
            Layer::Input => assert!((1..=32 << 10).contains(&layer.weights_resident)),
            Layer::Block(_) => assert_eq!(missing / expert_bytes, 14),
            Layer::Output => assert_eq!(missing, 0),
        }
    }
}
