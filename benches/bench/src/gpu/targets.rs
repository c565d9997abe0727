//! The targets for llama.cpp's GPU back ends. Each is judged by its worst case.

use super::results::{Case, Results};
use crate::report::target::Bound::{AtLeast, AtMost};
use crate::report::target::Target;
use crate::report::target::Unit::{Count, Ratio, Seconds, Share};

pub(super) fn targets(results: &Results) -> Vec<Target> {
    let (most_over_floor, most_from_ram) = if results.backend == "CUDA" { (1.25, 0.25) } else { (1.5, 0.6) };
    let cases = || results.cases.iter();
    let changed = cases().flat_map(Case::comparisons).map(|same| f64::from(!same)).reduce(|a, b| a + b);
    let freed = cases().filter_map(|case| Some(case.memory?.share())).reduce(f64::min);
    let lost = |phase| {
        let speeds = cases().flat_map(|case| &case.speeds).filter(|speed| speed.phase.starts_with(phase));
        speeds.map(|speed| 1.0 - speed.ratio.median).reduce(f64::max)
    };
    let gain = cases().filter_map(Case::gain).reduce(f64::min);
    let over_floor = cases().filter_map(Case::over_floor).reduce(f64::max);
    let from_ram =
        cases().filter(|case| case.has_ram_target).find_map(|case| Some(case.ram.as_ref()?.first_token.median));
    let logits = Target::new("comparisons with stock whose logits changed", AtMost(0.0), Count, changed);
    // The other targets are for a model that the device holds whole.
    if results.flags.device_budget.is_some() {
        return vec![logits];
    }
    vec![
        logits,
        Target::new("of the buffers' device memory, given back by evict_to(0)", AtLeast(0.95), Share, freed),
        Target::new("prefill speed lost, into new memory", AtMost(0.02), Share, lost("prefill into")),
        Target::new("prefill speed lost, after a clear", AtMost(0.02), Share, lost("prefill after")),
        Target::new("decode speed lost with nothing evicted", AtMost(0.02), Share, lost("decode")),
        Target::new("first token from flash, against stock's fastest reload", AtLeast(1.5), Ratio, gain),
        Target::new("first token from flash, over the time to read", AtMost(most_over_floor), Ratio, over_floor),
        Target::new("first token from host RAM at 32k in F16", AtMost(most_from_ram), Seconds, from_ram),
    ]
}

#[cfg(test)]
mod tests {
    use llama_paging_harness::summary::Summary;

    use super::*;
    use crate::gpu::results::{Floor, Reload, Return};
    use crate::os::read_rate::ReadRate;
    use crate::worker::LoadMode;

    fn case(ours: f64, reloads: [f64; 2], same_logits: bool) -> Case {
        let first_token = Summary::of([ours]);
        let flash = Return {
            evict: first_token,
            first_token,
            predicted: 0.0,
            stalled: 0.0,
            kept_in_ram_bytes: 0,
            read_bytes: 0,
            same_logits,
            timeline: Vec::new(),
        };
        let reload = |seconds| Reload { mode: LoadMode::Mmap, first_token: Summary::of([seconds]), same_logits: true };
        let rate = ReadRate { bytes_per_second: 100.0, request_bytes: 1, depth: 1, direct: true };
        let floor = Some(Floor { bytes: 100, rate });
        Case { flash: Some(flash), floor, reloads: reloads.map(reload).into(), ..Case::default() }
    }

    fn verdict(backend: &str, what: &str) -> (Option<f64>, Option<bool>) {
        let cases = vec![case(1.0, [4.0, 1.25], true), case(1.375, [5.5, 6.0], false)];
        let results = Results { backend: backend.to_owned(), cases, ..Results::default() };
        let target = targets(&results).into_iter().find(|target| target.what.contains(what)).unwrap();
        (target.measured, target.met)
    }

    #[test]
    fn stock_is_compared_at_its_best_and_ours_at_its_worst() {
        assert_eq!(verdict("CUDA", "fastest reload"), (Some(1.25), Some(false)));
        assert_eq!(verdict("CUDA", "logits"), (Some(1.0), Some(false)));
        assert_eq!(verdict("CUDA", "host RAM"), (None, None));
    }

    #[test]
    fn each_back_end_has_its_own_bound() {
        assert_eq!(verdict("CUDA", "time to read"), (Some(1.375), Some(false)));
        assert_eq!(verdict("Vulkan", "time to read"), (Some(1.375), Some(true)));
    }
}
