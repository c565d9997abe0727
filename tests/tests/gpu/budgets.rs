//! Under either budget, layers stream through the device with the same bits, and the budget holds at all times.

use std::time::Duration;

use llama_paging::context::LlamaContext;
use llama_paging::context::params::LlamaContextParams;
use llama_paging::fake_memory::{self, Call};
use llama_paging::{EvictReport, Pager, PagerConfig, PagerError};
use llama_paging_tests::*;

use crate::checks::{on_device, with_peak};
use crate::device::{Device, Kind};

on_each_device!(
    half_the_model_from_loading_on,
    the_least_budget,
    the_smallest_budget_that_each_batch_accepts,
    many_layers_of_experts,
    a_device_budget_that_is_too_small,
    a_prefetch_from_ram_ends_under_a_budget_that_holds_the_model_once,
);

/// One of the two budgets.
#[derive(Clone, Copy, Debug)]
enum Bound {
    Total,
    Device,
}

impl Bound {
    const BOTH: [Self; 2] = [Self::Total, Self::Device];

    fn configure(self, config: PagerConfig, bytes: u64) -> PagerConfig {
        match self {
            Self::Total => config.with_budget(bytes),
            Self::Device => config.with_device_budget(bytes),
        }
    }

    fn set(self, pager: &Pager, bytes: u64) -> Result<EvictReport, PagerError> {
        match self {
            Self::Total => pager.set_budget(Some(bytes)),
            Self::Device => pager.set_device_budget(Some(bytes)),
        }
    }

    fn least(self, pager: &Pager) -> u64 {
        match self {
            Self::Total => pager.least_budget(),
            Self::Device => pager.least_device_budget(),
        }
    }

    /// What the budget bounds, by the pager's count or the fake's, whichever is more.
    fn held(self, device: Device, pager: &Pager) -> u64 {
        let by_the_fake = if device.kind == Kind::Fake { device.driver_bytes() } else { 0 };
        match self {
            Self::Total => pager.stats().resident_bytes.max(by_the_fake),
            Self::Device => on_device(&pager.stats()).max(by_the_fake),
        }
    }
}

/// A long batch of two micro-batches, a short one, and single tokens.
const BATCHES: [usize; 4] = [40, 8, 1, 1];

fn params() -> LlamaContextParams {
    flash_params(256, true).with_n_ubatch(32)
}

fn talk(context: &mut LlamaContext, batches: &[usize], mut after: impl FnMut()) -> Vec<f32> {
    let mut all = Vec::new();
    for (seed, &count) in (0..).zip(batches) {
        all.extend(decode(context, &tokens(seed, count)));
        after();
    }
    all
}

fn stock(device: Device, spec: Spec, batches: &[usize]) -> Vec<f32> {
    talk(&mut context(&device.load(spec), params()), batches, || ())
}

fn half_the_model_from_loading_on(device: Device) {
    // On CUDA, pinned buffers and a granule for each KV tensor take 72 MiB before any layer can stay.
    let ffn = if device.is_emulated { 512 } else { 32768 };
    let spec = Spec::tiny(Family::Qwen3).with_shape(Shape { layers: 12, ffn, ..Shape::TINY }).with_tied(true);
    let (expected, weights) = (stock(device, spec, &BATCHES), spec.weight_bytes().unwrap());
    for bound in Bound::BOTH {
        let (budget, mut reads) = (weights / 2, Vec::new());
        let pager = Pager::new(bound.configure(device.config(), budget)).unwrap();
        let run =
            || talk(&mut context(&device.load(spec), params()), &BATCHES, || reads.push(pager.stats().bytes_read));
        let (actual, peak) = with_peak(|| bound.held(device, &pager), run);
        assert_identical(&expected, &actual, format!("{bound:?}"));
        assert!((budget / 2..=budget).contains(&peak), "{bound:?}: {peak} of {budget}");
        let for_a_token = reads[3] - reads[2];
        match bound {
            Bound::Device if device.is_discrete() => assert_eq!(for_a_token, 0, "layers did not stream from RAM"),
            // A fixed set stays, where evicting the least recently used would read the whole model for each token.
            _ => assert!((weights / 3..weights).contains(&for_a_token), "{bound:?}: {for_a_token} of {weights}"),
        }
    }
}

fn check_least(device: Device, spec: Spec, batches: &[usize], bounds: &[Bound]) {
    let expected = stock(device, spec, batches);
    for &bound in bounds {
        let pager = device.pager();
        let model = device.load(spec);
        let mut context = context(&model, params());
        let budget = bound.least(&pager);
        assert!(budget < spec.weight_bytes().unwrap() / 2, "{bound:?}: the least is {budget}, so little would stream");
        bound.set(&pager, budget).unwrap();
        let (actual, peak) = with_peak(|| bound.held(device, &pager), || talk(&mut context, batches, || ()));
        assert_identical(&expected, &actual, format!("{bound:?}"));
        assert!(peak <= budget, "{bound:?}: {peak} of {budget}");
    }
}

fn the_least_budget(device: Device) {
    check_least(device, device.deep(Family::Qwen3), &BATCHES, &Bound::BOTH);
}

