//! The project's targets, computed from a run.

use llama_paging_harness::summary::geometric_mean;

use super::results::{Phase, Results, Row};
use crate::args::{Attention, Codec, Device, Method};
use crate::report::target::Bound::{Above, AtLeast, AtMost, Below};
use crate::report::target::Target;
use crate::report::target::Unit::{Count, Ratio, Share};

pub(super) fn targets(results: &Results) -> Vec<Target> {
    let mut targets = match results.device {
        Device::Cpu => cpu(results),
        Device::Opencl => opencl(results),
        // These back ends have their other targets in `bench gpu`.
        _ => speed_lost(results).into(),
    };
    let error = |row: &Row| Some((row.paged?.predicted / row.seconds() - 1.0).abs());
    let error = largest(results.rows(Method::Ours).filter_map(error));
    targets.push(Target::new("error of the planner's prediction, worst point", AtMost(0.2), Share, error));
    targets.push(Target::new("returns with exact KV whose logits changed", AtMost(0.0), Count, changed(results)));
    targets
}

fn cpu(results: &Results) -> Vec<Target> {
    let ours = |percent| ours(results, Codec::Exact, percent).filter(|row| row.attention == Attention::Block);
    let with = |method, attention| results.best(method, |row| row.attention == attention && row.kept_percent == 0);
    let best = |method| results.best(method, |_| true);
    let mut targets = Vec::new();
    for attention in [Attention::Flash, Attention::Plain] {
        let what = format!("fully evicted, library defaults, against cold reload, {}", attention.label());
        let gain = gain(with(Method::Defaults, attention), with(Method::Reload, attention));
        targets.push(Target::new(what, AtLeast(1.5), Ratio, gain));
    }
    let stock = results.best(Method::Resident, |row| row.attention == Attention::Flash);
    let (prefetch, evict) = (results.prefetch.as_ref(), results.evict.as_ref());
    let rows = [
        (
            "fully evicted, block kernel, against the best cold reload",
            AtLeast(1.8),
            Ratio,
            gain(ours(0), best(Method::Reload)),
        ),
        (
            "fully evicted, block kernel, against the best OS paging",
            AtLeast(3.0),
            Ratio,
            gain(ours(0), best(Method::OsPaging)),
        ),
        (
            "half evicted, block kernel, against stock's defaults never evicted",
            Above(1.0),
            Ratio,
            gain(ours(50), stock),
        ),
        ("against partial offload, worst point", AtLeast(1.0), Ratio, worst_gain(results, Codec::Exact)),
        ("time over the floor, worst point", AtMost(1.5), Ratio, over_floor(results, |row| row.codec == Codec::Exact)),
        (
            "time added after prefetch has finished",
            AtMost(0.05),
            Share,
            prefetch.map(|times| times.prefetched.median / times.resident.median - 1.0),
        ),
        (
            "time of evict_to(0), of stock's save and sync",
            AtMost(0.1),
            Share,
            evict.map(|evict| evict.evict.median / evict.stock_save.median),
        ),
        (
            "memory left after evict_to(0)",
            AtMost(0.05),
            Share,
            evict.map(|evict| evict.memory_after_bytes as f64 / evict.memory_before_bytes as f64),
        ),
        (
            "written for a turn and its save, of stock's state file",
            Below(0.1),
            Share,
            results.turn.as_ref().map(|turn| turn.written_bytes as f64 / turn.stock_file_bytes as f64),
        ),
        (
            "first token in a new process, against the best cold reload",
            AtLeast(1.5),
            Ratio,
            gain(best(Method::Resume), best(Method::Reload)),
        ),
        ("bytes written by a repeated eviction", AtMost(0.0), Count, evict.map(|evict| evict.rewritten_bytes as f64)),
    ];
    targets.extend(rows.map(|(what, bound, unit, measured)| Target::new(what, bound, unit, measured)));
    targets.extend(speed_lost(results));
    targets
}

fn speed_lost(results: &Results) -> [Target; 3] {
    [Phase::Prefill, Phase::Decode, Phase::DecodeInContext].map(|phase| {
        let what = format!("speed lost with nothing evicted: {}", phase.label());
        Target::new(what, AtMost(0.02), Share, speed(results, phase).map(|ratio| 1.0 - ratio))
    })
}

fn opencl(results: &Results) -> Vec<Target> {
    let q8 = |percent| over_partial(results, Codec::Q8, percent);
    let quarters: Option<Vec<_>> = [0, 25, 50, 75].into_iter().map(q8).collect();
    // Without a peer, stock is this crate's own device, which the targets are not about.
    let reload = results.best(Method::Reload, |_| results.peer);
    let decode = speed(results, Phase::DecodeInContext).filter(|_| results.peer);
    let rows = [
        ("Q8 KV against partial offload, half kept", AtLeast(3.0), q8(50)),
        ("the same, geometric mean over 0, 25, 50 and 75% kept", AtLeast(3.0), quarters.as_deref().map(geometric_mean)),
        ("exact KV against partial offload, worst point", Above(1.0), worst_gain(results, Codec::Exact)),
        (
            "fully evicted, Q8 KV, against the peer's cold reload",
            AtLeast(1.5),
            gain(ours(results, Codec::Q8, 0), reload),
        ),
        ("time over the floor, worst point that reads", AtMost(1.15), over_floor(results, |row| row.read_bytes > 0)),
        ("resident decode against the peer's", AtLeast(0.5), decode),
    ];
    rows.map(|(what, bound, measured)| Target::new(what, bound, Ratio, measured)).into()
}

