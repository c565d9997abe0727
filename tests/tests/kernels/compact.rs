//! Attention reads Q8 and Q4 blocks as they are.

use llama_paging::codec::BLOCK_TOKENS;
use llama_paging::context::LlamaContext;
use llama_paging::model::LlamaModel;
use llama_paging::{KvCodec, Pager, PagerConfig, PagerError};
use llama_paging_stock::Setup;
use llama_paging_stock::script::{self, Side};
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const BLOCKS: usize = 4;
const PROMPT: usize = BLOCKS * BLOCK_TOKENS + 3;

/// Wide enough that a compact block saves whole pages of any size.
fn wide(family: Family) -> LlamaModel {
    let spec = Spec::tiny(family);
    load(spec.with_shape(Shape { layers: 2, ffn: 256, kv_heads: 4, ..spec.shape }))
}

fn config(codec: KvCodec) -> PagerConfig {
    pager_config().with_kv_codec(codec).with_block_attention(true)
}

fn prefilled(model: &LlamaModel) -> LlamaContext<'_> {
    let mut context = context(model, flash_params(2048, true));
    decode(&mut context, &tokens(1, PROMPT));
    context
}

/// Batches for each of the kernels.
fn talk(context: &mut LlamaContext) -> Vec<f32> {
    [1, 3, 21].map(|count| decode(context, &tokens(count as u64, count))).concat()
}

/// The logits when an eviction has rounded the blocks, and what the KV takes before and after. With `decodes`, saving the state
/// then brings them back to F16.
fn after_eviction(codec: KvCodec, family: Family, decodes: bool) -> (Vec<f32>, u64, u64) {
    let (pager, model) = (Pager::new(config(codec)).unwrap(), wide(family));
    let mut context = prefilled(&model);
    let exact_bytes = pager.stats().kv_bytes;
    pager.evict_to(0).unwrap();
    decodes.then(|| state_bytes(&context));
    (talk(&mut context), exact_bytes, pager.stats().kv_bytes + pager.stats().compressed_bytes)
}

#[test]
fn evicted_blocks_come_back_compact_and_agree_with_decoded_ones() {
    let _exclusive = exclusive();
    let cases =
        [(KvCodec::Q8, Family::Llama, 66), (KvCodec::Q4, Family::Llama, 76), (KvCodec::Q8, Family::DeepSeek2, 90)];
    for (codec, family, percent) in cases {
        let (expected, exact_bytes, decoded_bytes) = after_eviction(codec, family, true);
        let (found, _, compact_bytes) = after_eviction(codec, family, false);
        // Only the decoded values have been rounded to F16.
        let error = relative_difference(&expected, &found);
        assert!(error > 0.0 && error < 0.003, "{codec:?}, {family:?}: off by {error}");
        assert_eq!(decoded_bytes, exact_bytes);
        assert!(compact_bytes <= exact_bytes * percent / 100, "{codec:?}: {compact_bytes} of {exact_bytes}");
    }
}

#[test]
fn an_eviction_that_compacting_meets_leaves_nothing_to_read() {
    let _exclusive = exclusive();
    let (expected, exact_bytes, _) = after_eviction(KvCodec::Q8, Family::Llama, false);
    let (pager, model) = (Pager::new(config(KvCodec::Q8).with_write_behind(false)).unwrap(), wide(Family::Llama));
    let mut context = prefilled(&model);
    pager.evict_to(pager.stats().resident_bytes - 1).unwrap();
    let before = pager.stats();
    // Embedding rows go first, and each full block can then give 47%.
    let rows = before.weight_bytes - pager.memory_map().iter().skip(1).map(|layer| layer.weights_total).sum::<u64>();
    pager.evict_to(before.resident_bytes - rows - exact_bytes / 4).unwrap();
    let after = pager.stats();
    assert_eq!((after.flash_bytes, after.compressed_bytes, after.bytes_written), (0, 0, 0), "{before:?}\n{after:?}");
    assert!(after.kv_bytes <= exact_bytes * 3 / 4, "{after:?}");
    // Blocks that exist only in their compact places can be written too.
    pager.evict_to(0).unwrap();
    assert_identical(&expected, &talk(&mut context), "after compacting");
}

#[test]
fn compact_kv_takes_half_the_memory_and_survives_budgets_saves_and_its_pager() {
    let _exclusive = exclusive();
    let (expected, exact_bytes, _) = after_eviction(KvCodec::Q8, Family::Llama, false);
    for case in ["nothing", "budget", "state", "conversation", "no pager"] {
        let folder = scratch();
        let config = pager_config().with_kv_codec(KvCodec::Q8).with_compact_kv(true).with_conversations(&folder);
        let (pager, model) = (Pager::new(config.with_write_behind(false)).unwrap(), wide(Family::Llama));
        let mut context = prefilled(&model);
        let is_compact = |pager: &Pager| pager.stats().kv_bytes + pager.stats().compressed_bytes <= exact_bytes * 2 / 3;
        assert!(is_compact(&pager) && pager.stats().bytes_written == 0, "{:?}", pager.stats());
        match case {
            "budget" => drop(pager.set_budget(Some(pager.least_budget())).unwrap()),
            "state" => drop(state_bytes(&context)),
            "conversation" => {
                let conversations = pager.conversations().unwrap();
                conversations.save(&mut context, 0, "chat", &[], b"").unwrap();
                conversations.resume(&mut context, 0, "chat").unwrap();
            }
            "no pager" => {
                drop(pager);
                state_bytes(&context);
                assert!(relative_difference(&expected, &talk(&mut context)) < 0.003);
                continue;
            }
            _ => {}
        }
        assert_identical(&expected, &talk(&mut context), case);
        assert!(is_compact(&pager), "{case}: {:?}", pager.stats());
    }
}

#[test]
fn compact_kv_is_refused_without_a_lossy_codec() {
    let _exclusive = exclusive();
    let error = Pager::new(pager_config().with_compact_kv(true)).unwrap_err();
    assert!(matches!(&error, PagerError::Unsupported(why) if why.contains("Q8")), "{error}");
}

/// Blocks are rounded as they fill, so when they are evicted no longer matters.
#[test]
fn random_calls_on_compact_kv_give_the_same_bits_with_and_without_evictions() {
    let _exclusive = exclusive();
    for seed in seeds(0..8) {
        let run = |evicts: bool| {
            let (folder, mut lines, mut rng) = (scratch(), Vec::new(), SmallRng::seed_from_u64(seed));
            let config = config(KvCodec::Q8).with_compact_kv(true).with_write_behind(evicts);
            let pager = Pager::new(config).unwrap();
            script::run(backend(), Setup::round(seed).with_f16_rows(), folder.path(), Side::Stock(&[]), |line| {
                lines.push(line);
                if evicts && rng.random() {
                    pager
                        .evict_to(rng.random_range(0..=pager.stats().working_set_bytes) * rng.random_range(0..2))
                        .unwrap();
                    rng.random_bool(0.3).then(|| pager.prefetch());
                }
            });
            assert!(pager.take_error().is_none(), "seed {seed}");
            lines
        };
        let (quiet, disturbed) = (run(false), run(true));
        let differing = quiet.iter().zip(&disturbed).enumerate().find(|(_, (quiet, disturbed))| quiet != disturbed);
        assert!(differing.is_none(), "seed {seed}: {differing:#?}");
    }
}
