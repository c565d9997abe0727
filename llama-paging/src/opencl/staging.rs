//! A few pieces of pinned host memory, which restores pass through on their way to a plain buffer.
//!
//! Pinning takes milliseconds, during which the driver serves no other thread, and more than a few threads
//! in the driver only get in each other's way. So pieces are kept, and a thread waits for one to come free.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::allocation::{Allocation, Charge};
use super::driver::{Context, Pinned, Queue};
use super::error::Result;
use super::gpu::Gpu;
use crate::sync::lock;

/// The most that one transfer should take on.
pub(super) const PIECE: usize = 2 << 20;
const MOST_PIECES: usize = 4;
/// The most that the pieces and their twins take, unless one block is larger than a piece.
pub(super) const MOST_BYTES: u64 = (2 * MOST_PIECES * PIECE) as u64;

pub(super) struct Stock {
    shelf: Mutex<Shelf>,
    returned: Condvar,
    /// Bytes of all pieces and twins.
    pub total: Arc<AtomicU64>,
    queue: Arc<Queue>,
    context: Arc<Context>,
}

struct Piece {
    pinned: Pinned,
    twin: Option<(Charge, Arc<Allocation>)>,
    _charge: Charge,
}

#[derive(Default)]
struct Shelf {
    idle: Vec<Piece>,
    lent: usize,
}

impl Stock {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (queue, context) = (Arc::new(Queue::new(context, false)?), context.clone());
        Ok(Self { shelf: Mutex::default(), returned: Condvar::new(), total: Arc::default(), queue, context })
    }

    /// At least `len` bytes. A thread that has a loan must not ask for another.
    pub fn borrow(&self, len: usize) -> Result<Loan<'_>> {
        let shelf = self.returned.wait_while(lock(&self.shelf), |shelf| shelf.lent >= MOST_PIECES);
        let mut shelf = shelf.unwrap_or_else(PoisonError::into_inner);
        shelf.lent += 1;
        let mut loan = Loan { memory: shelf.idle.pop(), stock: self };
        drop(shelf);
        if loan.len() < len.max(1) {
            // A piece that is too small makes way. Large ones are all alike, so that this is rare.
            let len = if len > PIECE / 8 { len.max(PIECE) } else { PIECE / 8 };
            loan.memory = None;
            loan.memory = Some(Piece {
                pinned: Pinned::new(&self.context, &self.queue, len)?,
                twin: None,
                _charge: Charge::new(&self.total, len as u64),
            });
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
    memory: Option<Piece>,
    stock: &'a Stock,
}

impl Loan<'_> {
    /// As much device memory, for encoded blocks on their way.
    pub fn twin(&mut self, gpu: &Gpu) -> Result<Arc<Allocation>> {
        if let Some((_, twin)) = self.memory.as_ref().and_then(|piece| piece.twin.as_ref()) {
            return Ok(twin.clone());
        }
        let twin = Arc::new(Allocation::new(gpu, self.len())?);
        if let Some(piece) = &mut self.memory {
            piece.twin = Some((Charge::new(&self.stock.total, twin.cost()), twin.clone()));
        }
        Ok(twin)
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |piece| &piece.pinned)
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |piece| &mut piece.pinned)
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
