//! A back end's own buffers, and waiting for its work.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t, ggml_backend_buffer_type_t, ggml_backend_dev_t};
use llama_paging_sys as sys;

use crate::error::{PagerError, Result};
use crate::layout::Extent;
use crate::memory::name_of;

/// Turns the result of one of the C++ side's calls into an error.
///
/// # Safety
/// `message` is null, or a string that is still valid.
unsafe fn check(message: *const c_char) -> Result<()> {
    // SAFETY: it is a valid string, since it is not null.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    message.map_or(Ok(()), |message| Err(PagerError::Device(message.to_string_lossy().into_owned())))
}

/// A device's buffer type.
#[derive(Clone, Copy)]
pub(super) struct BufferType(pub ggml_backend_buffer_type_t);

// SAFETY: a buffer type lasts as long as the process, and llama.cpp itself uses one from any thread.
unsafe impl Send for BufferType {}
// SAFETY: nothing writes to a buffer type.
unsafe impl Sync for BufferType {}

impl BufferType {
    pub fn device(self) -> ggml_backend_dev_t {
        // SAFETY: the buffer type is alive.
        unsafe { ggml::ggml_backend_buft_get_device(self.0) }
    }

    /// It has to come before [`BufferType::pause`] can know of any work.
    pub fn watch(self) -> Result<()> {
        // SAFETY: the device is alive.
        unsafe { check(sys::llama_paging_device_watch(self.device())) }
    }

    /// Waits for all that the device's back ends have begun, and lets them begin no more until the result is dropped.
    pub fn pause(self) -> Result<Pause> {
        // SAFETY: the device is alive, and dropping the pause resumes it on this thread, after a failure too.
        unsafe {
            let outcome = check(sys::llama_paging_device_pause(self.device()));
            let pause = Pause(self, PhantomData);
            outcome.map(|()| pause)
        }
    }

    /// Waits for all that the device's back ends have begun.
    pub fn drain(self) -> Result<()> {
        // SAFETY: the device is alive.
        if unsafe { sys::llama_paging_device_is_busy(self.device()) } { self.pause().map(drop) } else { Ok(()) }
    }

    pub fn allocate(self, len: usize) -> Result<StockBuffer> {
        let mut raw = ptr::null_mut();
        // SAFETY: the buffer type is alive, and `raw` outlives the call.
        unsafe { check(sys::llama_paging_buffer_alloc(self.0, len, &raw mut raw)) }?;
        self.own(raw, len, "has no room")
    }

    /// A tiny buffer, which lends its functions and its context to buffers that have no memory.
    pub fn stand_in(self) -> Result<StockBuffer> {
        self.allocate(256)
    }

    /// A buffer over host memory.
    ///
    /// # Safety
    /// The bytes are whole pages, which stay mapped until the buffer is dropped.
    pub unsafe fn import(self, start: *mut u8, len: usize) -> Result<StockBuffer> {
        let mut raw = ptr::null_mut();
        // SAFETY: the device is alive, and the memory outlives the buffer.
        unsafe { check(sys::llama_paging_buffer_import(self.device(), start.cast(), len, &raw mut raw)) }?;
        self.own(raw, len, "does not import host memory")
    }

    fn own(self, raw: ggml_backend_buffer_t, len: usize, refusal: &str) -> Result<StockBuffer> {
        let refused = || PagerError::OutOfMemory { bytes: len as u64, cause: format!("{} {refusal}", name_of(self.0)) };
        (!raw.is_null()).then(|| StockBuffer { raw, len, buffer_type: self }).ok_or_else(refused)
    }
}

/// It is not `Send`, since the thread that paused a device has to resume it.
pub(super) struct Pause(BufferType, PhantomData<*mut ()>);

impl Drop for Pause {
    fn drop(&mut self) {
        // SAFETY: this thread has paused the device.
        unsafe { sys::llama_paging_device_resume(self.0.device()) };
    }
}

/// A buffer as the back end made it. Each transfer is complete when it returns.
pub(super) struct StockBuffer {
    raw: ggml_backend_buffer_t,
    pub len: usize,
    pub buffer_type: BufferType,
}

// SAFETY: a buffer belongs to no thread.
unsafe impl Send for StockBuffer {}
// SAFETY: back ends lock what their buffers' transfers share.
unsafe impl Sync for StockBuffer {}

impl StockBuffer {
    pub fn parts(&self) -> &sys::ggml_backend_buffer {
        // SAFETY: the buffer is alive, and nothing changes these fields.
        unsafe { &*self.raw.cast() }
    }

    pub fn base(&self) -> usize {
        // SAFETY: the buffer is alive.
        unsafe { ggml::ggml_backend_buffer_get_base(self.raw) }.expose_provenance()
    }

    /// `extent` as the C++ side takes it, for `bytes` of host memory.
    fn strips(&self, extent: Extent, bytes: usize) -> sys::llama_paging_strips {
        assert!(extent.end() <= self.len && extent.bytes() == bytes);
        sys::llama_paging_strips { offset: extent.offset, len: extent.len, count: extent.strips, stride: extent.stride }
    }

    pub fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        // SAFETY: `strips` has checked the extent against the buffer and the data.
        unsafe { check(sys::llama_paging_buffer_write(self.raw, self.strips(extent, data.len()), data.as_ptr())) }
    }

    pub fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        // SAFETY: `strips` has checked the extent against the buffer and `out`.
        unsafe { check(sys::llama_paging_buffer_read(self.raw, self.strips(extent, out.len()), out.as_mut_ptr())) }
    }

    pub fn zero(&self, bytes: Range<usize>) -> Result<()> {
        assert!(bytes.end <= self.len);
        // SAFETY: the bytes are within the buffer.
        unsafe { check(sys::llama_paging_buffer_zero(self.raw, bytes.start, bytes.len())) }
    }

    /// Copies as much from the start of `other` as both have room for.
    pub fn copy_from(&self, other: &Self) -> Result<()> {
        // SAFETY: both buffers are at least that long.
        unsafe { check(sys::llama_paging_buffer_copy(other.raw, self.raw, self.len.min(other.len))) }
    }
}

impl Drop for StockBuffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and its owner has waited for the work that used it.
        if let Err(error) = unsafe { check(sys::llama_paging_buffer_free(self.raw)) } {
            tracing::error!(%error, "cannot free a device's buffer");
        }
    }
}
