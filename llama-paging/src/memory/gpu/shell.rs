//! ggml buffers that own no memory, and that a back end takes for its own.
//!
//! CUDA and Metal know their buffers by the functions in them, so a shell has those of a stock buffer, all but the one
//! that gives its base. ggml passes that function only the buffer, so bases are kept in a table by address.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Release};

use arc_swap::ArcSwapOption;
use llama_cpp_sys_2::ggml_backend_buffer_t;
use llama_paging_sys as sys;

use super::scratch::GpuScratch;
use super::stock::StockBuffer;
use crate::error::Result;
use crate::memory::Scratch;
use crate::os::Process;

#[derive(Clone)]
struct Entry {
    base: usize,
    scratch: Option<Arc<GpuScratch>>,
    owner: Process,
}

/// It has no lock, which a forked child could find taken.
static SHELLS: ArcSwapOption<BTreeMap<usize, Entry>> = ArcSwapOption::const_empty();

fn update(change: impl Fn(&mut BTreeMap<usize, Entry>)) {
    SHELLS.rcu(|old| {
        let mut new = old.as_deref().cloned().unwrap_or_default();
        change(&mut new);
        Some(Arc::new(new))
    });
}

fn find<T>(buffer: ggml_backend_buffer_t, read: impl FnOnce(&Entry) -> T) -> Option<T> {
    SHELLS.load().as_ref()?.get(&buffer.addr()).map(read)
}

/// A shell of `len` bytes at `base`. It is freed with `ggml_backend_buffer_free`, or else [`buffer_freed`] comes first.
pub(super) fn new(stand_in: &StockBuffer, base: usize, len: usize) -> ggml_backend_buffer_t {
    extern "C" fn get_base(buffer: ggml_backend_buffer_t) -> *mut c_void {
        ptr::with_exposed_provenance_mut(find(buffer, |entry| entry.base).unwrap_or(0))
    }
    let stock = stand_in.parts();
    // CUDA's `init_tensor` zeroes the padding after a tensor, which a restore does instead.
    let functions = sys::ggml_backend_buffer_i { get_base: Some(get_base), init_tensor: None, ..stock.iface };
    // SAFETY: this only fills in a new struct.
    let buffer = unsafe { sys::ggml_backend_buffer_init(stand_in.buffer_type.0, functions, stock.context, len) };
    update(|shells| _ = shells.insert(buffer.addr(), Entry { base, scratch: None, owner: Process::current() }));
    buffer
}

/// Has the back end find `behind` when it next looks at the shell.
///
/// # Safety
/// The shell is alive, and no back end is still using a buffer that goes once it is no longer behind it.
pub(super) unsafe fn put_behind(shell: ggml_backend_buffer_t, behind: &StockBuffer) {
    // SAFETY: the shell is alive, and only this function writes the field.
    let context = unsafe { AtomicPtr::from_ptr(&raw mut (*shell.cast::<sys::ggml_backend_buffer>()).context) };
    context.store(behind.parts().context, Release);
}

/// Makes a shell a compute buffer. `make` is given its base.
pub(super) fn set_scratch(shell: ggml_backend_buffer_t, make: impl FnOnce(usize) -> GpuScratch) {
    let scratch = find(shell, |entry| entry.base).map(|base| Arc::new(make(base)));
    update(|shells| _ = shells.entry(shell.addr()).and_modify(|entry| entry.scratch = scratch.clone()));
}

/// `None` unless the buffer is a compute buffer that the pager allocated.
pub(crate) fn scratch_of(buffer: ggml_backend_buffer_t) -> Option<Arc<dyn Scratch>> {
    Some(find(buffer, |entry| entry.scratch.clone())??)
}

/// Gives such a buffer all of its memory for good. Returns whether it had to.
pub(crate) fn keep_scratch(buffer: ggml_backend_buffer_t) -> Result<bool> {
    find(buffer, |entry| entry.scratch.clone()).flatten().map_or(Ok(false), |scratch| scratch.keep())
}

/// Keeps the back end from freeing what is behind a shell.
///
/// # Safety
/// The buffer, which may be any of ggml's, is alive and about to be freed.
pub(crate) unsafe fn buffer_freed(buffer: ggml_backend_buffer_t) {
    let Some(entry) = find(buffer, Entry::clone) else { return };
    // SAFETY: the buffer is alive, and nothing uses it any more.
    unsafe { (*buffer.cast::<sys::ggml_backend_buffer>()).iface.free_buffer = None };
    update(|shells| _ = shells.remove(&buffer.addr()));
    // A forked child must not call its parent's driver.
    if entry.owner.is_ancestor() {
        std::mem::forget(entry);
    }
}
