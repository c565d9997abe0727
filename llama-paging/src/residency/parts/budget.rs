//! The bounds on resident memory, and the arithmetic that turns them into one.

use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use crate::error::{PagerError, Result};
use crate::layout::Pool;

/// Enough for a few reads in flight.
const MAX_STAGING: u64 = 16 << 20;

/// What a decode needs, however little else is kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct Floor {
    /// What no eviction can free, and the staging that restores need.
    pub fixed: u64,
    /// The part of `fixed` that stages one unit.
    pub unit_staging: u64,
    /// The largest step through weights, and the largest of all, which may be a layer's KV for a full context.
    pub weights_step: u64,
    pub largest_step: u64,
    /// The compute buffers and undo copies of the calls that are running.
    pub in_use: u64,
}

impl Floor {
    /// All but compute buffers.
    pub fn base(&self) -> u64 {
        self.fixed + self.largest_step
    }

    /// The part of `bound` that is set aside for staging: one unit's, and more if there is memory to spare.
    pub fn staging_allowance(&self, bound: u64) -> u64 {
        self.unit_staging + (bound.saturating_sub(self.base() + self.in_use) / 16).min(MAX_STAGING)
    }
}

/// One for each pool.
#[derive(Debug, Default)]
pub struct Budgets([Budget; 3]);

impl Budgets {
    pub fn new(total: Option<u64>, device: Option<u64>) -> Self {
        let mut budgets = Self::default();
        (budgets[Pool::Total], budgets[Pool::Device]) = (Budget::new(total), Budget::new(device));
        budgets
    }
}

impl Index<Pool> for Budgets {
    type Output = Budget;

    fn index(&self, pool: Pool) -> &Budget {
        &self.0[pool as usize]
    }
}

impl IndexMut<Pool> for Budgets {
    fn index_mut(&mut self, pool: Pool) -> &mut Budget {
        &mut self.0[pool as usize]
    }
}

/// The app's budget is hard: a decode that needs more fails. A soft bound gives way to the decode.
#[derive(Debug, Default)]
pub struct Budget {
    app: Option<u64>,
    /// What the system has room for.
    system: Option<Soft>,
    system_set_at: Option<Instant>,
    /// What a monitor allows under memory pressure.
    pressure: Option<Soft>,
}

#[derive(Clone, Copy, Debug)]
struct Soft {
    bytes: u64,
    /// How far it has had to give way since it was set.
    raised_by: u64,
}

impl Soft {
    fn new(bytes: u64) -> Self {
        Self { bytes, raised_by: 0 }
    }

    /// A context may never fill, so a soft bound makes room for a step through KV only when one comes.
    fn bound(self, floor: &Floor) -> u64 {
        self.bytes.max(floor.fixed + floor.weights_step + floor.in_use).saturating_add(self.raised_by)
    }
}

impl Budget {
    fn new(app: Option<u64>) -> Self {
        Self { app, ..Self::default() }
    }

    pub fn app(&self) -> Option<u64> {
        self.app
    }

    /// Refuses a budget that cannot run a batch with `scratch` bytes of compute buffers, unless it raises one that works.
    pub fn set_app(&mut self, budget: Option<u64>, floor: &Floor, scratch: u64) -> Result<()> {
        let raises = self.app.zip(budget).is_some_and(|(old, new)| old >= floor.base() && new >= old);
        if !raises {
            check(budget, floor.base() + scratch)?;
        }
        self.app = budget;
        Ok(())
    }

    pub fn set_system(&mut self, bound: u64) {
        (self.system, self.system_set_at) = (Some(Soft::new(bound)), Some(Instant::now()));
    }

    pub fn set_pressure(&mut self, bound: Option<u64>) {
        self.pressure = bound.map(Soft::new);
    }

    pub fn system_is_older_than(&self, age: Duration) -> bool {
        self.system_set_at.is_none_or(|set_at| set_at.elapsed() > age)
    }

