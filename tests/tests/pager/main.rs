//! The pager itself: eviction, overlap, budgets, faults and durable conversations.

mod eviction;
