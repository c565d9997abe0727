//! The search that scales: bisects on a deadline, and frees as much as fits before it.
//!
//! For a deadline, items go to flash while every resource has time left, and are then compressed while the cores and
//! the driver have. What should go to flash first depends on which of them is scarce, so a few orders are tried.

use std::cmp::Reverse;

use super::model::{Bounds, Load, Model};
use super::{Item, Tier, WORTHWHILE};

/// The deadline is found to within this share.
const PRECISION: f64 = 1e-3;

/// Moving one item down from where it is now.
#[derive(Clone, Copy)]
struct Move {
    index: usize,
    stage: usize,
    to: Tier,
    load: Load,
    frees: u64,
}

/// Frees at least `excess` bytes, which is no more than the items hold.
pub(super) fn place(items: &[Item], model: &Model, excess: u128) -> Vec<Tier> {
    let moves_to = |to: Tier| {
        items.iter().enumerate().rev().map(move |(index, item)| Move {
            index,
            stage: model.stage(item),
            to,
            load: model.load(item, to) - model.load(item, item.now),
            frees: item.bytes_in(item.now).saturating_sub(item.bytes_in(to)),
        })
    };
    let flash: Vec<Move> = moves_to(Tier::Flash).filter(|step| step.frees > 0).collect();
    let compress: Vec<Move> = moves_to(Tier::Compressed).filter(|step| items[step.index].compresses()).collect();
    let compress = best_first(&compress, |step| step.frees as f64 / step.load.cpu);

    let now: Vec<Tier> = items.iter().map(|item| item.now).collect();
    let search = Search { start: model.bounds(items, &now), now, excess };
    let mut best = search.fill(&flash, &[], f64::INFINITY).expect("flash takes everything");
    let mut seconds = model.seconds(items, &best);
    let mut consider = |flash: &[Move], compress: &[Move]| {
        if let Some(tiers) = search.bisect(flash, compress, seconds * WORTHWHILE) {
            seconds = model.seconds(items, &tiers);
            best = tiers;
        }
    };

    let by_read = best_first(&flash, |step| step.frees as f64 / step.load.read);
    let by_cpu = best_first(&flash, |step| step.frees as f64 / step.load.cpu.max(0.0));
    let uses_driver = flash.iter().any(|step| step.load.driver > 0.0);
    let by_driver = uses_driver.then(|| best_first(&flash, |step| step.frees as f64 / step.load.driver.max(0.0)));
    for order in [&flash, &by_read, &by_cpu].into_iter().chain(&by_driver) {
        consider(order, &[]);
    }
    if !compress.is_empty() {
        // Flash gains only what compression would not have freed.
        let by_gain = best_first(&flash, |step| {
            let item = &items[step.index];
            item.bytes_in(Tier::Compressed).min(step.frees) as f64 / step.load.read
        });
        for order in [&flash, &by_read, &by_cpu, &by_gain].into_iter().chain(&by_driver) {
            consider(order, &compress);
        }
    }
    best
}

/// Sorts by falling merit. Merits within a few percent keep their order, so that neighbours stay together.
fn best_first(moves: &[Move], merit: impl Fn(&Move) -> f64) -> Vec<Move> {
    let mut sorted = moves.to_vec();
    sorted.sort_by_cached_key(|step| Reverse((merit(step).log2() * 8.0).round() as i32));
    sorted
}

struct Search {
    now: Vec<Tier>,
    start: Bounds,
    excess: u128,
}

impl Search {
    /// The fastest placement that these orders give, if it takes at most `limit` seconds.
    fn bisect(&self, flash: &[Move], compress: &[Move], limit: f64) -> Option<Vec<Tier>> {
        let (mut missed, mut met) = (self.start.seconds(), limit);
        if missed > met {
            return None;
        }
        let mut best = self.fill(flash, compress, met)?;
        while met - missed > met * PRECISION + f64::EPSILON {
            let deadline = missed.midpoint(met);
            match self.fill(flash, compress, deadline) {
                Some(tiers) => (best, met) = (tiers, deadline),
                None => missed = deadline,
            }
        }
        Some(best)
    }

    /// Makes each move that keeps the deadline, until enough is free.
    fn fill(&self, flash: &[Move], compress: &[Move], deadline: f64) -> Option<Vec<Tier>> {
        let (mut tiers, mut bounds, mut freed) = (self.now.clone(), self.start.clone(), 0);
        // Moves of one stage add to the same bounds, so a run of them needs one look at those.
        for run in [flash, compress].into_iter().flat_map(|moves| moves.chunk_by(|a, b| a.stage == b.stage)) {
            let (before, mut added) = (bounds.from(run[0].stage), Load::default());
            for step in run {
                if tiers[step.index] < step.to && (before + added + step.load).longer() <= deadline {
                    tiers[step.index] = step.to;
                    added = added + step.load;
                    freed += u128::from(step.frees);
                    if freed >= self.excess {
                        return Some(tiers);
                    }
                }
            }
            bounds.add(run[0].stage, added);
        }
        None
    }
}
