//! A decode that fails in any micro-batch leaves the context exactly as if it had never been made.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use llama_paging::context::LlamaContext;
use llama_paging::context::params::{LlamaContextParams, LlamaPoolingType};
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::sampling::LlamaSampler;
use llama_paging::{Pager, PagerConfig, PagerError};
use llama_paging_tests::*;

use crate::disk::{Disk, Fault, Kind};

/// All that a program sees after the failure: logits or embeddings, and saved bytes.
type Seen = (Vec<f32>, Vec<u8>);

/// A context's life around one batch that fails.
struct Story<'a> {
    spec: Spec,
    params: LlamaContextParams,
    before: &'a dyn Fn(&mut LlamaContext),
    doomed: &'a dyn Fn(&LlamaContext) -> LlamaBatch<'static>,
    after: &'a dyn Fn(&mut LlamaContext) -> Seen,
}

/// A model that is far larger than its compute buffers, so that under a budget every micro-batch reads weights.
fn spec(family: Family) -> Spec {
    Spec::tiny(family).with_shape(Shape { ffn: 1024, ..Shape::TINY })
}

fn params() -> LlamaContextParams {
    context_params(3 * 512).with_n_seq_max(3).with_n_batch(192).with_n_ubatch(32).with_swa_full(false)
}

impl Story<'_> {
    fn run(&self, context: &mut LlamaContext, batch: &mut LlamaBatch) -> bool {
        if self.spec.family == Family::Bert { context.encode(batch).is_ok() } else { context.decode(batch).is_ok() }
    }

    /// Runs the doomed batch under a budget that only just holds it. Returns that, and the bytes that the batch read.
    fn measure(&self, pager: &Pager, context: &mut LlamaContext) -> (u64, u64) {
        let (mut batch, mut budget) = ((self.doomed)(context), set_smallest_budget(pager));
        loop {
            pager.evict_to(0).unwrap();
            let before = pager.stats().bytes_read;
            if self.run(context, &mut batch) {
                return (budget, pager.stats().bytes_read - before);
            }
            let error = pager.take_error();
            let Some(PagerError::BudgetTooSmall { least, .. }) = error else { panic!("{error:?}") };
            assert!(least > budget, "{error:?}");
            // What a batch needs varies by a few pages with where its buffers lie.
            budget = least + (64 << 10);
            pager.set_budget(Some(budget)).unwrap();
        }
    }

    /// Fails the batch for its budget, and at reads from its first to its last micro-batch.
    fn check(&self, what: impl std::fmt::Display) {
        let (expected, expected_bytes) = {
            let model = load(self.spec);
            let mut context = context(&model, self.params.clone());
            (self.before)(&mut context);
            (self.after)(&mut context)
        };
        let (folder, disk) = (scratch(), Disk::new());
        let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
        let model = load(self.spec);
        let start = || {
            pager.set_budget(None).unwrap();
            let mut context = context(&model, self.params.clone());
            (self.before)(&mut context);
            context
        };
        let (budget, reads) = self.measure(&pager, &mut start());

        for percent in [None, Some(2), Some(45), Some(85)] {
            let what = format!("{what}, failing at {percent:?}% of its reads");
            let mut context = start();
            let mut batch = (self.doomed)(&context);
            if let Some(percent) = percent {
                pager.set_budget(Some(budget)).unwrap();
                pager.evict_to(0).unwrap();
                let read = AtomicU64::new(0);
                disk.set_rule(move |operation| {
                    let is_read = matches!(operation.kind, Kind::ReadModel | Kind::Read);
                    let bytes = operation.range.end - operation.range.start;
                    (is_read && read.fetch_add(bytes, Relaxed) > reads * percent / 100)
                        .then_some(Fault::Errno(libc::EIO))
                });
            } else {
                set_smallest_budget(&pager);
            }
            assert!(!self.run(&mut context, &mut batch), "{what}: the call did not fail");
            match (percent, pager.take_error()) {
                (None, Some(PagerError::BudgetTooSmall { .. })) | (Some(_), Some(PagerError::Io { .. })) => {}
                (_, error) => panic!("{what}: the pager says {error:?}"),
            }
            disk.heal();
            pager.set_budget(None).unwrap();
            let (values, bytes) = (self.after)(&mut context);
            assert_identical(&expected, &values, &what);
            assert!(expected_bytes == bytes, "{what}: the saved state differs");
        }
    }
}

