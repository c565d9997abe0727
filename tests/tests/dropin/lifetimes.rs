//! Pagers, models and contexts come and go in any order.

use llama_paging::Pager;
use llama_paging::model::params::LlamaModelParams;
use llama_paging_tests::*;

use crate::small;

fn spec() -> Spec {
    small(Family::Qwen3).with_weights(Weights::Q4_K_M)
}

/// A conversation in a new context.
fn talk(model: &llama_paging::model::LlamaModel, between: impl FnMut()) -> Vec<f32> {
    converse(&mut context(model, context_params(512)), 300, between)
}

#[test]
fn the_pager_is_dropped_while_everything_is_evicted() {
    let _exclusive = exclusive();
    let expected = talk(&load(spec()), || {});
    let mut pager = Some(pager());
    let model = load(spec());
    let logits = talk(&model, || {
        if let Some(pager) = pager.take() {
            pager.evict_to(0).unwrap();
        }
    });
    assert_identical(&expected, &logits, "the context that lost its pager");
    assert_identical(&expected, &talk(&model, || {}), "a later context");
}

#[test]
fn a_second_pager_starts_beside_what_the_first_left() {
    let _exclusive = exclusive();
    let expected = talk(&load(spec()), || {});
    let mut current = Some(pager());
    let model = load(spec());
    let logits = talk(&model, || {
        current.take().unwrap().evict_to(0).unwrap();
        current = Some(pager());
    });
    assert_identical(&expected, &logits, "the old context");
    let pager = current.unwrap();
    assert_identical(&expected, &talk(&model, || drop(pager.evict_to(0).unwrap())), "a new context");
}

#[test]
fn a_model_from_before_the_pager_keeps_its_weights_and_pages_new_contexts() {
    let _exclusive = exclusive();
    let model = load(spec());
    let expected = talk(&model, || {});
    let pager = pager();
    let logits = talk(&model, || {
        assert_eq!(pager.stats().weight_bytes, 0);
        pager.evict_to(0).unwrap();
        assert!(pager.stats().flash_bytes > 0);
    });
    assert_identical(&expected, &logits, "an older model");
}

#[test]
fn only_one_pager_lives_at_a_time() {
    let _exclusive = exclusive();
    let clone = pager().clone();
    assert!(Pager::new(pager_config()).is_err());
    drop(clone);
    assert_eq!(pager().stats().resident_bytes, 0);
}

#[test]
fn anything_is_dropped_in_the_middle_of_a_restore() {
    let _exclusive = exclusive();
    let spec = Spec::tiny(Family::Llama).with_shape(Shape { vocabulary: 32000, ..Shape::TINY });
    let question = |model: &_| decode(&mut context(model, context_params(256)), &tokens(1, 4));
    let expected = question(&load(spec));

    for round in 0..12 {
        let pager = pager();
        // A model's first restore starts as it loads.
        drop(load(spec));
        let model = load(spec);
        let mut context = context(&model, context_params(256));
        decode(&mut context, &tokens(2, 40));
        pager.evict_to(0).unwrap();
        pager.prefetch();
        match round % 3 {
            0 => drop(pager),
            1 => drop(context),
            // The context, the model and the pager, in that order.
            _ => continue,
        }
        assert_identical(&expected, &question(&model), format!("round {round}"));
    }
}

#[test]
fn the_model_file_is_deleted_or_replaced_after_loading() {
    let _exclusive = exclusive();
    for mmap in [true, false] {
        assert_like_stock(format!("mmap {mmap}"), |evict| {
            let folder = scratch();
            let path = spec().write(&folder).unwrap();
            let model = load_with(&path, &LlamaModelParams::default().with_use_mmap(mmap));
            // Windows lets no file replace one that stock has mapped, and Wine none that is open.
            #[cfg(windows)]
            std::fs::rename(&path, folder.path().join("old")).unwrap();
            std::fs::rename(spec().with_seed(1).write(&folder).unwrap(), &path).unwrap();
            let replaced = talk(&model, evict);
            drop(folder);
            [replaced, talk(&model, evict)].concat()
        });
    }
}
