//! The pager itself: eviction, overlap, budgets, faults and durable conversations.

mod address_space;
mod budget;
mod conversations;
mod costs;
mod crashes;
mod disk;
mod eviction;
mod exits;
mod faults;
mod folders;
mod forks;
mod least_budget;
mod overlap;
mod random_faults;
mod rollback;
mod upkeep;