fn ours(results: &Results, codec: Codec, percent: u8) -> Option<&Row> {
    results.best(Method::Ours, |row| row.codec == codec && row.kept_percent == percent)
}

/// How many times faster `ours` is.
fn gain(ours: Option<&Row>, other: Option<&Row>) -> Option<f64> {
    Some(other?.seconds() / ours?.seconds())
}

/// The gain over partial offload at a point that evicts.
pub(super) fn over_partial(results: &Results, codec: Codec, percent: u8) -> Option<f64> {
    let partial = results.best(Method::Partial, |row| row.kept_percent == percent && percent < 100);
    gain(ours(results, codec, percent), partial)
}

fn worst_gain(results: &Results, codec: Codec) -> Option<f64> {
    (0..100).filter_map(|percent| over_partial(results, codec, percent)).reduce(f64::min)
}

fn over_floor(results: &Results, filter: impl Fn(&Row) -> bool) -> Option<f64> {
    let rows = results.rows(Method::Ours).filter(|row| row.kept_percent < 100 && filter(row));
    largest(rows.filter_map(|row| Some(row.seconds() / row.floor?)))
}

fn speed(results: &Results, phase: Phase) -> Option<f64> {
    results.speeds.iter().find(|speed| speed.phase == phase).map(|speed| speed.ratio)
}

fn largest(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(f64::max)
}

/// Counts the pager's exact samples that differ from the reference for their kernel: stock's logits
/// where stock ran the same kernel on the same device, and else the pager's before any eviction.
fn changed(results: &Results) -> Option<f64> {
    let is_stock = |row: &Row| matches!(row.method, Method::Resident | Method::Reload | Method::OsPaging);
    let count = |row: &Row| {
        let peers = || results.returns.iter().filter(|other| other.attention == row.attention);
        let stock = peers().find(|other| is_stock(other) && !results.peer);
        let reference = stock.or_else(|| peers().find(|other| !is_stock(other) && other.kept_percent == 100))?;
        Some(row.logits.iter().filter(|&logits| Some(logits) != reference.logits.first()).count() as f64)
    };
    let exact = results.returns.iter().filter(|row| !is_stock(row) && row.codec == Codec::Exact);
    exact.filter_map(count).reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use llama_paging_harness::summary::Summary;

    use super::*;
    use crate::os::read_rate::ReadRate;

    fn row(method: Method, codec: Codec, kept_percent: u8, seconds: f64, read_bytes: u64) -> Row {
        Row {
            method,
            attention: Attention::Block,
            codec,
            mmap: true,
            kept_percent,
            first_token: Summary::of([seconds]),
            memory_bytes: 0,
            read_bytes,
            paged: None,
            floor: None,
            logits: vec![7],
        }
    }

    fn measured(results: &Results, what: &str) -> (Option<f64>, Option<bool>) {
        let target = targets(results).into_iter().find(|target| target.what.contains(what)).unwrap();
        (target.measured, target.met)
    }

    #[test]
    fn the_floor_is_not_raised_by_a_return_that_reads_too_much() {
        let ours = |percent, read| row(Method::Ours, Codec::Q8, percent, 1.0, read);
        let mut results = Results {
            read_rate: Some(ReadRate { bytes_per_second: 100.0, request_bytes: 0, depth: 0, direct: true }),
            weights_and_kv_bytes: Some(1000),
            returns: vec![ours(0, 600), ours(25, 550), ours(75, 250), ours(100, 0)],
            ..Results::default()
        };
        results.set_floors();
        let floors: Vec<_> = results.returns.iter().filter_map(|row| row.floor).collect();
        assert_eq!(floors, [6.0, 3.5, 1.0, 1.0]);
    }

    #[test]
    fn stock_is_compared_at_its_best_and_ours_at_its_worst() {
        let exact = |method, percent, seconds| row(method, Codec::Exact, percent, seconds, 0);
        let returns = vec![
            exact(Method::Reload, 0, 4.0),
            exact(Method::Reload, 0, 3.0),
            exact(Method::Partial, 0, 4.0),
            exact(Method::Partial, 50, 0.5),
            exact(Method::Ours, 0, 2.0),
            exact(Method::Ours, 50, 1.0),
        ];
        let results = Results { returns, ..Results::default() };
        assert_eq!(measured(&results, "best cold reload"), (Some(1.5), Some(false)));
        assert_eq!(measured(&results, "partial offload"), (Some(0.5), Some(false)));
        assert_eq!(measured(&results, "OS paging"), (None, None));
    }

    #[test]
    fn the_geometric_mean_needs_all_four_points() {
        let mut results = Results { device: Device::Opencl, ..Results::default() };
        for percent in [0, 25, 50, 75] {
            assert_eq!(measured(&results, "geometric mean"), (None, None));
            results.returns.push(row(Method::Partial, Codec::Exact, percent, 4.0, 0));
            results.returns.push(row(Method::Ours, Codec::Q8, percent, 1.0, 0));
        }
        assert_eq!(measured(&results, "geometric mean").1, Some(true));
    }

    #[test]
    fn changed_logits_are_counted_unless_the_codec_is_lossy() {
        let wrong = |codec| Row { logits: vec![7, 8], ..row(Method::Ours, codec, 0, 1.0, 0) };
        let returns = vec![wrong(Codec::Exact), wrong(Codec::Q8), row(Method::Ours, Codec::Exact, 100, 1.0, 0)];
        assert_eq!(measured(&Results { returns, ..Results::default() }, "logits"), (Some(1.0), Some(false)));
    }
}
