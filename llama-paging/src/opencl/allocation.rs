//! Device memory with an address that kernels can follow.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::driver::{Argument, Buffer, Grid, Queue, Shared};
use super::error::{OpenClError, Result};
use super::gpu::Gpu;
use super::programs::Variant;
use super::staging::PIECE;
use crate::layout::Extent;
use crate::sync::lock;

/// Bytes that count towards a total until this is dropped.
pub(super) struct Charge {
    total: Arc<AtomicU64>,
    bytes: u64,
}

impl Charge {
    pub fn new(total: &Arc<AtomicU64>, bytes: u64) -> Self {
        total.fetch_add(bytes, Relaxed);
        Self { total: total.clone(), bytes }
    }

    /// Sets `len` bytes of a device aside, for [`Allocation::charged`].
    pub fn reserve(gpu: &Gpu, len: usize) -> Result<Self> {
        let (facts, charge) = (&gpu.facts, Self::new(&gpu.allocated, gpu.cost(len)));
        let cause = if len as u64 > facts.allocation_bytes {
            format!("{} allows {} bytes in one allocation", facts.name, facts.allocation_bytes)
        } else if gpu.allocated.load(Relaxed) > gpu.capacity() {
            // A driver that runs short may move buffers to the host and back, which would change their addresses.
            format!("the {} usable bytes of {} are taken", gpu.capacity(), facts.name)
        } else {
            return Ok(charge);
        };
        Err(OpenClError::OutOfMemory { bytes: len as u64, cause })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

enum Backing {
    Shared(Shared),
    Buffer(Buffer),
}

/// Its contents are undefined at first. Every transfer is complete when it returns.
pub(super) struct Allocation {
    backing: Backing,
    pub address: u64,
    pub len: usize,
    charge: Arc<Charge>,
}

impl Allocation {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::charged(gpu, len, Arc::new(Charge::reserve(gpu, len)?))
    }

    pub fn charged(gpu: &Gpu, len: usize, charge: Arc<Charge>) -> Result<Self> {
        let facts = &gpu.facts;
        let made = if gpu.shares_memory {
            Shared::new(&gpu.context, len, facts.is_cpu).map(|shared| (shared.start() as u64, Backing::Shared(shared)))
        } else if facts.buffer_addresses {
            Buffer::at_fixed_address(&gpu.context, len).map(|(buffer, address)| (address, Backing::Buffer(buffer)))
        } else {
            Buffer::new(&gpu.context, len).and_then(|buffer| Ok((address_of(gpu, &buffer)?, Backing::Buffer(buffer))))
        };
        let (address, backing) = made.map_err(|error| match error {
            OpenClError::Call { .. } => OpenClError::OutOfMemory { bytes: len as u64, cause: error.to_string() },
            other => other,
        })?;
        Ok(Self { backing, address, len, charge })
    }

    /// What the system is charged for it.
    pub fn cost(&self) -> u64 {
        self.charge.bytes
    }

    pub fn host_address(&self, offset: usize) -> Option<*mut u8> {
        match &self.backing {
            Backing::Shared(shared) => Some(shared.start().wrapping_add(offset)),
            Backing::Buffer(_) => None,
        }
    }

    fn check(&self, extent: Extent, bytes: usize) -> Result<()> {
        if extent.bytes() == bytes && extent.ranges().last().is_none_or(|last| last.end <= self.len) {
            return Ok(());
        }
        Err(OpenClError::Unsupported(format!("move {bytes} bytes as {extent:?} of an allocation of {}", self.len)))
    }

    pub fn read(&self, queue: &Queue, from: Extent, out: &mut [u8]) -> Result<()> {
        self.check(from, out.len())?;
        match &self.backing {
            _ if out.is_empty() => {}
            Backing::Buffer(buffer) => queue.read(buffer, from, out)?,
            Backing::Shared(shared) => {
                for (range, strip) in from.ranges().zip(out.chunks_exact_mut(from.len)) {
                    // SAFETY: `check` put the range inside the allocation. No kernel writes what is being transferred.
                    unsafe { ptr::copy(shared.start().add(range.start), strip.as_mut_ptr(), strip.len()) };
                }
            }
        }
        Ok(())
    }

    pub fn write(&self, queue: &Queue, to: Extent, data: &[u8]) -> Result<()> {
        self.check(to, data.len())?;
        match &self.backing {
            _ if data.is_empty() => {}
            Backing::Buffer(buffer) => queue.write(buffer, to, data)?,
            Backing::Shared(shared) => {
                for (range, strip) in to.ranges().zip(data.chunks_exact(to.len)) {
                    // SAFETY: `check` put the range inside the allocation. No kernel uses what is being transferred.
                    unsafe { ptr::copy(strip.as_ptr(), shared.start().add(range.start), strip.len()) };
                }
            }
        }
        Ok(())
    }

    /// Writes through pinned memory where that is faster: a driver copies ordinary memory one thread at a time.
    pub fn upload(&self, gpu: &Gpu, to: Extent, data: &[u8]) -> Result<()> {
        if gpu.shares_memory || to.strips > 1 || data.len() < PIECE / 32 {
            let lane = gpu.lane()?;
            return gpu.meter.upload(data.len(), || self.write(&lane.queue, to, data));
        }
        for (piece, offset) in data.chunks(PIECE).zip((to.offset..).step_by(PIECE)) {
            self.upload_as_one(gpu, offset, piece.len(), |pinned| pinned.copy_from_slice(piece))?;
        }
        Ok(())
    }

    /// Writes `len` bytes, which `gather` puts into pinned memory.
    pub fn upload_as_one(&self, gpu: &Gpu, offset: usize, len: usize, gather: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut pinned = gpu.pinned.borrow(len)?;
        gather(&mut pinned[..len]);
        let lane = gpu.lane()?;
        gpu.meter.upload(len, || self.write(&lane.queue, Extent::contiguous(offset, len), &pinned[..len]))
    }

    pub fn fill(&self, queue: &Queue, to: Extent, value: u8) -> Result<()> {
        self.check(to, to.bytes())?;
        match &self.backing {
            _ if to.strips > 1 => self.write(queue, to, &vec![value; to.bytes()])?,
            _ if to.bytes() == 0 => {}
            Backing::Buffer(buffer) => queue.fill(buffer, to.offset, to.len, value)?,
            // SAFETY: as in `write`.
            Backing::Shared(shared) => unsafe { shared.start().add(to.offset).write_bytes(value, to.len) },
        }
        Ok(())
    }

    /// Copies as much of the start of `other` as both have.
    pub fn copy_from(&self, queue: &Queue, other: &Self) -> Result<()> {
        let len = self.len.min(other.len);
        match (&other.backing, &self.backing) {
            (Backing::Buffer(from), Backing::Buffer(to)) => queue.copy(from, to, len),
            (Backing::Shared(from), Backing::Shared(to)) => {
                // SAFETY: both have `len` bytes, and no kernel is using them.
                unsafe { ptr::copy(from.start(), to.start(), len) };
                Ok(())
            }
            _ => Err(OpenClError::Unsupported("copy between two kinds of memory".to_owned())),
        }
    }
}

/// Asks a kernel where a buffer is. That also makes a lazy driver allocate it now.
fn address_of(gpu: &Gpu, buffer: &Buffer) -> Result<u64> {
    let (kernel, lane) = (gpu.programs.kernel(&Variant::new("address", &[]))?, gpu.lane()?);
    {
        let mut kernel = lock(&kernel);
        kernel.set_arguments(&[Argument::buffer(buffer), Argument::buffer(&lane.answer)])?;
        lane.queue.launch(&kernel, Grid::covering(1, 1))?;
    }
    let mut address = [0; 8];
    lane.queue.read(&lane.answer, Extent::contiguous(0, 8), &mut address)?;
    Ok(u64::from_le_bytes(address))
}

/// Checks that kernels can reach memory by address alone, after other memory has come and gone.
pub(super) fn check_addresses(gpu: &Gpu) -> Result<()> {
    const LEN: usize = 1 << 16;
    let word = Extent::contiguous(LEN - 8, 8);
    let [from, spare, to] = [(); 3].map(|()| Allocation::new(gpu, LEN));
    let (from, to) = (from?, to?);
    drop(spare?);
    let _later = Allocation::new(gpu, 2 * LEN)?;
    let (mut lane, other) = (gpu.lane()?, gpu.lane()?);
    from.write(&other.queue, word, b"pointers")?;
    to.fill(&other.queue, word, 0)?;
    for allocation in [&from, &to] {
        if matches!(&allocation.backing, Backing::Buffer(buffer) if address_of(gpu, buffer)? != allocation.address) {
            return Err(OpenClError::Unsupported("keep a buffer at one address".to_owned()));
        }
        lane.uses(allocation);
    }
    let [source, target] = [&from, &to].map(|allocation| allocation.address + word.offset as u64);
    let follow = Variant::new("follow", &[]).in_file("address");
    lane.launch(&follow, &[Argument::of(&source), Argument::of(&target)], Grid::covering(1, 1))?;
    lane.finish()?;
    let mut copied = [0; 8];
    to.read(&other.queue, word, &mut copied)?;
    if &copied == b"pointers" { Ok(()) } else { Err(OpenClError::Unsupported("reach memory by address".to_owned())) }
}
