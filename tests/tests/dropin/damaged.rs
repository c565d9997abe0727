//! A short or damaged state is an error that changes nothing, and never an abort or a huge allocation.

use std::path::Path;

use llama_paging::context::LlamaContext;
use llama_paging::context::session::LlamaStateSeqFlags;
use llama_paging_tests::*;

use crate::state::{sequence_bytes, set_sequence};
use crate::{Layout, small};

/// One of each way to lay out a state: rows, transposed values, two caches, no values, a hybrid, and no cache.
const CASES: [(Family, Layout); 6] = [
    (Family::Llama, Layout::ROWS),
    (Family::Llama, Layout::TRANSPOSED),
    (Family::Gemma3, Layout::ROWS),
    (Family::DeepSeek2, Layout::ROWS),
    (Family::Lfm2, Layout::TRANSPOSED),
    (Family::Mamba2, Layout::ROWS),
];

#[derive(Clone, Copy, Debug)]
enum Form {
    File,
    SequenceFile,
    SequenceBytes,
}

impl Form {
    fn save(self, context: &LlamaContext, path: &Path) -> Vec<u8> {
        match self {
            Self::File => context.state_save_file(path, &tokens(0, 2)).unwrap(),
            Self::SequenceFile => drop(context.state_seq_save_file(path, 0, &tokens(0, 2)).unwrap()),
            Self::SequenceBytes => return sequence_bytes(context, 0, LlamaStateSeqFlags::empty()),
        }
        std::fs::read(path).unwrap()
    }

    fn load(self, context: &mut LlamaContext, path: &Path, bytes: &[u8]) -> bool {
        // A new file each time, since ext4 flushes one that is truncated and written again.
        let write = || (std::fs::remove_file(path), std::fs::write(path, bytes).unwrap());
        match self {
            Self::File => (write(), context.state_load_file(path, 2).is_ok()).1,
            Self::SequenceFile => (write(), context.state_seq_load_file(path, 0, 2).is_ok()).1,
            Self::SequenceBytes => set_sequence(context, 0, bytes),
        }
    }
}

/// A damaged copy of a state.
struct Damage {
    what: String,
    bytes: Vec<u8>,
    /// Some fields, such as a position, can hold any value.
    may_load: bool,
}

/// Copies are made one at a time, since all together would pass for a huge allocation.
type Damages<'a> = Box<dyn Iterator<Item = Damage> + 'a>;

/// Every length near either end, and some in between.
fn cuts<'a>(state: &'a [u8], _: &'a [u8]) -> Damages<'a> {
    let len = state.len();
    let cut = move |at| Damage { what: format!("cut to {at} of {len}"), bytes: state[..at].to_vec(), may_load: false };
    Box::new((0..100).chain((100..len - 12).step_by(len / 40)).chain(len - 12..len).map(cut))
}

/// Wild values in every field. `other` is a state of as many other tokens, so what the two share is not tensor data.
fn wild_fields<'a>(state: &'a [u8], other: &'a [u8]) -> Damages<'a> {
    assert_eq!(state.len(), other.len());
    // The fields after the architecture's name, whose length varies, are aligned with the end of the state.
    let is_field = |&at: &usize| state[at..at + 4] == other[at..at + 4] && (at < 24 || at % 4 == state.len() % 4);
    let damage = |at: usize, value: u32| {
        let mut bytes = state.to_vec();
        bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        Damage { what: format!("{value:#x} at {at}"), bytes, may_load: true }
    };
    let offsets = (0..state.len() - 4).filter(is_field);
    Box::new(offsets.flat_map(move |at| [1 << 28, u32::MAX, 0, 2].map(|value| damage(at, value))))
}

/// Fails at the first huge allocation, before a larger one can trouble the machine.
#[cfg(target_os = "linux")]
fn memory_check() -> impl Fn(&str) {
    const MIB: u64 = 1 << 20;
    set_limit(libc::RLIMIT_AS, Some(status_bytes("VmSize") + 3072 * MIB));
    let before = reset_peak_memory();
    move |what| assert!(status_bytes("VmHWM") < before + 150 * MIB, "{what}: the load took a huge allocation")
}

