//! The least budget is enough for all that a context may be asked, and a smaller one refuses only what does not fit.

use std::sync::Barrier;
use std::thread;

use llama_paging::context::LlamaContext;
use llama_paging::context::params::{KvCacheType, LlamaContextParams, LlamaPoolingType};
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::{Pager, PagerError};
use llama_paging_tests::*;

/// A model whose compute buffers for a large batch dwarf those for a token.
fn wide(family: Family) -> Spec {
    Spec::tiny(family)
        .with_shape(Shape { layers: 2, ffn: 1024, vocabulary: 2048, ..Shape::TINY })
        .with_weights(Weights::Q4_0)
}

/// Runs `work` on this thread, and returns the most that was seen resident meanwhile.
fn peak_during<T>(pager: &Pager, work: impl FnOnce() -> T) -> (T, u64) {
    let (running, ended) = std::sync::mpsc::channel::<()>();
    thread::scope(|scope| {
        let watch = scope.spawn(move || {
            let mut peak = 0;
            while ended
                .recv_timeout(std::time::Duration::from_micros(100))
                .is_err_and(|error| error == std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                peak = pager.stats().resident_bytes.max(peak);
            }
            peak
        });
        let result = work();
        drop(running);
        (result, watch.join().unwrap())
    })
}

/// Checks that `program` gives stock's values under the least budget, which is taken before its first call.
fn check(spec: Spec, params: LlamaContextParams, program: impl Fn(&mut LlamaContext) -> Vec<f32>) {
    let what = format!("{:?}", spec.family);
    println!("{what}");
    let expected = program(&mut context(&load(spec), params.clone()));
    let pager = pager();
    let model = load(spec);
    let mut context = context(&model, params);
    let least = pager.least_budget();
    pager.set_budget(Some(least)).unwrap();
    let (actual, peak) = peak_during(&pager, || program(&mut context));
    assert_identical(&expected, &actual, &what);
    assert!(peak <= least, "{what}: {peak} bytes were resident, of {least}");
    assert_eq!(pager.least_budget(), least, "{what}: the least budget has moved");
}

/// Fills both sequences to the last cell with batches of every size and all outputs, then saves, loads and shifts.
fn ask_the_most(context: &mut LlamaContext) -> Vec<f32> {
    let mut values = Vec::new();
    for counts in [[1, 0], [2, 1], [0, 256], [128, 128], [125, 127], [256, 0]] {
        let mut batch = LlamaBatch::new(256, 1);
        for (sequence, count) in (0..).zip(counts) {
            let positions = context.kv_cache_seq_pos_max(sequence) + 1..;
            for (token, position) in tokens(count as u64, count).into_iter().zip(positions) {
                batch.add(token, position, &[sequence], true).unwrap();
            }
        }
        context.decode(&mut batch).unwrap_or_else(|error| panic!("a batch of {counts:?}: {error}"));
        values.extend([0, batch.n_tokens() - 1].map(|index| context.get_logits_ith(index)).concat());
    }
    let folder = scratch();
    let [whole, one] = ["whole", "one"].map(|name| folder.path().join(name));
    context.state_save_file(&whole, &[]).unwrap();
    context.state_seq_save_file(&one, 1, &[]).unwrap();
    context.state_load_file(&whole, 0).unwrap();
    context.state_seq_load_file(&one, 1, 0).unwrap();

    context.kv_cache_seq_rm(0, Some(4), Some(100)).unwrap();
    context.kv_cache_seq_add(0, Some(100), None, -96).unwrap();
    context.kv_cache_seq_rm(1, None, None).unwrap();
    values.extend(decode(context, &tokens(1, 4)));
    context.kv_cache_seq_cp(0, 1, None, None).unwrap();
    values.extend(decode_seq(context, 1, &tokens(2, 4)));
    values
}

