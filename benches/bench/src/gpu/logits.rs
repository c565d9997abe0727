//! Whether each kind of eviction leaves the logits as stock's.

use anyhow::Result;

use super::pair::{Pair, QUESTION, Side};
use super::results::{Case, Check};
use crate::worker::{Decoded, Evicted, Held, Request, Worker};

type Eviction = fn(&mut Worker, &Held) -> Result<()>;

/// The budget comes last, since it stays in force until the end.
const EVICTIONS: [(&str, Eviction); 7] = [
    ("no eviction", |_, _| Ok(())),
    ("evict_to(0)", |ours, _| evict(ours, &[Request::Evict(0)])),
    ("evict_to(half)", |ours, held| evict(ours, &[Request::Evict(held.weights_and_kv / 2)])),
    ("evict_device_to(0)", |ours, _| evict(ours, &[Request::EvictDevice(0)])),
    ("evict_device_to(half)", |ours, held| evict(ours, &[Request::EvictDevice(held.device / 2)])),
    ("evict_device_to(0), then evict_to(half)", |ours, held| {
        evict(ours, &[Request::EvictDevice(0), Request::Evict(held.weights_and_kv / 2)])
    }),
    ("a device budget of half", |ours, held| {
        let half = held.device / 2 + held.device_scratch;
        ours.call(&Request::DeviceBudget(Some(half.max(held.least_device_budget))))
    }),
];

pub(super) fn measure(pair: &mut Pair, case: &mut Case) -> Result<()> {
    let held: Held = pair.conversation(Side::Ours)?.call(&Request::Settle)?;
    for (after, eviction) in EVICTIONS {
        let expected = turn(pair.conversation(Side::Stock)?)?;
        let ours = pair.conversation(Side::Ours)?;
        eviction(ours, &held)?;
        let left: Held = ours.call(&Request::Stats)?;
        case.checks.push(Check { after, device_bytes: left.device, same_logits: turn(ours)? == expected });
    }
    // The later parts need both sides as they were.
    pair.worker(Side::Ours)?.call::<()>(&Request::DeviceBudget(held.device_budget))?;
    pair.truncate(pair.workload.context)?;
    pair.worker(Side::Ours)?.call::<Held>(&Request::Settle).map(drop)
}

fn evict(ours: &mut Worker, requests: &[Request]) -> Result<()> {
    requests.iter().try_for_each(|request| ours.call::<Evicted>(request).map(drop))
}

/// A question and a short reply. Both are kept, so that the next eviction finds KV that flash does not have yet.
fn turn(worker: &mut Worker) -> Result<Vec<u64>> {
    let decode = |tokens| Ok(worker.call::<Decoded>(&Request::Decode { tokens, batch: tokens, keep: true })?.logits);
    [QUESTION, 1, 1, 1].into_iter().map(decode).collect()
}
