//! Attention on the device reads the pager's Q8 and Q4 blocks as they are.

use llama_paging::context::LlamaContext;
use llama_paging::context::params::KvCacheType;
use llama_paging::model::LlamaModel;
use llama_paging::opencl::Device;
use llama_paging::{KvCodec, Pager, PagerConfig};
use llama_paging_tests::*;

use crate::sequences::rearrange;
use crate::{assert_close, both_kinds, device, listing, load_on};

/// Four full blocks and a few tokens. Q4 spares the first block and the latest ones.
const PROMPT: usize = 1100;

fn load_small(device: Device) -> LlamaModel {
    load_on(device, model_path(Spec::tiny(Family::Qwen3).with_shape(Shape { layers: 2, ..Shape::TINY })))
}

fn prefilled(model: &LlamaModel) -> LlamaContext<'_> {
    let mut context = context(model, context_params(1280));
    decode(&mut context, &tokens(1, PROMPT));
    context
}

fn talk(context: &mut LlamaContext) -> Vec<f32> {
    [8, 1].map(|count| decode(context, &tokens(count as u64, count))).concat()
}

/// A GPU's least allocation may hold a whole tensor of this model.
fn frees_small_blocks(device: Device) -> bool {
    let is_gpu = listing(device).is_gpu;
    if is_gpu {
        eprintln!("SKIPPED on a GPU: the check that compact blocks take less memory");
    }
    !is_gpu
}

fn config(codec: KvCodec) -> PagerConfig {
    pager_config().with_kv_codec(codec)
}

#[test]
fn evicted_blocks_come_back_compact_and_give_the_bits_of_decoded_ones() {
    let _exclusive = exclusive();
    let exact = talk(&mut prefilled(&load_small(device())));
    for (codec, share, percent) in [(KvCodec::Q8, 0.02, 70), (KvCodec::Q4, 0.3, 80)] {
        // The CPU codes blocks in shared memory, and the device those in plain buffers.
        let runs = both_kinds().map(|device| {
            let (pager, model) = (Pager::new(config(codec)).unwrap(), load_small(device));
            let mut context = prefilled(&model);
            let exact_bytes = pager.stats().kv_bytes;
            pager.evict_to(0).unwrap();
            let (compact, stats) = (talk(&mut context), pager.stats());
            assert!(
                !frees_small_blocks(device) || stats.kv_bytes <= exact_bytes * percent / 100,
                "{codec:?}: {stats:?} of {exact_bytes}"
            );

            // Saving the state decodes every block.
            context.clear_kv_cache_seq(Some(0), Some(PROMPT as u32), None).unwrap();
            state_bytes(&context);
            assert!(pager.stats().kv_bytes >= exact_bytes);
            assert_identical(&talk(&mut context), &compact, format_args!("{codec:?}, decoded"));
            compact
        });
        assert_identical(&runs[0], &runs[1], format_args!("{codec:?}, both kinds of memory"));
        assert!(max_difference(&exact, &runs[0]) > 0.0, "{codec:?} lost nothing, so it was not used");
        assert_close(&exact, &runs[0], share, format_args!("{codec:?}"));
    }
}

#[test]
fn an_eviction_that_compacting_meets_leaves_nothing_to_read_or_upload() {
    let _exclusive = exclusive();
    for device in both_kinds().into_iter().filter(|&device| frees_small_blocks(device)) {
        let (pager, model) = (Pager::new(config(KvCodec::Q8).with_write_behind(false)).unwrap(), load_small(device));
        let mut context = prefilled(&model);
        // Compute buffers and the rows of the embedding table go first.
        pager.evict_to(pager.stats().resident_bytes - 1).unwrap();
        let before = pager.stats();
        let rows =
            before.weight_bytes - pager.memory_map().iter().skip(1).map(|layer| layer.weights_total).sum::<u64>();
        let report = pager.evict_to(before.resident_bytes - rows - before.kv_bytes / 5).unwrap();
        let after = pager.stats();
        assert!(report.shortfall.is_none() && device.allocated_bytes() <= after.resident_bytes, "{report:?}");
        assert_eq!(
            (after.flash_bytes, after.compressed_bytes, after.bytes_written),
            (0, 0, 0),
            "{before:?}\n{after:?}"
        );
        assert!(after.kv_bytes < before.kv_bytes, "{after:?}");
        let kernels = device.profile(|| drop(talk(&mut context)));
        assert!(kernels.iter().all(|kernel| kernel.name != "kv_decode") && pager.stats().kv_bytes < before.kv_bytes);
    }
}

/// Blocks are rounded as they fill, so when they are evicted no longer matters.
#[test]
fn compact_kv_gives_the_same_bits_across_evictions_and_under_a_budget() {
    let _exclusive = exclusive();
    for device in both_kinds() {
        let [quiet, evicted, bounded] = ["quiet", "evicted", "bounded"].map(|case| {
            let (pager, model) = (Pager::new(config(KvCodec::Q8).with_compact_kv(true)).unwrap(), load_small(device));
            rearrange(&model, (true, KvCacheType::F16), || match case {
                "evicted" => drop(pager.evict_to(0).unwrap()),
                "bounded" => {
                    let held = pager.stats().resident_bytes.max(device.allocated_bytes());
                    assert!(
                        pager.budget().is_none_or(|budget| held <= budget.max(pager.least_budget())),
                        "{:?}",
                        pager.stats()
                    );
                    pager.set_budget(Some(pager.least_budget())).unwrap();
                }
                _ => {}
            })
        });
        assert_identical(&quiet, &evicted, "evicted");
        assert_identical(&quiet, &bounded, "under a budget");
        let exact = rearrange(&load_small(device), (true, KvCacheType::F16), || ());
        assert!(max_difference(&exact, &quiet) > 0.0, "no block was rounded");
    }
}
