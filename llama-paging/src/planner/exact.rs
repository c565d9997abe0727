//! Branch and bound, for when items are so few that how they pack matters more than their order of merit.

use super::model::{Bounds, Model};
use super::{Item, Tier, WORTHWHILE};

const MOST_ITEMS: usize = 40;
/// The search ends here with the best that it has found. That is enough to finish with nine items.
const MOST_NODES: usize = 30_000;

/// Returns `tiers`, or a placement within `target` that is faster by enough to matter.
pub(super) fn improve(items: &[Item], model: &Model, target: u64, tiers: Vec<Tier>) -> Vec<Tier> {
    if items.len() > MOST_ITEMS {
        return tiers;
    }
    let limit = model.seconds(items, &tiers) * WORTHWHILE;
    let mut search = Search { items, model, trial: tiers.clone(), best: tiers, limit, nodes: 0 };
    search.visit(0, &model.resident, target);
    search.best
}

struct Search<'a> {
    items: &'a [Item],
    model: &'a Model,
    trial: Vec<Tier>,
    best: Vec<Tier>,
    /// Seconds that a placement must stay under to become the best.
    limit: f64,
    nodes: usize,
}

impl Search<'_> {
    /// Places the items from `index` on in `room` bytes. `bounds` counts those before it, and can only grow.
    fn visit(&mut self, index: usize, bounds: &Bounds, room: u64) {
        self.nodes += 1;
        if self.nodes > MOST_NODES || bounds.seconds() >= self.limit {
            return;
        }
        let Some(item) = self.items.get(index) else {
            self.limit = bounds.seconds() * WORTHWHILE;
            self.best.clone_from(&self.trial);
            return;
        };
        let lower = [Some(Tier::Flash), item.compresses().then_some(Tier::Compressed)];
        for tier in [item.now].into_iter().chain(lower.into_iter().flatten().filter(|tier| *tier > item.now)) {
            if let Some(room) = room.checked_sub(item.bytes_in(tier)) {
                let mut bounds = bounds.clone();
                bounds.add(self.model.stage(item), self.model.load(item, tier));
                self.trial[index] = tier;
                self.visit(index + 1, &bounds, room);
            }
        }
    }
}
