//! Saved state is stock's, byte for byte, and either side loads the other's.

use llama_paging::context::LlamaContext;
use llama_paging::context::session::LlamaStateSeqFlags;
use llama_paging_tests::*;

use crate::{Layout, small};

/// The state of one sequence.
pub fn sequence_bytes(context: &LlamaContext, sequence: i32, flags: LlamaStateSeqFlags) -> Vec<u8> {
    let mut bytes = vec![0; context.state_seq_get_size_ext(sequence, flags)];
    // SAFETY: the buffer has the size that the context asks for.
    assert_eq!(unsafe { context.state_seq_get_data_ext(bytes.as_mut_ptr(), sequence, flags) }, bytes.len());
    bytes
}

/// Loads what [`state_bytes`] gave, and says whether that worked.
fn set(context: &mut LlamaContext, bytes: &[u8]) -> bool {
    // SAFETY: the bytes are a whole state, as llama.cpp wrote it.
    unsafe { context.set_state_data(bytes) > 0 }
}

/// Loads what [`sequence_bytes`] gave without flags, or a prefix of it, and says whether that worked.
pub fn set_sequence(context: &mut LlamaContext, sequence: i32, bytes: &[u8]) -> bool {
    // SAFETY: llama.cpp wrote these bytes, and checks each read against their length.
    unsafe { context.state_seq_set_data_ext(bytes, sequence, LlamaStateSeqFlags::empty()) }
}

/// What llama-cpp-2 can save state as.
#[derive(Clone, Copy, Debug)]
enum Form {
    Bytes,
    SequenceBytes,
    /// Only a sliding window's or a recurrent state's part, which cannot be loaded alone.
    PartialBytes,
    File,
    SequenceFile,
}

const FORMS: [Form; 5] = [Form::Bytes, Form::SequenceBytes, Form::PartialBytes, Form::File, Form::SequenceFile];

/// Every form of saved state of one conversation, each taken straight after `evict`.
fn save_every_way(spec: Spec, layout: Layout, evict: &dyn Fn()) -> [Vec<u8>; 5] {
    let (folder, model) = (scratch(), load(spec));
    let mut context = context(&model, layout.params(1024).with_swa_full(false));
    decode(&mut context, &tokens(1, 300));
    let path = folder.path().join("state");
    FORMS.map(|form| {
        evict();
        match form {
            Form::Bytes => return state_bytes(&context),
            Form::SequenceBytes => return sequence_bytes(&context, 0, LlamaStateSeqFlags::empty()),
            Form::PartialBytes => return sequence_bytes(&context, 0, LlamaStateSeqFlags::PARTIAL_ONLY),
            Form::File => context.state_save_file(&path, &tokens(1, 300)).unwrap(),
            Form::SequenceFile => assert!(context.state_seq_save_file(&path, 0, &tokens(1, 300)).unwrap() > 0),
        }
        std::fs::read(&path).unwrap()
    })
}

/// Loads each whole form over other, evicted content, and asks a question.
fn load_every_way(spec: Spec, layout: Layout, saved: &[Vec<u8>; 5], evict: &dyn Fn()) -> Vec<f32> {
    let (folder, model) = (scratch(), load(spec));
    let mut context = context(&model, layout.params(1024).with_swa_full(false));
    let path = folder.path().join("state");
    let mut answers = Vec::new();
    for (form, saved) in FORMS.into_iter().zip(saved) {
        decode(&mut context, &tokens(5, 20));
        std::fs::write(&path, saved).unwrap();
        evict();
        match form {
            Form::Bytes => assert!(set(&mut context, saved)),
            Form::SequenceBytes => assert!(set_sequence(&mut context, 0, saved)),
            Form::PartialBytes => continue,
            Form::File => assert_eq!(context.state_load_file(&path, 300).unwrap(), tokens(1, 300)),
            Form::SequenceFile => assert_eq!(context.state_seq_load_file(&path, 0, 300).unwrap().0, tokens(1, 300)),
        }
        assert_eq!(context.kv_cache_seq_pos_max(0), 299);
        evict();
        answers.extend(decode(&mut context, &tokens(2, 8)));
    }
    answers
}

