//! Device memory that is counted at once and allocated on first use.
//!
//! One thread at a time commits memory, and a driver can take a millisecond to allocate. This way
//! that time passes in the restore thread that brings the first bytes, while the others go on.

use std::sync::{Arc, Mutex, OnceLock};

use super::allocation::{Allocation, Charge};
use super::error::Result;
use super::gpu::Gpu;
use crate::layout::Extent;
use crate::sync::lock;

pub(super) struct Slab {
    len: usize,
    zeroed: bool,
    charge: Arc<Charge>,
    allocating: Mutex<()>,
    allocation: OnceLock<Arc<Allocation>>,
}

impl Slab {
    pub fn reserve(gpu: &Gpu, len: usize, zeroed: bool) -> Result<Self> {
        let charge = Arc::new(Charge::reserve(gpu, len)?);
        Ok(Self { len, zeroed, charge, allocating: Mutex::default(), allocation: OnceLock::new() })
    }

    /// Its memory, if it has been used.
    pub fn get(&self) -> Option<&Arc<Allocation>> {
        self.allocation.get()
    }

    pub fn get_or_allocate(&self, gpu: &Gpu) -> Result<&Arc<Allocation>> {
        let _alone = lock(&self.allocating);
        if let Some(allocation) = self.get() {
            return Ok(allocation);
        }
        let allocation = gpu.meter.allocation(|| Allocation::charged(gpu, self.len, self.charge.clone()))?;
        if self.zeroed {
            allocation.fill(&gpu.lane()?.queue, Extent::contiguous(0, self.len), 0)?;
        }
        Ok(self.allocation.get_or_init(|| Arc::new(allocation)))
    }
}
