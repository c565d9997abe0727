//! In-order command queues.

use std::ptr::{null, null_mut};
use std::time::Duration;

use cl3::ext::*;

use super::{Buffer, Context, Handle, Kernel};
use crate::layout::Extent;
use crate::opencl::error::Result;

/// The work-groups of a launch. A group's items all lie along the first dimension.
#[derive(Clone, Copy)]
pub(in crate::opencl) struct Grid {
    pub groups: [usize; 3],
    pub items: usize,
}

impl Grid {
    /// Enough groups of `items` for `total` items.
    pub fn covering(total: usize, items: usize) -> Self {
        Self { groups: [total.div_ceil(items), 1, 1], items }
    }
}

pub(in crate::opencl) struct Queue(pub(super) Handle);

impl Queue {
    pub fn new(context: &Context, timed: bool) -> Result<Self> {
        let properties = if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        create!(clCreateCommandQueue(context.handle.0, context.device.0, properties)).map(Self)
    }

    pub fn finish(&self) -> Result<()> {
        check!(clFinish(self.0.0))
    }

    /// Queues a kernel with the arguments that it has now. It has no event, which would cost time.
    pub fn launch(&self, kernel: &Kernel, grid: Grid) -> Result<()> {
        self.enqueue(kernel, grid, null_mut())
    }

    /// Queues a kernel on a timed queue.
    pub fn launch_timed(&self, kernel: &Kernel, grid: Grid) -> Result<Timer> {
        let mut event = null_mut();
        self.enqueue(kernel, grid, &raw mut event).map(|()| Timer(Handle(event)))
    }

    fn enqueue(&self, kernel: &Kernel, Grid { groups, items }: Grid, event: *mut cl_event) -> Result<()> {
        let (global, local) = ([groups[0] * items, groups[1], groups[2]], [items, 1, 1]);
        let (global, local) = (global.as_ptr(), local.as_ptr());
        check!(clEnqueueNDRangeKernel(self.0.0, kernel.handle.0, 3, null(), global, local, 0, null(), event))
    }

    pub fn read(&self, buffer: &Buffer, from: Extent, out: &mut [u8]) -> Result<()> {
        assert_eq!(from.bytes(), out.len());
        let (queue, buffer, to) = (self.0.0, buffer.0.0, out.as_mut_ptr().cast());
        if from.strips == 1 {
            return check!(clEnqueueReadBuffer(
                queue,
                buffer,
                CL_TRUE,
                from.offset,
                from.len,
                to,
                0,
                null(),
                null_mut()
            ));
        }
        let [origin, zero, region] = &rectangle(from);
        let (origin, zero, region, none) = (origin.as_ptr(), zero.as_ptr(), region.as_ptr(), null_mut());
        let Extent { len, stride, .. } = from;
        check!(clEnqueueReadBufferRect(
            queue,
            buffer,
            CL_TRUE,
            origin,
            zero,
            region,
            stride,
            0,
            len,
            0,
            to,
            0,
            null(),
            none
        ))
    }

    /// Returns when the bytes are on the device: a blocking write promises only that `data` is free again.
    pub fn write(&self, buffer: &Buffer, to: Extent, data: &[u8]) -> Result<()> {
        assert_eq!(to.bytes(), data.len());
        let (queue, buffer, from, none) = (self.0.0, buffer.0.0, data.as_ptr().cast(), null_mut());
        let Extent { offset, len, stride, .. } = to;
        let queued = if to.strips == 1 {
            check!(clEnqueueWriteBuffer(queue, buffer, CL_FALSE, offset, len, from, 0, null(), none))
        } else {
            let [origin, zero, region] = &rectangle(to);
            let (at, zero, size) = (origin.as_ptr(), zero.as_ptr(), region.as_ptr());
            check!(clEnqueueWriteBufferRect(
                queue,
                buffer,
                CL_FALSE,
                at,
                zero,
                size,
                stride,
                0,
                len,
                0,
                from,
                0,
                null(),
                none
            ))
        };
        queued.and(self.finish())
    }

    pub fn fill(&self, buffer: &Buffer, offset: usize, len: usize, value: u8) -> Result<()> {
        let (pattern, width) = ([value; 16], if (offset | len).is_multiple_of(16) { 16 } else { 1 });
        let start = pattern.as_ptr().cast();
        check!(clEnqueueFillBuffer(self.0.0, buffer.0.0, start, width, offset, len, 0, null(), null_mut()))?;
        self.finish()
    }

    /// Copies the first `len` bytes.
    pub fn copy(&self, from: &Buffer, to: &Buffer, len: usize) -> Result<()> {
        check!(clEnqueueCopyBuffer(self.0.0, from.0.0, to.0.0, 0, 0, len, 0, null(), null_mut()))?;
        self.finish()
    }
}

/// The origin in the buffer, the origin on the host and the size of a transfer of strips.
fn rectangle(extent: Extent) -> [[usize; 3]; 3] {
    [[extent.offset % extent.stride, extent.offset / extent.stride, 0], [0; 3], [extent.len, extent.strips, 1]]
}

impl Drop for Queue {
    fn drop(&mut self) {
        call!(clReleaseCommandQueue(self.0.0));
    }
}

/// The event of a timed launch.
pub(in crate::opencl) struct Timer(Handle);

impl Timer {
    /// How long the kernel ran, by the device's clock. Its queue must have finished.
    pub fn elapsed(&self) -> Duration {
        let clock = |name| cl3::event::get_event_profiling_info(self.0.0, name).map_or(0, u64::from);
        Duration::from_nanos(clock(CL_PROFILING_COMMAND_END).saturating_sub(clock(CL_PROFILING_COMMAND_START)))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        call!(clReleaseEvent(self.0.0));
    }
}