#[test]
fn saved_state_is_stocks_and_loads_on_either_side() {
    let _exclusive = exclusive();
    let layouts = Layout::ALL.map(|layout| (Family::Llama, layout));
    let families = [Family::Gemma3, Family::Lfm2, Family::DeepSeek2].map(|family| (family, Layout::ROWS));
    for (family, layout) in layouts.into_iter().chain(families) {
        let (spec, what) = (small(family), format!("{family:?} {layout:?}"));
        let stock = save_every_way(spec, layout, &|| {});
        let paged = {
            let pager = pager();
            save_every_way(spec, layout, &|| {
                pager.evict_to(0).unwrap();
                assert_eq!(pager.stats().kv_bytes, 0, "{what}: KV is still resident");
            })
        };
        for (form, (stock, paged)) in FORMS.iter().zip(stock.iter().zip(&paged)) {
            assert!(stock == paged, "{what}: {form:?} differs");
        }
        assert_like_stock(what, |evict| load_every_way(spec, layout, &paged, evict));
    }
}

/// This form leaves its bytes in a buffer of the cache's own type, and moves them by tensor copies.
#[test]
fn state_is_kept_on_the_device() {
    let _exclusive = exclusive();
    for layout in Layout::F16 {
        assert_like_stock(format!("{layout:?}"), |evict| {
            let model = load(small(Family::Llama));
            let mut context = context(&model, layout.params(1024));
            decode(&mut context, &tokens(1, 300));
            evict();
            let state = context.state_seq_get(0, LlamaStateSeqFlags::ON_DEVICE).unwrap();
            context.clear_kv_cache();
            decode(&mut context, &tokens(3, 20));
            evict();
            context.state_seq_set(&state, 0).unwrap();
            converse(&mut context, 4, evict)
        });
    }
}

#[test]
fn a_failed_load_spares_other_sequences() {
    let _exclusive = exclusive();
    for layout in Layout::F16 {
        assert_like_stock(format!("{layout:?}"), |evict| {
            let model = load(small(Family::Llama));
            let mut context = context(&model, layout.params(1024).with_n_seq_max(2).with_kv_unified(true));
            decode(&mut context, &tokens(1, 300));
            let saved = sequence_bytes(&context, 0, LlamaStateSeqFlags::empty());
            evict();
            assert!(!set_sequence(&mut context, 1, &saved[..saved.len() * 3 / 4]));
            assert_eq!(context.kv_cache_seq_pos_max(1), -1);
            converse(&mut context, 4, evict)
        });
    }
}

#[test]
fn a_file_of_another_kv_type_is_refused() {
    let _exclusive = exclusive();
    assert_like_stock("another type", |evict| {
        let (folder, model) = (scratch(), load(small(Family::Llama)));
        let path = folder.path().join("state");
        let mut contexts = [Layout::ROWS, Layout::QUANTISED].map(|layout| context(&model, layout.params(512)));
        for context in &mut contexts {
            decode(context, &tokens(1, 260));
        }
        contexts[0].state_save_file(&path, &[]).unwrap();
        evict();
        assert!(contexts[1].state_load_file(&path, 1).is_err());
        // Stock has emptied the cache by now, where a pager leaves it as it was.
        contexts[1].clear_kv_cache();
        converse(&mut contexts[1], 20, evict)
    });
}

#[test]
fn states_with_odd_cells_that_stock_writes_are_loaded() {
    let _exclusive = exclusive();
    let park: fn(&mut LlamaContext) = |context| {
        context.copy_kv_cache_seq(0, 1, None, None).unwrap();
        context.clear_kv_cache_seq(Some(0), Some(5), None).unwrap();
    };
    let shift_below_zero: fn(&mut LlamaContext) = |context| context.kv_cache_seq_add(0, None, None, -10).unwrap();
    let _pager = pager();
    for (family, change) in [
        (Family::Llama, park),
        (Family::Gemma3, park),
        (Family::Lfm2, shift_below_zero),
        (Family::Mamba2, shift_below_zero),
    ] {
        let model = load(small(family));
        let mut context = context(&model, context_params(512));
        decode(&mut context, &tokens(1, 10));
        change(&mut context);
        let (whole, sequence) = (state_bytes(&context), sequence_bytes(&context, 0, LlamaStateSeqFlags::empty()));
        assert!(set(&mut context, &whole) && set_sequence(&mut context, 0, &sequence), "{family:?}");
        decode(&mut context, &tokens(2, 3));
    }
}