/// Only Linux lets a process reset its peak.
#[cfg(not(target_os = "linux"))]
fn memory_check() -> impl Fn(&str) {
    |_| ()
}

fn check(damages: for<'a> fn(&'a [u8], &'a [u8]) -> Damages<'a>) {
    in_own_process(|folder| {
        let path = folder.join("state");
        let check_memory = memory_check();
        for (index, (family, layout)) in CASES.into_iter().enumerate() {
            let params = || layout.params(512).with_n_seq_max(2).with_kv_unified(index % 2 == 1).with_swa_full(false);
            let talk = |context: &mut LlamaContext, seed, count| {
                context.clear_kv_cache();
                decode_seq(context, 1, &tokens(seed + 1, 2));
                decode_seq(context, 0, &tokens(seed, count))
            };
            let ask = |context: &mut LlamaContext| [0, 1].map(|seq| decode_seq(context, seq, &tokens(9, 2))).concat();
            let expected = {
                let model = load(small(family));
                let mut context = context(&model, params());
                talk(&mut context, 1, 5);
                ask(&mut context)
            };

            let pager = pager();
            let model = load(small(family));
            let mut context = context(&model, params());
            for form in [Form::SequenceBytes, Form::SequenceFile, Form::File] {
                let [state, other] = [3, 5].map(|seed| (talk(&mut context, seed, 3), form.save(&context, &path)).1);
                let logits = talk(&mut context, 1, 5);
                let (before, mut refused) = (state_bytes(&context), 0);
                for (index, Damage { what, bytes, may_load }) in damages(&state, &other).enumerate() {
                    let what = format!("{family:?}, {layout:?}, {form:?}, {what}");
                    println!("{what}");
                    if index % 64 == 0 {
                        pager.evict_to(0).unwrap();
                    }
                    let loaded = form.load(&mut context, &path, &bytes);
                    check_memory(&what);
                    if loaded {
                        assert!(may_load, "{what}: it was loaded");
                        // Whatever was loaded has to be safe to save and to decode on.
                        state_bytes(&context);
                        let mut batch = batch(&context, &[(0, &tokens(9, 1))]);
                        _ = context.decode(&mut batch);
                        assert_identical(&logits, &talk(&mut context, 1, 5), &what);
                    } else {
                        refused += 1;
                        assert!(state_bytes(&context) == before, "{what}: the context has changed");
                        assert_identical(&logits, context.get_logits_ith(4), &what);
                    }
                }
                assert!(refused >= 20, "{family:?}, {form:?}: only {refused} were refused");
                assert_identical(&expected, &ask(&mut context), format!("{family:?}, {form:?}"));
                assert!(form.load(&mut context, &path, &state), "{family:?}, {form:?}: the whole state was refused");
            }
        }
    });
}

#[test]
fn a_state_that_is_cut_short_anywhere_is_refused() {
    check(cuts);
}

#[test]
fn a_wild_value_in_any_field_is_refused_or_harmless() {
    check(wild_fields);
}

/// Only the C API is told the length of a whole state in memory.
#[test]
fn a_whole_state_in_memory_is_checked_too() {
    in_own_process(|_| {
        let (_pager, check_memory) = (pager(), memory_check());
        for family in [Family::Llama, Family::Gemma3, Family::Lfm2, Family::Mamba2] {
            let start = |seed, count| {
                let mut context = RawContext::from_path(&model_path(small(family)));
                context.decode(&tokens(seed, count));
                context
            };
            let ([state, other], mut context) = ([3, 5].map(|seed| start(seed, 3).state()), start(1, 5));
            let before = context.state();
            for Damage { what, bytes, may_load } in cuts(&state, &other).chain(wild_fields(&state, &other)) {
                let what = format!("{family:?}, {what}");
                println!("{what}");
                if context.set_state(&bytes) {
                    assert!(may_load && context.set_state(&before), "{what}: it was loaded");
                }
                check_memory(&what);
                assert!(context.state() == before, "{what}: the context has changed");
            }
            assert_identical(&start(1, 5).decode(&tokens(9, 2)), &context.decode(&tokens(9, 2)), format!("{family:?}"));
        }
    });
}
