//! Context shift, sequence copy and saved state on the device.

use llama_paging::context::params::KvCacheType;
use llama_paging::model::LlamaModel;
use llama_paging_models::{Family, Spec};
use llama_paging_tests::*;

use crate::{assert_close, both_kinds, load_on, quantised};

/// Uses everything that touches the cache outside a decode, calling `between` before each. Returns all logits.
pub fn rearrange(model: &LlamaModel, (unified, cache): (bool, KvCacheType), mut between: impl FnMut()) -> Vec<f32> {
    let params = quantised(context_params(1024), cache).with_n_seq_max(2).with_kv_unified(unified);
    let mut context = context(model, params.clone());
    let mut all = decode(&mut context, &tokens(1, 300));

    between();
    context.copy_kv_cache_seq(0, 1, None, None).unwrap();
    all.extend(decode_seq(&mut context, 1, &tokens(2, 5)));
    context.clear_kv_cache_seq(Some(0), None, None).unwrap();

    between();
    context.clear_kv_cache_seq(Some(1), Some(4), Some(100)).unwrap();
    context.kv_cache_seq_add(1, Some(100), None, -96).unwrap();
    all.extend(decode_seq(&mut context, 1, &tokens(3, 3)));

    between();
    let folder = scratch();
    let file = folder.path().join("state");
    context.state_save_file(&file, &[]).unwrap();
    let mut loaded = llama_paging_tests::context(model, params);
    loaded.state_load_file(&file, 1).unwrap();

    between();
    all.extend(decode_seq(&mut loaded, 1, &tokens(4, 2)));
    all
}

#[test]
fn shift_copy_and_state_agree_with_the_cpu() {
    let _exclusive = exclusive();
    let spec = Spec::tiny(Family::Qwen3);
    let [shared, plain] = both_kinds();
    let cases = [
        (shared, (false, KvCacheType::F16), 0.01),
        (plain, (true, KvCacheType::F16), 0.01),
        (plain, (false, KvCacheType::Q8_0), 0.02),
        (shared, (true, KvCacheType::Q4_0), 0.08),
    ];
    for (device, cache, share) in cases {
        let on_device = rearrange(&load_on(device, model_path(spec)), cache, || ());
        assert_close(&rearrange(&load(spec), cache, || ()), &on_device, share, format_args!("{cache:?}"));
    }
}
