//! The pager's first token after it has given memory back: from host RAM, and from flash.

use anyhow::{Result, ensure};
use llama_paging_harness::summary::{Summary, median, median_bytes, mib};

use super::pair::{ASK, Pair, Side};
use super::results::{Case, Floor, Return};
use crate::os::files;
use crate::os::read_rate::ReadRate;
use crate::worker::{Decoded, Evicted, Held, Request};

/// One eviction, and the question that follows it.
struct Sample {
    evicted: Evicted,
    before: Held,
    answer: Decoded,
    after: Held,
}

pub(super) fn from_ram(pair: &mut Pair, case: &mut Case) -> Result<()> {
    case.ram = Some(returns(pair, &Request::EvictDevice(0))?);
    Ok(())
}

/// `best` is the best rate that the disk has reached in this run.
pub(super) fn from_flash(pair: &mut Pair, case: &mut Case, best: &mut Option<ReadRate>) -> Result<()> {
    let flash = case.flash.insert(returns(pair, &Request::Evict(0))?);
    let model = &pair.workload.model;
    let rate = best.insert(best.map_or_else(|| ReadRate::measure(model), |best| best.measure_again(model))?);
    // A return that reads anything twice must not raise its own floor.
    let held: Held = pair.worker(Side::Ours)?.call(&Request::Stats)?;
    case.floor = Some(Floor { bytes: flash.read_bytes.min(held.weights_and_kv), rate: *rate });

    files::make_cold(model)?;
    if let cached @ 1.. = files::cached_bytes(model)? {
        case.notes.push(format!("{} of the model stay in the page cache, so cold times may be low", mib(cached)));
    }
    Ok(())
}

fn returns(pair: &mut Pair, evict: &Request) -> Result<Return> {
    // The pager's process starts first, so that it sees the device's memory before stock takes any.
    pair.conversation(Side::Ours)?;
    let expected = pair.stock_answer()?;
    pair.close_stock();
    let samples = (0..pair.job.common.repeats).map(|_| sample(pair, evict)).collect::<Result<Vec<_>>>()?;
    let samples = || samples.iter();
    Ok(Return {
        evict: Summary::of(samples().map(|sample| sample.evicted.seconds)),
        first_token: Summary::of(samples().map(|sample| sample.answer.seconds)),
        predicted: median(samples().map(|sample| sample.evicted.predicted_return)),
        stalled: median(samples().map(|sample| sample.after.stalled - sample.before.stalled)),
        kept_in_ram_bytes: median_bytes(samples().map(|sample| sample.before.compressed)),
        read_bytes: median_bytes(samples().map(|sample| sample.after.read - sample.before.read)),
        same_logits: samples().all(|sample| sample.answer.logits == expected),
        timeline: pair.worker(Side::Ours)?.call(&Request::Timeline)?,
    })
}

fn sample(pair: &mut Pair, evict: &Request) -> Result<Sample> {
    let workload = pair.workload;
    let ours = pair.worker(Side::Ours)?;
    let whole: Held = ours.call(&Request::Settle)?;
    let evicted = ours.call(evict)?;
    files::make_cold(&workload.model)?;
    files::make_all_cold(&workload.store())?;
    let before: Held = ours.call(&Request::Stats)?;
    let (left, whole) = (before.on_device(), whole.on_device());
    // A quick answer would mean nothing if the memory had never left.
    ensure!(whole > 0, "the pager holds none of the device's memory; {} is not paged", mib(before.unpaged));
    ensure!(left < whole / 2, "the eviction left {} of {} on the device", mib(left), mib(whole));
    Ok(Sample { evicted, before, answer: ours.call(&ASK)?, after: ours.call(&Request::Stats)? })
}
