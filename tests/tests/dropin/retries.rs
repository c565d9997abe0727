//! A decode that is refused for its budget leaves no trace, and gives stock's logits when it is made again.

use llama_paging::context::LlamaContext;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::{Pager, PagerError};
use llama_paging_tests::*;

use crate::{Layout, small};

/// The logits of the batch's last token. A pager starts at its smallest budget, which has to be too small.
fn decode_with_retries(pager: Option<&Pager>, context: &mut LlamaContext, batch: &mut LlamaBatch) -> Vec<f32> {
    if let Some(pager) = pager {
        let ends = |context: &LlamaContext| [0, 1, 2].map(|sequence| context.kv_cache_seq_pos_max(sequence));
        let (before, mut refusals) = (ends(context), 0);
        set_smallest_budget(pager);
        while context.decode(batch).is_err() {
            let error = pager.take_error();
            let Some(PagerError::BudgetTooSmall { least, .. }) = error else { panic!("{error:?}") };
            assert_eq!(ends(context), before);
            pager.set_budget(Some(least)).unwrap();
            refusals += 1;
        }
        assert!(refusals > 0, "the smallest budget was enough");
    } else {
        context.decode(batch).unwrap();
    }
    context.get_logits_ith(batch.n_tokens() - 1).to_vec()
}

fn check(family: Family, layout: Layout, program: impl Fn(Option<&Pager>, &mut LlamaContext) -> Vec<f32>) {
    let _exclusive = exclusive();
    let run = |pager| {
        let model = load(small(family).with_weights(Weights::F32));
        program(pager, &mut context(&model, layout.params(3 * 1024).with_n_seq_max(3).with_kv_unified(false)))
    };
    let expected = run(None);
    assert_identical(&expected, &run(Some(&pager())), format!("{family:?}"));
}

/// Sequences 0 and 2 are not neighbours, so each gets a micro-batch of its own, and the second needs far more.
#[test]
fn a_batch_is_refused_after_its_first_micro_batch() {
    for family in [Family::Exaone4, Family::Gemma3, Family::Lfm2, Family::Mamba2] {
        check(family, Layout::TRANSPOSED, |pager, context| {
            decode(context, &tokens(1, 4));
            let mut batch = LlamaBatch::new(512, 1);
            for (token, position) in tokens(2, 21).into_iter().zip(4..) {
                batch.add(token, position, &[0], false).unwrap();
            }
            batch.add_sequence(&tokens(3, 219), 2, false).unwrap();
            let last = decode_with_retries(pager, context, &mut batch);
            pager.inspect(|pager| drop(pager.set_budget(None).unwrap()));
            [last, decode(context, &tokens(4, 2))].concat()
        });
    }
}

/// Sequence 2's recurrent state lies between those of 0 and 1, so their batch moves it aside.
#[test]
fn a_refused_batch_spares_the_recurrent_state_of_other_sequences() {
    check(Family::Lfm2, Layout::TRANSPOSED, |pager, context| {
        for sequence in [0, 2, 1] {
            decode_seq(context, sequence, &tokens(sequence as u64, 4));
        }
        let mut batch = LlamaBatch::new(200, 1);
        for sequence in [0, 1] {
            for (token, position) in tokens(3, 100).into_iter().zip(4..) {
                batch.add(token, position, &[sequence], position == 103).unwrap();
            }
        }
        let last = decode_with_retries(pager, context, &mut batch);
        pager.inspect(|pager| drop(pager.set_budget(None).unwrap()));
        [last, decode_seq(context, 2, &tokens(4, 2))].concat()
    });
}

/// Shifting quantised keys takes a compute buffer that holds them all as floats.
#[test]
fn a_refused_shift_stays_pending() {
    check(Family::Llama, Layout::QUANTISED, |pager, context| {
        decode(context, &tokens(1, 20));
        context.kv_cache_seq_add(0, Some(10), None, 5).unwrap();
        let mut batch = LlamaBatch::new(1, 1);
        batch.add(tokens(2, 1)[0], 25, &[0], true).unwrap();
        decode_with_retries(pager, context, &mut batch)
    });
}
