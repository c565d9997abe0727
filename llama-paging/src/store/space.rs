//! Where in the store's file each block goes.
//!
//! Blocks are written a position at a time, across all layers, and read a layer at a time. So the
//! file is sparse, and cut into lanes: a block goes right after the block before it in its tensor,
//! or at the start of an empty lane, and a restore reads whole lanes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const LANE: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Space {
    /// Start to end.
    taken: BTreeMap<u64, u64>,
    /// The empty lanes before `lanes`, which is where the ones never used begin.
    empty_lanes: BTreeSet<u64>,
    lanes: u64,
    /// Nothing new goes in the lanes before this one.
    first_lane: u64,
}

impl Space {
    /// Takes `len` bytes, at `after` if they are free and in a lane that is in use.
    pub fn take(&mut self, len: u64, after: Option<u64>) -> u64 {
        let fits = |&start: &u64| {
            !start.is_multiple_of(LANE) && start % LANE + len <= LANE && self.is_free(start..start + len)
        };
        let empty_lane =
            self.empty_lanes.range(self.first_lane..).next().filter(|_| len <= LANE).unwrap_or(&self.lanes);
        let start = after.filter(|start| start / LANE >= self.first_lane).filter(fits).unwrap_or(empty_lane * LANE);
        self.mark(start..start + len);
        start
    }

    /// Takes a given range. `false` if part of it is taken.
    pub fn take_exactly(&mut self, range: Range<u64>) -> bool {
        let free = self.is_free(range.clone());
        if free {
            self.mark(range);
        }
        free
    }

    pub fn give_back(&mut self, range: Range<u64>) {
        self.taken.remove(&range.start);
        for lane in lanes_of(&range) {
            if self.is_free(lane * LANE..(lane + 1) * LANE) {
                self.empty_lanes.insert(lane);
            }
        }
    }

    pub fn avoid_up_to(&mut self, end: u64) {
        self.first_lane = end.div_ceil(LANE);
        self.lanes = self.lanes.max(self.first_lane);
    }

    /// The ranges before `end` that are not taken.
    pub fn gaps(&self, end: u64) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(self.taken.values().copied());
        let ends = self.taken.keys().copied().chain([end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
    }

    /// Whether a range holds no block: neither one that is taken, nor one that something unreadable may name.
    pub fn is_unused(&self, range: Range<u64>) -> bool {
        range.is_empty() || (range.start >= self.first_lane * LANE && self.is_free(range))
    }

    pub fn taken(&self) -> impl Iterator<Item = Range<u64>> {
        self.taken.iter().map(|(&start, &end)| start..end)
    }

    fn is_free(&self, range: Range<u64>) -> bool {
        self.taken.range(..range.end).next_back().is_none_or(|(_, &end)| end <= range.start)
    }

    fn mark(&mut self, range: Range<u64>) {
        let lanes = lanes_of(&range);
        self.empty_lanes.extend(self.lanes..lanes.start);
        self.lanes = self.lanes.max(lanes.end);
        for lane in lanes {
            self.empty_lanes.remove(&lane);
        }
        self.taken.insert(range.start, range.end);
    }
}

fn lanes_of(range: &Range<u64>) -> Range<u64> {
    range.start / LANE..range.end.div_ceil(LANE)
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn tensors_written_side_by_side_each_stay_in_order() {
        let mut space = Space::default();
        let mut ends = [None; 3];
        for block in 0..8 {
            for (tensor, end) in ends.iter_mut().enumerate() {
                let start = space.take(LANE / 8, *end);
                assert_eq!(start, tensor as u64 * LANE + block * LANE / 8);
                *end = Some(start + LANE / 8);
            }
        }
    }

    #[test]
    fn ranges_never_overlap_and_lanes_are_used_again() {
        let mut rng = SmallRng::seed_from_u64(2);
        let (mut space, mut held) = (Space::default(), Vec::<Range<u64>>::new());
        for _ in 0..2000 {
            if held.len() > 30 {
                space.give_back(held.swap_remove(rng.random_range(0..held.len())));
            }
            let len = 4096 * if rng.random_ratio(1, 100) { 1500 } else { rng.random_range(1..400) };
            let start = space.take(len, held.last().map(|range| range.end));
            assert!(held.iter().all(|other| other.end <= start || start + len <= other.start));
            held.push(start..start + len);
        }
        assert!(space.lanes < 100, "{} lanes", space.lanes);
    }
}