    /// Fails unless the app's budget can run a batch with `scratch` bytes of compute buffers.
    pub fn check(&self, floor: &Floor, scratch: u64) -> Result<()> {
        check(self.app, floor.base() + scratch)
    }

    /// The lowest bound as it was set.
    pub fn requested(&self) -> Option<u64> {
        self.app.into_iter().chain(self.soft().map(|soft| soft.bytes)).min()
    }

    /// The bound in force. Calls that were let in under a higher one keep what they were given.
    pub fn bound(&self, floor: &Floor) -> Option<u64> {
        self.hard(floor).into_iter().chain(self.soft().map(|soft| soft.bound(floor))).min()
    }

    /// Raises the bound in force by `bytes`. Returns `false` if the app's budget is what binds.
    pub fn give_way(&mut self, floor: &Floor, bytes: u64) -> bool {
        let hard = self.hard(floor);
        let lowest = [&mut self.system, &mut self.pressure].into_iter().flatten().min_by_key(|soft| soft.bound(floor));
        let binding = lowest.filter(|soft| hard.is_none_or(|hard| soft.bound(floor) < hard));
        binding.map(|soft| soft.raised_by += bytes).is_some()
    }

    fn hard(&self, floor: &Floor) -> Option<u64> {
        self.app.map(|app| if app < floor.base() { app } else { app.max(floor.base() + floor.in_use) })
    }

    fn soft(&self) -> impl Iterator<Item = Soft> {
        self.system.into_iter().chain(self.pressure)
    }
}

fn check(budget: Option<u64>, least: u64) -> Result<()> {
    budget.filter(|&budget| budget < least).map_or(Ok(()), |budget| Err(PagerError::BudgetTooSmall { budget, least }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: Floor = Floor { fixed: 10, unit_staging: 4, weights_step: 20, largest_step: 90, in_use: 0 };

    #[test]
    fn a_budget_must_run_some_batch_unless_it_raises_one_that_does() {
        let mut budget = Budget::new(Some(1));
        let refusal = budget.set_app(Some(149), &FLOOR, 50);
        assert!(matches!(refusal, Err(PagerError::BudgetTooSmall { budget: 149, least: 150 })));
        assert_eq!(budget.app(), Some(1));
        budget.set_app(Some(100), &FLOOR, 0).unwrap();
        budget.set_app(Some(101), &FLOOR, 50).unwrap();
        assert!(budget.check(&FLOOR, 1).is_ok() && budget.check(&FLOOR, 2).is_err());
    }

    #[test]
    fn soft_bounds_give_way_up_to_the_apps_budget_and_no_further() {
        let mut budget = Budget::new(Some(120));
        budget.set_system(1000);
        assert!(!budget.give_way(&FLOOR, 5));
        budget.set_system(0);
        assert_eq!(budget.bound(&FLOOR), Some(30));
        assert!(budget.give_way(&FLOOR, 60));
        assert_eq!(budget.bound(&FLOOR), Some(90));
        assert!(budget.give_way(&FLOOR, 60) && !budget.give_way(&FLOOR, 1));
        assert_eq!(budget.bound(&FLOOR), Some(120));
    }

    #[test]
    fn the_systems_bound_and_a_monitors_hold_and_give_way_each_by_itself() {
        let mut budget = Budget::new(None);
        budget.set_pressure(Some(40));
        budget.set_system(50);
        assert!(budget.give_way(&FLOOR, 5));
        budget.set_system(60);
        assert_eq!(budget.bound(&FLOOR), Some(45));
        budget.set_pressure(None);
        assert_eq!(budget.bound(&FLOOR), Some(60));
    }

    #[test]
    fn running_calls_keep_their_compute_buffers_when_the_budget_falls() {
        assert_eq!(Budget::new(Some(120)).bound(&Floor { in_use: 70, ..FLOOR }), Some(170));
    }
}
