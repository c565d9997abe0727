//! Tokens a second with nothing evicted.

use anyhow::Result;
use llama_paging_harness::summary::Summary;

use super::pair::{BATCH, Pair, SIDES, Side};
use super::results::{Case, Speed};
use crate::worker::{Decoded, Held, Request};
use crate::workload::SPARE_CELLS;

/// A comparison of short samples to within 2% takes this many rounds for each of `--repeats`.
const ROUNDS: u32 = 20;
const MAX_PREFILL_ROUNDS: u32 = 4;

/// Long prefills vary less, so a side runs only about this many tokens for each of `--repeats`.
const PREFILL_TOKENS: u32 = 16384;

/// In these untimed replies Vulkan compiles its shaders and CUDA captures its graphs.
const WARM_UP: u32 = 2;

/// Stock's sample and ours, taken one after the other.
type Round = [Decoded; 2];

pub(super) fn measure(pair: &mut Pair, case: &mut Case) -> Result<()> {
    let context = pair.workload.context;
    for side in SIDES {
        // The pager reads the weights in the background, which must be over before anything is timed.
        pair.worker(side)?.call::<Held>(&Request::Settle)?;
    }
    if pair.job.is_shortest {
        case.speeds.push(decode(pair, "decode, empty context", 0)?);
    }
    case.speeds.extend(prefill(pair)?);
    case.speeds.push(decode(pair, "decode, full context", context)?);
    Ok(())
}

/// A side fills the whole context twice in a turn. The pager takes KV memory as it goes the first time, and finds it
/// left from the clear the second. The last fill is kept.
fn prefill(pair: &mut Pair) -> Result<[Speed; 2]> {
    let (context, repeats) = (pair.workload.context, u32::from(pair.job.common.repeats));
    let discarded = |tokens| Request::Decode { tokens, batch: BATCH, keep: false };
    for side in SIDES {
        pair.worker(side)?.call::<Decoded>(&discarded(context.min(BATCH)))?;
        pair.worker(side)?.call::<Held>(&Request::Settle)?;
    }
    let count = repeats * (PREFILL_TOKENS / context).clamp(1, MAX_PREFILL_ROUNDS);
    let (mut first, mut again) = (Vec::new(), Vec::new());
    for index in 1..=count {
        let [stock, ours] = round(index, |side| {
            let first = pair.worker(side)?.call(&discarded(context))?;
            let again =
                if index == count { pair.prefill(side)? } else { pair.worker(side)?.call(&discarded(context))? };
            pair.worker(side)?.call::<Held>(&Request::Settle)?;
            Ok((first, again))
        })?;
        first.push([stock.0, ours.0]);
        again.push([stock.1, ours.1]);
    }
    Ok([compare("prefill into new memory", context, &first), compare("prefill after a clear", context, &again)])
}

/// The sides take turns to add to a reply in a context that holds `start` tokens, and leave it as it was.
/// Turns are short, so that both sides meet the same noise, and the pager is never idle for long enough to write.
fn decode(pair: &mut Pair, phase: &'static str, start: u32) -> Result<Speed> {
    // Replies shrink with a short context, so that a software device can run them.
    let tokens = (pair.workload.context / 256).clamp(1, 16);
    let count = u32::from(pair.job.common.repeats) * ROUNDS.min(tokens * 2);
    let mut rounds = Vec::new();
    for index in 0..WARM_UP + count {
        // A reply goes on from the last turn, so that it meets new blocks of KV as often as a real one does.
        if index.is_multiple_of(SPARE_CELLS / tokens) {
            pair.truncate(start)?;
            pair.worker(Side::Ours)?.call::<Held>(&Request::Settle)?;
        }
        rounds.push(round(index, |side| pair.worker(side)?.call(&Request::Decode { tokens, batch: 1, keep: true }))?);
    }
    pair.truncate(start)?;
    Ok(compare(phase, tokens, &rounds[WARM_UP as usize..]))
}

/// Each side goes first in every other round.
fn round<T>(index: u32, mut sample: impl FnMut(Side) -> Result<T>) -> Result<[T; 2]> {
    if index.is_multiple_of(2) {
        Ok([sample(Side::Stock)?, sample(Side::Ours)?])
    } else {
        let ours = sample(Side::Ours)?;
        Ok([sample(Side::Stock)?, ours])
    }
}

fn compare(phase: &'static str, tokens: u32, rounds: &[Round]) -> Speed {
    let seconds = |side: Side| rounds.iter().map(move |round| round[side as usize].seconds);
    let rate = |side| Summary::of(seconds(side).map(|seconds| f64::from(tokens) / seconds));
    Speed {
        phase,
        stock: rate(Side::Stock),
        ours: rate(Side::Ours),
        ratio: Summary::of(rounds.iter().map(|[stock, ours]| stock.seconds / ours.seconds)),
        overall_ratio: seconds(Side::Stock).sum::<f64>() / seconds(Side::Ours).sum::<f64>(),
        same_logits: rounds.iter().all(|[stock, ours]| stock.logits == ours.logits),
    }
}
