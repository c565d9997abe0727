//! Calls beside decoding: embeddings, adapters and samplers.

use llama_paging::context::params::LlamaPoolingType;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::sampling::LlamaSampler;
use llama_paging_tests::*;

use crate::small;

#[test]
fn logits_outlive_an_eviction() {
    let _exclusive = exclusive();
    assert_like_stock("logits", |evict| {
        let model = load(small(Family::Llama));
        let mut context = context(&model, context_params(256));
        let mut batch = LlamaBatch::new(200, 1);
        batch.add_sequence(&tokens(1, 200), 0, true).unwrap();
        context.decode(&mut batch).unwrap();
        evict();
        let logits: Vec<_> = (0..200).flat_map(|index| context.get_logits_ith(index)).copied().collect();
        [logits, decode(&mut context, &tokens(2, 1))].concat()
    });
}

#[test]
fn a_decoder_gives_embeddings() {
    let _exclusive = exclusive();
    for pooling in [LlamaPoolingType::None, LlamaPoolingType::Last] {
        assert_like_stock(format!("{pooling:?}"), |evict| {
            let model = load(small(Family::Qwen3));
            let mut context = context(&model, context_params(512).with_embeddings(true).with_pooling_type(pooling));
            let mut embeddings = Vec::new();
            for round in 0..3 {
                let mut batch = LlamaBatch::new(140, 1);
                for (token, position) in tokens(round, 140).into_iter().zip(140 * round as i32..) {
                    batch.add(token, position, &[0], true).unwrap();
                }
                context.decode(&mut batch).unwrap();
                evict();
                embeddings.extend(match pooling {
                    LlamaPoolingType::None => context.embeddings_ith(139).unwrap(),
                    _ => context.embeddings_seq_ith(0).unwrap(),
                });
            }
            embeddings
        });
    }
}

#[test]
fn a_lora_adapter_is_loaded_set_and_removed() {
    let _exclusive = exclusive();
    for weights in [Weights::F16, Weights::Q4_0] {
        let spec = small(Family::Llama).with_weights(weights);
        assert_like_stock(format!("{weights:?}"), |evict| {
            let mut model = load(spec);
            evict();
            let mut lora = model.lora_adapter_init(lora_path(spec)).unwrap();
            let mut context = context(&model, context_params(256));
            let plain = converse(&mut context, 20, evict);
            context.clear_kv_cache();
            context.lora_adapter_set(&mut lora, 1.0).unwrap();
            let adapted = converse(&mut context, 20, evict);
            assert!(max_difference(&plain, &adapted) > 0.1, "the adapter has no effect");
            context.lora_adapter_remove(&mut lora).unwrap();
            [plain, adapted, converse(&mut context, 20, evict)].concat()
        });
    }
}

#[test]
fn sampling_follows_a_grammar() {
    let _exclusive = exclusive();
    assert_like_stock("grammar", |evict| {
        let model = load(small(Family::Llama));
        let mut context = context(&model, context_params(256));
        let grammar = LlamaSampler::grammar(&model, r#"root ::= "[" [0-9]{6} "]""#, "root").unwrap();
        let mut sampler = LlamaSampler::chain_simple([grammar, LlamaSampler::dist(7)]);
        let (mut logits, mut text) = (decode(&mut context, &tokens(1, 30)), Vec::new());
        for _ in 0..8 {
            evict();
            let token = sampler.sample(&context, -1);
            text.extend(model.vocab().token_to_piece(token, false, None));
            logits.extend(decode(&mut context, &[token]));
        }
        assert!(matches!(&text[..], [b'[', digits @ .., b']'] if digits.iter().all(u8::is_ascii_digit)), "{text:?}");
        logits
    });
}

/// Such samplers are part of the graph, and have buffers of their own.
#[test]
fn samplers_run_on_the_back_end() {
    let _exclusive = exclusive();
    assert_like_stock("samplers", |evict| {
        let model = load(small(Family::Llama));
        let chain = LlamaSampler::chain_simple([LlamaSampler::top_k(40), LlamaSampler::dist(7)]);
        let mut context = model.new_context_with_samplers(backend(), context_params(256), [(0, chain)]).unwrap();
        let mut token = tokens(1, 1)[0];
        let sampled = (0..12).map(|position| {
            let mut batch = LlamaBatch::new(1, 1);
            batch.add(token, position, &[0], true).unwrap();
            context.decode(&mut batch).unwrap();
            evict();
            token = context.sampled_token_ith(0).expect("the back end sampled");
            token.0 as f32
        });
        sampled.collect()
    });
}

#[test]
fn a_full_context_is_an_error_and_stays_usable() {
    let _exclusive = exclusive();
    assert_like_stock("full", |evict| {
        let model = load(small(Family::Llama));
        let mut context = context(&model, context_params(256));
        decode(&mut context, &tokens(1, 250));
        evict();
        let mut batch = LlamaBatch::new(10, 1);
        for (token, position) in tokens(2, 10).into_iter().zip(250..) {
            batch.add(token, position, &[0], true).unwrap();
        }
        assert_eq!(context.decode(&mut batch), Err(llama_paging::DecodeError::NoKvCacheSlot));
        evict();
        decode(&mut context, &tokens(2, 6))
    });
}
