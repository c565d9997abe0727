//! A few pieces of pinned host memory, which restores pass through on their way to a plain buffer.
//!
//! Pinning takes milliseconds, during which the driver serves no other thread, and more than a few threads
//! in the driver only get in each other's way. So pieces are kept, and a thread waits for one to come free.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::allocation::Charge;
use super::driver::{Context, Pinned, Queue};
use super::error::Result;
use super::lock;

/// The most that one transfer should take on.
pub(super) const PIECE: usize = 2 << 20;
const MOST_PIECES: usize = 5;

pub(super) struct Stock {
    shelf: Mutex<Shelf>,
    returned: Condvar,
    total: Arc<AtomicU64>,
    queue: Arc<Queue>,
    context: Arc<Context>,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<(Pinned, Charge)>,
    lent: usize,
}

impl Stock {
    pub fn new(context: &Arc<Context>, total: &Arc<AtomicU64>) -> Result<Self> {
        let (queue, context) = (Arc::new(Queue::new(context, false)?), context.clone());
        Ok(Self { shelf: Mutex::default(), returned: Condvar::new(), total: total.clone(), queue, context })
    }

    /// At least `len` bytes. A thread that has a loan must not ask for another.
    pub fn borrow(&self, len: usize) -> Result<Loan<'_>> {
        let shelf = self.returned.wait_while(lock(&self.shelf), |shelf| shelf.lent >= MOST_PIECES);
        let mut shelf = shelf.unwrap_or_else(PoisonError::into_inner);
        shelf.lent += 1;
        let mut loan = Loan { memory: shelf.idle.pop(), stock: self };
        drop(shelf);
        if loan.len() < len {
            // A piece that is too small makes way. Large ones are all alike, so that this is rare.
            let len = if len > PIECE / 8 { len.max(PIECE) } else { PIECE / 8 };
            loan.memory = None;
            loan.memory = Some((Pinned::new(&self.context, &self.queue, len)?, Charge::new(&self.total, len as u64)));
        }
        Ok(loan)
    }

    pub fn free_idle(&self) {
        let idle = std::mem::take(&mut lock(&self.shelf).idle);
        drop(idle);
    }
}

/// Pinned memory that goes back to its stock when dropped.
pub(super) struct Loan<'a> {
    memory: Option<(Pinned, Charge)>,
    stock: &'a Stock,
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |(pinned, _)| pinned)
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |(pinned, _)| pinned)
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut shelf = lock(&self.stock.shelf);
        shelf.idle.extend(self.memory.take());
        shelf.lent -= 1;
        self.stock.returned.notify_one();
    }
}
