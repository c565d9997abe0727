//! Eviction gives memory back, and never changes an answer.

use llama_paging::model::params::LlamaModelParams;
use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

#[test]
fn the_real_model_answers_bit_for_bit_after_any_eviction() {
    let (_turn, folder) = (turn(), scratch());
    let run = |between: &mut dyn FnMut()| {
        let model = load_with(real_model_path(), &LlamaModelParams::default());
        let mut context = context(&model, context_params(1024).with_n_threads(2).with_n_threads_batch(2));
        converse(&mut context, 300, between)
    };
    let stock = run(&mut || ());

    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    let mut shares = [0, 25, 50, 75].into_iter();
    let paged = run(&mut || {
        let target = pager.stats().resident_bytes * shares.next().unwrap() / 100;
        let report = pager.evict_to(target).unwrap();
        assert!(report.shortfall.is_none(), "{report:?}");
        assert!(report.resident_after <= target.max(1 << 20), "{report:?} for {target}");
        assert!(report.resident_after + (8 << 20) >= target, "{report:?} gave back too much for {target}");
    });
    assert_eq!(shares.next(), None);
    assert_identical(&stock, &paged, "SmolLM2");
}
