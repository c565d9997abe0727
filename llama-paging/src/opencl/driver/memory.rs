//! The three kinds of memory that a driver hands out.

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;

use cl3::ext::*;

use super::{Context, Handle, Queue};
use crate::opencl::error::{OpenClError, Result};
use crate::os::{Pages, io_alignment};

/// A plain buffer.
pub(in crate::opencl) struct Buffer(pub(super) Handle);

impl Buffer {
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        create!(clCreateBuffer(context.handle.0, CL_MEM_READ_WRITE, len, ptr::null_mut())).map(Self)
    }

    /// A buffer and its address, which the driver keeps. Needs [`Facts::buffer_addresses`](super::Facts).
    pub fn at_fixed_address(context: &Context, len: usize) -> Result<(Self, u64)> {
        let properties = [CL_MEM_DEVICE_PRIVATE_ADDRESS_EXT, CL_TRUE.into(), 0];
        let (properties, flags, none) = (properties.as_ptr(), CL_MEM_READ_WRITE, ptr::null_mut());
        let buffer = Self(create!(clCreateBufferWithProperties(context.handle.0, properties, flags, len, none))?);
        let mut address = 0u64;
        let answer = (&raw mut address).cast();
        check!(clGetMemObjectInfo(buffer.0.0, CL_MEM_DEVICE_ADDRESS_EXT, size_of::<u64>(), answer, none.cast()))?;
        Ok((buffer, address))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        call!(clReleaseMemObject(self.0.0));
    }
}

/// Fine-grained shared virtual memory: the CPU and the device use the same addresses at any time.
pub(in crate::opencl) struct Shared {
    context: Arc<Context>,
    raw: Handle,
    len: usize,
    from_heap: bool,
}

impl Shared {
    /// `from_heap` says that the driver takes it from `malloc`, as those for CPUs do.
    pub fn new(context: &Arc<Context>, len: usize, from_heap: bool) -> Result<Self> {
        let flags = CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER;
        // A driver may refuse any alignment above that of its largest type, so there is a page to spare.
        match call!(clSVMAlloc(context.handle.0, flags, len + io_alignment(), 0)) {
            Some(raw) if !raw.is_null() => Ok(Self { context: context.clone(), raw: Handle(raw), len, from_heap }),
            _ => Err(OpenClError::Call { call: "clSVMAlloc", code: CL_MEM_OBJECT_ALLOCATION_FAILURE }),
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.raw.0.map_addr(|address| address.next_multiple_of(io_alignment())).cast()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.from_heap {
            // SAFETY: the whole pages inside this allocation are ours, and nothing reads them again.
            // `free` alone would keep them in the process.
            unsafe { Pages::within(self.start(), self.len).abandon() };
        }
        call!(clSVMFree(self.context.handle.0, self.raw.0));
    }
}

/// Host memory that the device can transfer from at the bus's full speed.
pub(in crate::opencl) struct Pinned {
    queue: Arc<Queue>,
    buffer: Buffer,
    mapped: Handle,
    len: usize,
}

impl Pinned {
    pub fn new(context: &Context, queue: &Arc<Queue>, len: usize) -> Result<Self> {
        let (flags, access, size) =
            (CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, CL_MAP_READ | CL_MAP_WRITE, len + io_alignment());
        let buffer = Buffer(create!(clCreateBuffer(context.handle.0, flags, size, ptr::null_mut()))?);
        let (no_events, no_event) = (ptr::null(), ptr::null_mut());
        let mapped =
            create!(clEnqueueMapBuffer(queue.0.0, buffer.0.0, CL_TRUE, access, 0, size, 0, no_events, no_event))?;
        Ok(Self { queue: queue.clone(), buffer, mapped, len })
    }

    fn start(&self) -> *mut u8 {
        self.mapped.0.map_addr(|address| address.next_multiple_of(io_alignment())).cast()
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping covers `len` bytes from `start`, and lasts until the drop.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        call!(clEnqueueUnmapMemObject(self.queue.0.0, self.buffer.0.0, self.mapped.0, 0, ptr::null(), ptr::null_mut()));
        call!(clFinish(self.queue.0.0));
    }
}
