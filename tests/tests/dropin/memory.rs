//! What the pager holds, and what it says that it does not page.

use llama_paging::Pager;
use llama_paging::model::params::LlamaModelParams;
use llama_paging_tests::*;

use crate::small;

#[test]
fn removing_an_evicted_sequence_reads_nothing_back() {
    let _exclusive = exclusive();
    let pager = pager();
    let model = load(small(Family::Llama));
    let mut context = context(&model, context_params(1024));
    decode(&mut context, &tokens(1, 600));
    pager.evict_to(0).unwrap();
    let before = pager.stats();
    context.kv_cache_seq_rm(0, None, None).unwrap();
    let after = pager.stats();
    assert!(before.store_bytes > 0, "{before:?}");
    assert_eq!((after.store_bytes, after.kv_bytes, after.bytes_read), (0, 0, before.bytes_read));
}

/// Checks that a model works, and that the pager lists at least `bytes` of it as not paged, for this `reason`.
fn assert_unpaged(spec: Spec, params: &LlamaModelParams, reason: &str, bytes: u64) -> Pager {
    let talk = |between: &dyn Fn()| {
        converse(&mut context(&load_with(model_path(spec), params), context_params(512)), 40, between)
    };
    let expected = talk(&|| {});
    let pager = pager();
    let logits = talk(&|| {
        pager.evict_to(0).unwrap();
        let (unpaged, stats) = (pager.unpaged(), pager.stats());
        let named = unpaged.iter().filter(|entry| entry.reason.contains(reason));
        assert!(named.map(|entry| entry.bytes).sum::<u64>() >= bytes, "{unpaged:?}");
        assert_eq!(stats.unpaged_bytes, unpaged.iter().map(|entry| entry.bytes).sum::<u64>());
        assert!(stats.kv_bytes == 0 && stats.flash_bytes > 0, "the KV cache is paged all the same: {stats:?}");
    });
    assert_identical(&expected, &logits, reason);
    pager
}

#[test]
fn locked_weights_stay_and_the_pager_says_why() {
    let _exclusive = exclusive();
    let spec = small(Family::Llama);
    for mmap in [true, false] {
        let params = LlamaModelParams::default().with_use_mmap(mmap).with_use_mlock(true);
        let pager = assert_unpaged(spec, &params, "mlock", spec.weight_bytes().unwrap());
        assert_eq!(pager.stats().unpaged_bytes, 0, "the model is gone");
    }
}

#[test]
fn recurrent_state_stays_and_the_pager_says_why() {
    let _exclusive = exclusive();
    let pager = assert_unpaged(small(Family::Lfm2), &LlamaModelParams::default(), "recurrent", 1);
    assert_eq!(pager.stats().unpaged_bytes, 0, "the context is gone");
}

/// If rows were left to be read on demand, any decode could fail, and would have to copy the recurrent state first.
#[test]
fn a_hybrid_is_restored_with_all_its_embeddings() {
    let _exclusive = exclusive();
    let (pager, spec) = (pager(), small(Family::Lfm2));
    let _model = load(spec);
    pager.wait_until_restored().unwrap();
    assert!(pager.stats().weight_bytes >= spec.weight_bytes().unwrap(), "{:?}", pager.stats());
}