/// Vulkan fuses ADD with RMS_NORM for one token until the partial sums fill an area that is sized for the whole graph.
/// With over 64 layers of experts they do, so a graph that is cut without care fuses more of them and gives other bits.
fn many_layers_of_experts(device: Device) {
    let ffn = if device.is_emulated { 128 } else { 1024 };
    let spec = Spec::tiny(Family::Qwen3Moe).with_shape(Shape { layers: 70, ffn, ..Shape::TINY });
    check_least(device, spec, &[1, 8, 1], &Bound::BOTH);
}

fn the_smallest_budget_that_each_batch_accepts(device: Device) {
    let (spec, batches) = (device.deep(Family::Qwen3), [1, 1, 8, 40, 1]);
    let expected = stock(device, spec, &batches);
    for bound in Bound::BOTH {
        let pager = device.pager();
        let model = device.load(spec);
        let mut context = context(&model, params());
        let (mut actual, mut refusals) = (decode(&mut context, &tokens(0, batches[0])), 0);
        for (seed, &count) in (0..).zip(&batches).skip(1) {
            let mut budget = set_smallest(|bytes| bound.set(&pager, bytes));
            actual.extend(loop {
                let attempt = || try_decode(&pager, &mut context, &tokens(seed, count));
                let (outcome, peak) = with_peak(|| bound.held(device, &pager), attempt);
                assert!(peak <= budget, "{bound:?}, {count} tokens: {peak} of {budget}");
                match outcome {
                    Ok(logits) => break logits,
                    Err(PagerError::BudgetTooSmall { least, .. }) if least > budget => budget = least,
                    Err(error) => panic!("{bound:?}, {count} tokens in {budget} bytes: {error}"),
                }
                assert!(budget <= bound.least(&pager), "{bound:?}: {budget} is asked for, which is over the least");
                bound.set(&pager, budget).unwrap();
                refusals += 1;
            });
        }
        assert_identical(&expected, &actual, format!("{bound:?}, after {refusals} refusals"));
    }
}

fn a_device_budget_that_is_too_small(device: Device) {
    let spec = device.deep(Family::Qwen3);
    let expected = stock(device, spec, &[8]);
    let pager = Pager::new(device.config().with_device_budget(1000)).unwrap();
    let model = device.load(spec);
    let mut context = context(&model, params());
    let Err(PagerError::BudgetTooSmall { budget: 1000, least }) = try_decode(&pager, &mut context, &tokens(0, 8))
    else {
        panic!("the decode did not refuse the budget");
    };
    assert!(matches!(pager.set_device_budget(Some(2000)), Err(PagerError::BudgetTooSmall { budget: 2000, .. })));
    assert_eq!((pager.device_budget(), pager.budget()), (Some(1000), None));
    pager.set_device_budget(Some(least)).unwrap();
    assert_identical(&expected, &decode(&mut context, &tokens(0, 8)), "the budget that the error named");

    pager.set_device_budget(None).unwrap();
    pager.wait_until_restored().unwrap();
    assert_eq!(pager.device_budget(), None);
    assert!(pager.stats().device_bytes > spec.weight_bytes().unwrap() / 10 * 9, "{:?}", pager.stats());
}

fn a_prefetch_from_ram_ends_under_a_budget_that_holds_the_model_once(device: Device) {
    let pager = device.pager();
    let _model = device.load(device.deep(Family::Qwen3));
    pager.wait_until_restored().unwrap();
    let whole = pager.stats();
    pager.set_budget(Some(whole.resident_bytes + whole.device_bytes / 2 + device.floor() * 8)).unwrap();
    pager.evict_device_to(0).unwrap();
    assert_eq!(pager.stats().compressed_bytes > whole.device_bytes / 4 * 3, device.is_discrete(), "{whole:?}");
    // On the fake, memory is then sure to be committed faster than it is filled.
    fake_memory::set_rule(|call| {
        if call == Call::Write {
            std::thread::sleep(Duration::from_millis(2));
        }
        false
    });
    let restored = pager.wait_until_restored();
    fake_memory::set_rule(|_| false);
    restored.unwrap();
    assert_eq!(pager.stats().device_bytes, whole.device_bytes);
}

/// A sliding window has two caches. Copies in RAM have to go before the graph fits beside them.
#[test]
fn the_least_budget_runs_a_graph_that_the_fake_never_cuts() {
    let _exclusive = exclusive();
    let device = Device::uncut_fake();
    let spec = Spec::tiny(Family::Gemma3).with_shape(Shape { layers: 12, window: 1024, ..Shape::TINY });
    let run = |after_load: &dyn Fn(), after_batch: &dyn Fn()| {
        let model = device.load(spec);
        let mut context = context(&model, flash_params(1024, true).with_n_ubatch(32));
        after_load();
        talk(&mut context, &[500, 500, 8, 1], after_batch)
    };
    let expected = run(&|| (), &|| ());
    let pager = device.pager();
    let set_least = || drop(pager.set_budget(Some(pager.least_budget())).unwrap());
    assert_identical(&expected, &run(&set_least, &|| drop(pager.evict_device_to(0).unwrap())), "never cut");
}
