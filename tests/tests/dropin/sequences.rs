//! The operations on sequences, in the orders that are hardest on a pager. The property test mixes them at random.

use std::num::NonZeroU8;

use llama_paging::context::LlamaContext;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging_tests::*;

use crate::{Layout, small};

/// Starts from 520 evicted tokens in sequence 0 of three, edits, and then asks a question in each sequence.
fn check(layouts: &[Layout], unified: bool, edit: impl Fn(&mut LlamaContext, &dyn Fn())) {
    let _exclusive = exclusive();
    for layout in layouts {
        assert_like_stock(format!("{layout:?}, unified {unified}"), |evict| {
            let model = load(small(Family::Llama));
            let mut context = context(&model, layout.params(3 * 1024).with_n_seq_max(3).with_kv_unified(unified));
            decode(&mut context, &tokens(1, 520));
            evict();
            edit(&mut context, evict);
            let answers = [1, 0, 2, 1].map(|sequence| {
                evict();
                decode_seq(&mut context, sequence, &tokens(2, 3))
            });
            answers.concat()
        });
    }
}

#[test]
fn a_deferred_copy_outlives_its_source() {
    check(&[Layout::ROWS, Layout::TRANSPOSED, Layout::QUANTISED], false, |context, evict| {
        context.kv_cache_seq_cp(0, 1, None, None).unwrap();
        context.kv_cache_seq_rm(0, None, None).unwrap();
        evict();
    });
}

#[test]
fn deferred_copies_pass_through_a_removed_sequence() {
    check(&Layout::F16, false, |context, evict| {
        decode_seq(context, 1, &tokens(3, 300));
        context.kv_cache_seq_cp(0, 2, None, None).unwrap();
        context.kv_cache_seq_cp(1, 0, None, None).unwrap();
        evict();
        context.kv_cache_seq_cp(2, 1, None, None).unwrap();
        context.kv_cache_seq_rm(2, None, None).unwrap();
    });
}

#[test]
fn shared_cells_outlive_their_first_owner() {
    check(&Layout::F16, true, |context, evict| {
        context.kv_cache_seq_cp(0, 1, None, Some(300)).unwrap();
        evict();
        context.llama_kv_cache_seq_keep(1);
    });
}

#[test]
fn a_context_shift_rewrites_evicted_keys() {
    check(&Layout::ALL, true, |context, evict| {
        context.kv_cache_seq_rm(0, Some(4), Some(200)).unwrap();
        evict();
        context.kv_cache_seq_add(0, Some(200), None, -196).unwrap();
    });
}

#[test]
fn positions_are_divided_while_a_copy_is_pending() {
    check(&Layout::F16, false, |context, evict| {
        context.kv_cache_seq_cp(0, 1, None, None).unwrap();
        evict();
        context.kv_cache_seq_div(1, None, None, NonZeroU8::new(2).unwrap()).unwrap();
    });
}

#[test]
fn attention_reads_across_a_removed_block_which_is_then_reused() {
    check(&Layout::ALL, true, |context, evict| {
        context.kv_cache_seq_rm(0, Some(250), Some(515)).unwrap();
        evict();
        decode_seq(context, 2, &tokens(3, 30));
    });
}

#[test]
fn a_rewritten_tail_replaces_its_copy_on_flash() {
    check(&Layout::F16, true, |context, _| {
        context.kv_cache_seq_rm(0, Some(200), None).unwrap();
        decode(context, &tokens(3, 100));
    });
}

#[test]
fn clearing_forgets_evicted_blocks() {
    check(&Layout::F16, false, |context, _| {
        context.clear_kv_cache();
        decode(context, &tokens(3, 20));
    });
}

#[test]
fn sequences_of_different_lengths_share_a_batch() {
    for unified in [true, false] {
        check(&Layout::F16, unified, |context, evict| {
            let mut prefix = LlamaBatch::new(120, 1);
            for (index, token) in (0..).zip(tokens(3, 120)) {
                let start = if index % 3 == 0 { 520 } else { 0 };
                prefix.add(token, start + index / 3, &[index % 3], false).unwrap();
            }
            context.decode(&mut prefix).unwrap();
            evict();
        });
    }
}

/// Stock cannot save the whole of such a state, so the pager must not walk it to find the keys that a shift rewrites.
#[test]
fn a_shift_follows_a_rewind_of_shared_recurrent_state() {
    let _exclusive = exclusive();
    for unified in [true, false] {
        assert_like_stock(format!("unified {unified}"), |evict| {
            let model = load(small(Family::Lfm2));
            let params = context_params(1024).with_n_seq_max(2).with_kv_unified(unified).with_n_rs_seq(3);
            let mut context = context(&model, params);
            decode(&mut context, &tokens(1, 20));
            context.kv_cache_seq_cp(0, 1, None, None).unwrap();
            assert_eq!(context.clear_kv_cache_seq(Some(0), Some(19), None), Ok(true));
            context.kv_cache_seq_add(0, None, None, 7).unwrap();
            evict();
            decode_seq(&mut context, 0, &tokens(2, 3))
        });
    }
}