#[test]
fn the_least_budget_holds_every_call_that_a_context_allows() {
    let _exclusive = exclusive();
    let (f16, q8) = (KvCacheType::F16, KvCacheType::Q8_0);
    for (family, flash_attention, keys, unified, ubatch) in [
        (Family::Llama, false, f16, true, 256),
        (Family::Qwen3, true, q8, false, 16),
        (Family::Gemma3, true, f16, false, 128),
        (Family::Qwen3Moe, false, q8, false, 256),
        (Family::DeepSeek2, false, f16, true, 64),
        (Family::Lfm2, true, f16, true, 256),
        (Family::Mamba2, true, f16, false, 128),
    ] {
        let params = flash_params(1024, flash_attention).with_type_k(keys).with_n_seq_max(2).with_kv_unified(unified);
        check(wide(family), params.with_n_batch(256).with_n_ubatch(ubatch).with_swa_full(false), ask_the_most);
    }
}

#[test]
fn the_least_budget_holds_the_largest_batch_of_an_encoder() {
    let _exclusive = exclusive();
    let params = context_params(512).with_embeddings(true).with_pooling_type(LlamaPoolingType::Mean);
    check(wide(Family::Bert), params, |context| {
        let embeddings = [1, 512, 30].map(|count| {
            let mut batch = LlamaBatch::new(count, 1);
            batch.add_sequence(&tokens(1, count), 0, true).unwrap();
            context.encode(&mut batch).unwrap();
            context.embeddings_seq_ith(0).unwrap().to_vec()
        });
        embeddings.concat()
    });
}

#[test]
fn under_a_smaller_budget_small_batches_go_on_after_a_large_one_is_refused() {
    let _exclusive = exclusive();
    for family in [Family::Llama, Family::Lfm2] {
        let talk = |pager: Option<&Pager>| {
            let model = load(wide(family));
            let mut context = context(&model, context_params(1024));
            // The pager knows the smallest batch only from those that have run.
            decode(&mut context, &tokens(8, 1));
            let budget = pager.map(set_smallest_budget);
            let turns = (0..3).map(|turn| {
                let logits = match pager {
                    Some(pager) => try_decode(pager, &mut context, &tokens(turn, 1))
                        .unwrap_or_else(|error| panic!("{family:?}, turn {turn}: {error}")),
                    None => decode(&mut context, &tokens(turn, 1)),
                };
                if let Some(pager) = pager {
                    let refusal = try_decode(pager, &mut context, &tokens(9, 500)).err();
                    assert!(matches!(refusal, Some(PagerError::BudgetTooSmall { .. })), "{family:?}: {refusal:?}");
                    assert!(budget < Some(pager.least_budget()) && budget >= Some(pager.stats().resident_bytes));
                    pager.set_budget(budget).expect("a budget that works is still accepted");
                }
                logits
            });
            turns.collect::<Vec<_>>().concat()
        };
        let expected = talk(None);
        assert_identical(&expected, &talk(Some(&pager())), format!("{family:?}"));
    }
}

#[test]
fn contexts_that_start_together_take_turns_within_the_least_budget() {
    const CONTEXTS: usize = 6;
    in_own_process(|_| {
        let (spec, params) = (wide(Family::Llama), || context_params(256).with_n_batch(256));
        let expected = converse(&mut context(&load(spec), params()), 240, || ());
        let pager = pager();
        let model = load(spec);
        let least = ([(); CONTEXTS].map(|()| context(&model, params())), pager.least_budget()).1;
        pager.set_budget(Some(least)).unwrap();

        let barrier = Barrier::new(CONTEXTS);
        let talk = || {
            barrier.wait();
            let mut context = context(&model, params());
            barrier.wait();
            assert_identical(&expected, &converse(&mut context, 240, || ()), "side by side");
        };
        for _ in 0..3 {
            let ((), peak) =
                peak_during(&pager, || thread::scope(|scope| (0..CONTEXTS).for_each(|_| drop(scope.spawn(talk)))));
            assert!(peak <= least && peak > 0, "{peak} bytes were resident, of {least}");
        }
    });
}

/// A graph also has a branch for a batch of embeddings, whose two tensors would take 1000 KiB here.
#[test]
fn a_branch_that_is_not_computed_takes_none_of_the_budget() {
    let _exclusive = exclusive();
    let pager = Pager::new(pager_config().with_budget(5376 << 10)).unwrap();
    let model =
        load(Spec::tiny(Family::Llama).with_shape(Shape { layers: 2, ..Shape::TINY }).with_weights(Weights::Q4_0));
    try_decode(&pager, &mut context(&model, context_params(512)), &tokens(1, 500)).unwrap();
}