/// Ends with a batch whose sequences are out of order. llama.cpp sorts its outputs only when they are first read.
fn start_three_sequences(context: &mut LlamaContext) {
    decode_seq(context, 0, &tokens(1, 100));
    let mut batch = batch(context, &[(2, &tokens(2, 9)), (1, &tokens(3, 5)), (0, &tokens(4, 6))]);
    context.decode(&mut batch).unwrap();
}

/// The outputs of [`start_three_sequences`].
const OUTPUTS: [i32; 3] = [8, 13, 19];

/// Six micro-batches, which overwrite cells that a sliding window still needs. Sequence 1 takes no part.
fn long_batch(context: &LlamaContext) -> LlamaBatch<'static> {
    batch(context, &[(0, &tokens(5, 170)), (2, &tokens(6, 12))])
}

fn earlier_logits(context: &LlamaContext) -> Vec<f32> {
    OUTPUTS.map(|index| context.get_logits_ith(index)).concat()
}

fn ask_all(context: &mut LlamaContext) -> Vec<f32> {
    [1, 0, 2].map(|sequence| decode_seq(context, sequence, &tokens(7, 2))).concat()
}

#[test]
fn cells_windows_recurrent_state_and_earlier_logits_stay() {
    let _exclusive = exclusive();
    let families = [Family::Llama, Family::Gemma3, Family::Lfm2, Family::Mamba2];
    for (family, unified) in families.into_iter().flat_map(|family| [(family, true), (family, false)]) {
        let after = |context: &mut LlamaContext| {
            let (logits, state) = (earlier_logits(context), state_bytes(context));
            ([logits, ask_all(context)].concat(), [state, state_bytes(context)].concat())
        };
        let (spec, params) = (spec(family), params().with_kv_unified(unified));
        Story { spec, params, before: &start_three_sequences, doomed: &long_batch, after: &after }
            .check(format!("{family:?}, unified {unified}"));
    }
}

#[test]
fn rollback_snapshots_and_a_pending_rewind_stay() {
    let _exclusive = exclusive();
    let rewind = |context: &mut LlamaContext, sequence: i32, count: i32| {
        let from = context.kv_cache_seq_pos_max(sequence) + 1 - count;
        assert_eq!(context.clear_kv_cache_seq(Some(sequence as u32), Some(from as u32), None), Ok(true));
    };
    for unified in [true, false] {
        let before = |context: &mut LlamaContext| {
            start_three_sequences(context);
            rewind(context, 2, 1);
        };
        let after = |context: &mut LlamaContext| {
            rewind(context, 0, 3);
            rewind(context, 1, 2);
            (ask_all(context), state_bytes(context))
        };
        let params = params().with_kv_unified(unified).with_n_rs_seq(3);
        Story { spec: spec(Family::Lfm2), params, before: &before, doomed: &long_batch, after: &after }
            .check(format!("unified {unified}"));
    }
}

/// Keys that are rotated twice round differently from keys that are rotated once, so a shift that ran would show.
#[test]
fn shifts_and_copies_stay_pending() {
    let _exclusive = exclusive();
    for family in [Family::Llama, Family::Gemma3, Family::Lfm2] {
        let before = |context: &mut LlamaContext| {
            start_three_sequences(context);
            context.kv_cache_seq_rm(1, None, None).unwrap();
            context.kv_cache_seq_cp(2, 1, None, None).unwrap();
            context.kv_cache_seq_add(0, Some(50), None, 7).unwrap();
        };
        let after = |context: &mut LlamaContext| {
            context.kv_cache_seq_add(0, Some(60), None, 5).unwrap();
            ([earlier_logits(context), ask_all(context)].concat(), state_bytes(context))
        };
        let (spec, params) = (spec(family), params().with_kv_unified(false));
        Story { spec, params, before: &before, doomed: &long_batch, after: &after }.check(format!("{family:?}"));
    }
}

/// The batch takes cells that are free, but that the copy has yet to read once it is pending again.
#[test]
fn a_pending_copy_keeps_its_removed_source() {
    let _exclusive = exclusive();
    for family in [Family::Llama, Family::Gemma3, Family::Lfm2] {
        let before = |context: &mut LlamaContext| {
            start_three_sequences(context);
            context.kv_cache_seq_rm(1, None, None).unwrap();
            context.kv_cache_seq_cp(0, 1, None, None).unwrap();
            context.kv_cache_seq_rm(0, None, None).unwrap();
        };
        let after = |context: &mut LlamaContext| (ask_all(context), state_bytes(context));
        let (spec, params) = (spec(family), params().with_kv_unified(false));
        Story { spec, params, before: &before, doomed: &long_batch, after: &after }.check(format!("{family:?}"));
    }
}

