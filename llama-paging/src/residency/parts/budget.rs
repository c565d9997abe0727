//! The bounds on resident memory, and the arithmetic that turns them into one.

use std::time::{Duration, Instant};

use crate::error::{PagerError, Result};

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

/// The app's budget is hard: a decode that needs more fails. The other two are soft, and give way to it.
#[derive(Debug, Default)]
pub struct Budget {
    app: Option<u64>,
    /// Set by a monitor under memory pressure.
    pressure: Option<u64>,
    /// What the system has room for.
    system: Option<u64>,
    system_set_at: Option<Instant>,
    /// How far a soft bound has had to give way since it was set.
    raised_by: u64,
}

impl Budget {
    pub fn new(app: Option<u64>) -> Self {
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

    pub fn set_pressure(&mut self, bound: Option<u64>) {
        (self.pressure, self.raised_by) = (bound, 0);
    }

    pub fn set_system(&mut self, bound: u64) {
        if self.pressure.is_none_or(|pressure| bound < pressure) {
            self.raised_by = 0;
        }
        (self.system, self.system_set_at) = (Some(bound), Some(Instant::now()));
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
        self.app.into_iter().chain(self.pressure).chain(self.system).min()
    }

    /// The bound in force. Calls that were let in under a higher one keep what they were given.
    pub fn bound(&self, floor: &Floor) -> Option<u64> {
        self.hard(floor).into_iter().chain(self.soft(floor)).min()
    }

    /// Raises the bound in force by `bytes`. Returns `false` if the app's budget is what binds.
    pub fn give_way(&mut self, floor: &Floor, bytes: u64) -> bool {
        let soft_binds = self.soft(floor).is_some_and(|soft| self.hard(floor).is_none_or(|hard| soft < hard));
        self.raised_by += if soft_binds { bytes } else { 0 };
        soft_binds
    }

    fn hard(&self, floor: &Floor) -> Option<u64> {
        self.app.map(|app| if app < floor.base() { app } else { app.max(floor.base() + floor.in_use) })
    }

    /// A context may never fill, so a soft bound makes room for a step through KV only when one comes.
    fn soft(&self, floor: &Floor) -> Option<u64> {
        let soft = self.pressure.into_iter().chain(self.system).min()?;
        Some(soft.max(floor.fixed + floor.weights_step + floor.in_use).saturating_add(self.raised_by))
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
        budget.set_pressure(Some(0));
        assert_eq!(budget.bound(&FLOOR), Some(30));
        assert!(budget.give_way(&FLOOR, 60));
        budget.set_system(900);
        assert_eq!(budget.bound(&FLOOR), Some(90));
        assert!(budget.give_way(&FLOOR, 60) && !budget.give_way(&FLOOR, 1));
        assert_eq!(budget.bound(&FLOOR), Some(120));
    }

    #[test]
    fn running_calls_keep_their_compute_buffers_when_the_budget_falls() {
        assert_eq!(Budget::new(Some(120)).bound(&Floor { in_use: 70, ..FLOOR }), Some(170));
    }
}
