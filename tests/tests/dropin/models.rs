//! Families, weight types and KV types.

use llama_paging::context::params::LlamaPoolingType;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::params::LlamaModelParams;
use llama_paging_tests::*;

use crate::{Layout, small};

#[test]
fn every_family_with_and_without_flash_attention() {
    let _exclusive = exclusive();
    for family in Family::DECODERS {
        for layout in Layout::F16 {
            assert_like_stock(format!("{family:?} {layout:?}"), |evict| {
                converse(&mut context(&load(small(family)), layout.params(1024)), 300, evict)
            });
        }
    }
}

#[test]
fn every_kv_type() {
    let _exclusive = exclusive();
    for layout in Layout::ALL {
        assert_like_stock(format!("{layout:?}"), |evict| {
            converse(&mut context(&load(small(Family::Qwen3)), layout.params(1024)), 520, evict)
        });
    }
}

#[test]
fn every_weight_type_mapped_or_not_tied_or_not_split_or_not() {
    let _exclusive = exclusive();
    for weights in [Weights::F16, Weights::BF16, Weights::Q8_0, Weights::Q4_0, Weights::Q4_K_M] {
        for (family, tied, splits) in [(Family::Llama, true, 1), (Family::Llama, false, 3), (Family::Qwen3Moe, true, 2)]
        {
            let spec = small(family).with_weights(weights).with_tied(tied).with_splits(splits);
            for mmap in [true, false] {
                assert_like_stock(format!("{spec:?}, mmap {mmap}"), |evict| {
                    let model = load_with(model_path(spec), &LlamaModelParams::default().with_use_mmap(mmap));
                    converse(&mut context(&model, context_params(256)), 20, evict)
                });
            }
        }
    }
}

/// Tensors of many megabytes are read and repacked in several pieces.
#[test]
fn large_tensors() {
    let _exclusive = exclusive();
    let shape = Shape { layers: 1, width: 1024, ffn: 8192, vocabulary: 20008, ..Shape::TINY };
    for family in [Family::Qwen3, Family::Qwen3Moe] {
        for weights in [Weights::Q4_0, Weights::Q4_K_M] {
            let spec = Spec::tiny(family).with_shape(shape).with_weights(weights).with_tied(true);
            assert_like_stock(format!("{spec:?}"), |evict| {
                converse(&mut context(&load(spec), context_params(256)), 8, evict)
            });
        }
    }
}

#[test]
fn a_sliding_window_overwrites_its_blocks_several_times() {
    let _exclusive = exclusive();
    for layout in Layout::F16 {
        assert_like_stock(format!("{layout:?}"), |evict| {
            let model = load(small(Family::Gemma3));
            // The window's cache has two blocks: 96 + 200 cells, rounded up.
            let mut context = context(&model, layout.params(2048).with_swa_full(false).with_n_ubatch(200));
            let logits = (0..8).flat_map(|round| {
                evict();
                decode(&mut context, &tokens(round, [90, 330][round as usize % 2]))
            });
            let logits = logits.collect();
            assert!(context.kv_cache_seq_pos_min(0) > 1000, "the window did not slide");
            logits
        });
    }
}

#[test]
fn bert_encodes() {
    let _exclusive = exclusive();
    for weights in [Weights::F16, Weights::Q4_0] {
        assert_like_stock(format!("{weights:?}"), |evict| {
            let model = load(small(Family::Bert).with_weights(weights));
            let params = context_params(512).with_embeddings(true).with_pooling_type(LlamaPoolingType::Mean);
            let mut context = context(&model, params.with_n_seq_max(2).with_kv_unified(true));
            let mut embeddings = Vec::new();
            for round in 0..4 {
                let mut batch = LlamaBatch::new(64, 1);
                batch.add_sequence(&tokens(round, 40), 0, true).unwrap();
                batch.add_sequence(&tokens(round + 9, 7), 1, true).unwrap();
                context.encode(&mut batch).unwrap();
                evict();
                embeddings.extend([0, 1].map(|sequence| context.embeddings_seq_ith(sequence).unwrap()).concat());
            }
            embeddings
        });
    }
}

#[test]
fn a_trained_model() {
    let _exclusive = exclusive();
    assert_like_stock("SmolLM2", |evict| {
        let model = load_with(real_model_path(), &LlamaModelParams::default());
        converse(&mut context(&model, context_params(512)), 24, evict)
    });
}