#[test]
fn earlier_embeddings_stay() {
    let _exclusive = exclusive();
    for (family, count) in [(Family::Qwen3, 60), (Family::Bert, 16)] {
        for pooling in [LlamaPoolingType::None, LlamaPoolingType::Last] {
            let embed = |seed: u64, sequences: &[i32], count: usize| {
                let mut batch = LlamaBatch::new(192, 1);
                for &sequence in sequences {
                    batch.add_sequence(&tokens(seed + sequence as u64, count), sequence, true).unwrap();
                }
                batch
            };
            let before = |context: &mut LlamaContext| context.decode(&mut embed(1, &[1], 3)).unwrap();
            let after = |context: &mut LlamaContext| {
                let values = match pooling {
                    LlamaPoolingType::None => [0, 1, 2].map(|index| context.embeddings_ith(index).unwrap()).concat(),
                    _ => context.embeddings_seq_ith(1).unwrap().to_vec(),
                };
                assert!(context.embeddings_seq_ith(0).is_err(), "the failed batch has left embeddings");
                (values, state_bytes(context))
            };
            let params = params().with_kv_unified(true).with_embeddings(true).with_pooling_type(pooling);
            Story { spec: spec(family), params, before: &before, doomed: &|_| embed(5, &[0, 2], count), after: &after }
                .check(format!("{family:?}, {pooling:?}"));
        }
    }
}

#[test]
fn a_failed_decode_draws_no_random_number_from_a_sampler_in_the_graph() {
    let _exclusive = exclusive();
    let (folder, disk) = (scratch(), Disk::new());
    let pager = Pager::new(PagerConfig::new(&folder).with_file_system(disk.shared())).unwrap();
    let model = load(spec(Family::Llama));
    let sample = |failing: bool| {
        let sampler = LlamaSampler::chain_simple([LlamaSampler::temp(5.0), LlamaSampler::dist(1)]);
        let mut context = model.new_context_with_samplers(backend(), context_params(256), [(0, sampler)]).unwrap();
        let mut step = |round| {
            let mut batch = batch(&context, &[(0, &tokens(round, 1))]);
            if failing {
                pager.evict_to(0).unwrap();
                disk.set_rule(|operation| matches!(operation.kind, Kind::ReadModel).then_some(Fault::Errno(libc::EIO)));
                assert!(context.decode(&mut batch).is_err());
                disk.set_rule(|_| None);
            }
            context.decode(&mut batch).unwrap();
            context.sampled_token_ith(0).unwrap()
        };
        [1, 2, 3, 4].map(&mut step)
    };
    assert_eq!(sample(true), sample(false));
}

#[test]
fn a_failed_save_to_the_device_does_not_pass_for_the_one_before() {
    use llama_paging::context::session::LlamaStateSeqFlags;

    let _exclusive = exclusive();
    let (folder, disk) = (scratch(), Disk::new());
    let pager = Pager::new(PagerConfig::new(&folder).with_file_system(disk.shared())).unwrap();
    let model = load(spec(Family::Llama));
    let mut context = context(&model, context_params(256));
    decode(&mut context, &tokens(1, 20));
    let earlier = context.state_seq_get(0, LlamaStateSeqFlags::ON_DEVICE).unwrap();
    context.clear_kv_cache();
    decode(&mut context, &tokens(2, 20));
    // With no room to restore ahead, the save has begun by the time that it fails.
    set_smallest_budget(&pager);
    pager.evict_to(0).unwrap();
    disk.set_rule(|operation| matches!(operation.kind, Kind::Read).then_some(Fault::Errno(libc::EIO)));
    assert!(context.state_seq_get(0, LlamaStateSeqFlags::ON_DEVICE).is_err());
    disk.set_rule(|_| None);
    pager.set_budget(None).unwrap();
    let before = state_bytes(&context);
    if context.state_seq_set(&earlier, 0).is_ok() {
        let mut stock = llama_paging_tests::context(&model, context_params(256));
        decode(&mut stock, &tokens(1, 20));
        assert!(state_bytes(&context) == state_bytes(&stock));
    } else {
        assert!(state_bytes(&context) == before);
    }
}
