//! The block kernel gives stock's logits up to rounding, and its own bits whatever is evicted.

use llama_paging::Pager;
use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::LlamaModel;
use llama_paging_tests::*;

/// Enough for a second block.
const PROMPT: usize = 270;
/// A share of the greatest logit. Stock rounds queries to F16, and for short batches its sums too.
const TOLERANCE: f32 = 0.01;

fn block_pager() -> Pager {
    Pager::new(pager_config().with_block_attention(true)).unwrap()
}

fn small(family: Family) -> LlamaModel {
    let spec = Spec::tiny(family);
    load(spec.with_shape(Shape { layers: 2, ..spec.shape }))
}

fn params() -> LlamaContextParams {
    context_params(1024).with_flash_attention_policy(llama_cpp_sys_2::LLAMA_FLASH_ATTN_TYPE_ENABLED)
}

/// A long prefill, then batches of each size that the kernel treats differently.
fn talk(model: &LlamaModel, params: LlamaContextParams, between: impl Fn()) -> Vec<f32> {
    let mut context = context(model, params);
    let turns = [PROMPT, 8, 1, 3, 21].map(|count| {
        between();
        decode(&mut context, &tokens(count as u64, count))
    });
    turns.concat()
}

#[track_caller]
fn assert_rounds_differently(stock: &[f32], ours: &[f32], what: impl std::fmt::Debug) {
    let error = relative_difference(stock, ours);
    println!("{what:?}: {error}");
    assert!(error > 0.0, "{what:?}: the block kernel did not run");
    assert!(error < TOLERANCE, "{what:?}: logits are off by {error} of the greatest");
}

fn agrees_with_stock(families: &[Family]) {
    let _exclusive = exclusive();
    for &family in families {
        let stock = talk(&small(family), params(), || {});
        let _pager = block_pager();
        assert_rounds_differently(&stock, &talk(&small(family), params(), || {}), family);
    }
}

#[test]
fn a_dense_model_agrees_with_stock() {
    agrees_with_stock(&[Family::Qwen3]);
}

#[test]
fn sliding_windows_hybrids_and_latent_attention_agree_with_stock() {
    agrees_with_stock(&[Family::Gemma3, Family::Lfm2, Family::DeepSeek2]);
}

#[test]
fn sequences_in_one_batch_agree_with_stock() {
    let _exclusive = exclusive();
    for unified in [false, true] {
        let run = || {
            let model = small(Family::Llama);
            let mut context = context(&model, params().with_n_seq_max(2).with_kv_unified(unified));
            decode_seq(&mut context, 0, &tokens(1, 70));
            decode_seq(&mut context, 1, &tokens(2, 40));
            let mut batch = LlamaBatch::new(10, 1);
            for (index, token) in (0..).zip(tokens(3, 10)) {
                batch.add(token, [70, 40][index as usize % 2] + index / 2, &[index % 2], index >= 8).unwrap();
            }
            context.decode(&mut batch).unwrap();
            [context.get_logits_ith(8), context.get_logits_ith(9)].concat()
        };
        let stock = run();
        let _pager = block_pager();
        assert_rounds_differently(&stock, &run(), ("unified", unified));
    }
}

#[test]
fn eviction_and_the_number_of_threads_change_no_bit() {
    let _exclusive = exclusive();
    let pager = block_pager();
    let model = small(Family::Llama);
    let expected = talk(&model, params(), || {});
    for (quarters, threads) in [(0, 1), (2, 2)] {
        let read = pager.stats().bytes_read;
        let evict = || _ = pager.evict_to(pager.stats().working_set_bytes * quarters / 4).unwrap();
        let found = talk(&model, params().with_n_threads(threads).with_n_threads_batch(threads), evict);
        assert_identical(&expected, &found, format!("{quarters} quarters kept, {threads} threads"));
        assert!(pager.stats().bytes_read > read);
    }
}

#[test]
fn quantised_caches_agree_with_stock_and_change_no_bit_when_evicted() {
    use KvCacheType::{F16, Q4_0, Q5_1, Q8_0};
    let _exclusive = exclusive();
    for (keys, values) in [(Q8_0, Q8_0), (Q4_0, F16), (F16, Q4_0), (Q5_1, Q5_1)] {
        let run =
            |between: &dyn Fn()| talk(&small(Family::Llama), params().with_type_k(keys).with_type_v(values), between);
        let (stock, pager) = (run(&|| {}), block_pager());
        let (ours, error) = (run(&|| {}), |ours: &[f32]| relative_difference(&stock, ours));
        // A small difference in one layer can change a code of the next one's cache.
        let expected = if keys == Q5_1 { 0.0..=0.0 } else { f32::MIN_POSITIVE..=5.0 * TOLERANCE };
        assert!(expected.contains(&error(&ours)), "{keys:?} and {values:?}: off by {}", error(&ours));
        assert_identical(&ours, &run(&|| _ = pager.evict_to(0).unwrap()), format!("{keys:?} and {values:?}"));
    }
}
