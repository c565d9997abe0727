//! Pinned host memory for transfers. It is slow to get, so it is kept until the pager wants it back.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use super::allocation::Charge;
use super::driver::{Context, Pinned, Queue};
use super::error::Result;
use super::lock;

pub(super) struct Stock {
    idle: Mutex<Vec<(Pinned, Charge)>>,
    total: Arc<AtomicU64>,
    queue: Arc<Queue>,
    context: Arc<Context>,
}

impl Stock {
    pub fn new(context: &Arc<Context>, total: &Arc<AtomicU64>) -> Result<Self> {
        let queue = Arc::new(Queue::new(context, false)?);
        Ok(Self { idle: Mutex::default(), total: total.clone(), queue, context: context.clone() })
    }

    /// At least `len` bytes.
    pub fn borrow(self: &Arc<Self>, len: usize) -> Result<Loan> {
        let at_hand = {
            let mut idle = lock(&self.idle);
            let fitting = (0..idle.len()).filter(|&index| idle[index].0.len() >= len);
            // With none large enough, a small one makes way, so that there are no more than the most ever lent.
            let best = fitting.min_by_key(|&index| idle[index].0.len()).or(idle.len().checked_sub(1));
            best.map(|index| idle.swap_remove(index))
        };
        let memory = match at_hand.filter(|(pinned, _)| pinned.len() >= len) {
            Some(memory) => memory,
            None => {
                let len = len.next_multiple_of(1 << 18);
                (Pinned::new(&self.context, &self.queue, len)?, Charge::new(&self.total, len as u64))
            }
        };
        Ok(Loan { memory: Some(memory), stock: self.clone() })
    }

    pub fn free_idle(&self) {
        drop(std::mem::take(&mut *lock(&self.idle)));
    }
}

/// Pinned memory that goes back to its stock when dropped.
pub(super) struct Loan {
    memory: Option<(Pinned, Charge)>,
    stock: Arc<Stock>,
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |(pinned, _)| pinned)
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |(pinned, _)| pinned)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.stock.idle).extend(self.memory.take());
    }
}
