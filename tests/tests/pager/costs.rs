//! Work follows what a call touches. These tests count calls and bytes, and leave time to the benchmarks.

use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

use crate::disk::Disk;

#[test]
fn clearing_many_evicted_sequences_punches_few_holes() {
    const SEQUENCES: usize = 64;
    let (_exclusive, folder, disk) = (exclusive(), scratch(), Disk::new());
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
    let model = load(Spec::tiny(Family::Llama));
    let params = context_params(256 * SEQUENCES as u32).with_n_seq_max(SEQUENCES as u32).with_kv_unified(false);
    let mut context = context(&model, params);
    // Sequences that are written at different times, and out of order, do not lie side by side in the store.
    for sequence in (0..SEQUENCES).map(|index| index * 27 % SEQUENCES) {
        decode_seq(&mut context, sequence as i32, &tokens(1, 2));
        pager.flush().unwrap();
    }
    pager.evict_to(0).unwrap();

    let (holes, stored) = (disk.holes(), open_file_bytes(&folder));
    context.clear_kv_cache();
    assert!(stored > 0 && eventually(|| open_file_bytes(&folder) <= stored / 16), "the space was not given back");
    // Each sequence has a block of keys and one of values in each of four layers.
    assert!(disk.holes() - holes <= SEQUENCES / 4, "{} holes for {} blocks", disk.holes() - holes, SEQUENCES * 8);
}

/// Generates a token in each sequence at a time, and checks that no copy of their state is made for it.
fn generate_under_a_roomy_budget(sequences: i32) {
    in_own_process(|folder| {
        let pager = Pager::new(PagerConfig::new(folder)).unwrap();
        let model = load(Spec::tiny(Family::Mamba2).with_shape(Shape { layers: 16, ..Shape::TINY }));
        let mut context = context(&model, context_params(256).with_n_seq_max(sequences as u32).with_n_batch(64));
        let step = |context: &mut llama_paging::context::LlamaContext| {
            let token = tokens(1, 1);
            let mut batch = batch(context, &(0..sequences).map(|sequence| (sequence, &token[..])).collect::<Vec<_>>());
            context.decode(&mut batch).unwrap();
        };
        pager.wait_until_restored().unwrap();
        (0..2).for_each(|_| step(&mut context));
        let state = context.get_state_size() as u64;
        assert!(state > 16 << 20, "a state of {state} bytes is too small to measure");

        let before = reset_peak_memory();
        pager.set_budget(Some(4 << 30)).unwrap();
        (0..3).for_each(|_| step(&mut context));
        let grown = status_bytes("VmHWM").saturating_sub(before);
        assert!(grown < state / 4, "the peak grew by {grown} bytes, for a state of {state}");
    });
}

#[test]
fn a_roomy_budget_does_not_copy_recurrent_state_for_each_token() {
    generate_under_a_roomy_budget(8);
}

/// Such a batch has as many tokens as a short prompt, but a copy would still be paid for each token.
#[test]
fn a_roomy_budget_does_not_copy_the_recurrent_state_of_many_sequences() {
    generate_under_a_roomy_budget(32);
}

/// Only a short batch tells the planner what compute costs, and only a long one is cut after each layer.
#[test]
fn a_question_is_a_short_batch_though_a_quantised_cache_rotates_each_head() {
    use llama_paging::context::params::KvCacheType::Q8_0;
    let _exclusive = exclusive();
    let (pager, spec) = (pager(), Spec::tiny(Family::Llama));
    let model = load(spec);
    let mut context = context(&model, flash_params(256, true).with_type_k(Q8_0).with_type_v(Q8_0));
    decode(&mut context, &tokens(1, 8));
    pager.evict_to(u64::MAX).unwrap();
    pager.wait_until_restored().unwrap();
    decode(&mut context, &tokens(1, 8));
    let pieces = pager.timeline().iter().filter(|span| span.activity == llama_paging::Activity::Compute).count();
    assert!((1..spec.shape.layers).contains(&pieces), "{pieces} pieces");
}
