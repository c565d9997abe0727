//! The FFI border: answers the hooks in the patched llama.cpp, in terms that the engine knows.
//!
//! `llama-paging-sys/hooks/llama-paging.h` says when each hook is called. llama.cpp keeps every
//! pointer that it passes valid for the call, which is what the `unsafe` here relies on.

mod buffers;
mod graph;
mod identity;
mod kv;
mod sequence;
mod tensor;
mod transfer;
mod weights;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::{ptr, slice};

use llama_cpp_sys_2::{ggml_backend_buffer_t, ggml_backend_buffer_type_t, ggml_tensor, llama_context};
use llama_paging_sys as sys;

pub(crate) use buffers::PagedBuffer;
use graph::GraphPass;
pub(crate) use kv::KvTensor;
pub(crate) use sequence::{Sequence, Stream};
use tensor::Tensor;

use crate::attention;
use crate::error::{PagerError, Result, catch_panic};
use crate::residency::Engine;

/// The decode or encode that a thread is in.
#[derive(Clone, Copy, Default)]
struct Call {
    context: usize,
    block_attention: bool,
    updating: bool,
}

thread_local! {
    static CALL: Cell<Call> = Cell::default();
    static FAILURES: Cell<u64> = const { Cell::new(0) };
    static LAST_ERROR: RefCell<Option<PagerError>> = const { RefCell::new(None) };
}

/// The last of a node's parameters, which flash attention does not use. Planning marks a node
/// there, so that all the threads that later compute it agree on the kernel.
const KERNEL_MARK: usize = 15;

pub(crate) fn install() -> Result<()> {
    // SAFETY: the table is static, and the check gives a static string or null.
    unsafe {
        sys::llama_paging_install(&HOOKS);
        match sys::llama_paging_missing_patch() {
            file if file.is_null() => Ok(()),
            file => Err(PagerError::PatchMissing(CStr::from_ptr(file).to_string_lossy().into_owned())),
        }
    }
}

pub(crate) fn take_error() -> Option<PagerError> {
    LAST_ERROR.take()
}

/// Runs a hook's work. An error or a panic is counted, kept for [`take_error`], and gives `on_failure`.
fn guard<T>(on_failure: T, work: impl FnOnce() -> Result<T>) -> T {
    catch_panic(work).unwrap_or_else(|error| {
        FAILURES.set(FAILURES.get() + 1);
        // A hook can run while a thread's locals are being destroyed.
        let _ = LAST_ERROR.try_with(|last| last.replace(Some(error)));
        on_failure
    })
}

/// [`guard`] for a hook that returns nothing.
fn notify(work: impl FnOnce(&'static std::sync::Arc<Engine>)) {
    guard((), || {
        work(Engine::global());
        Ok(())
    });
}

/// # Safety
/// `start` points at `len` values, or `len` is zero.
unsafe fn items<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// Defines the table, and an `extern "C"` function for each of its members.
macro_rules! hooks {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        static HOOKS: sys::llama_paging_hooks = sys::llama_paging_hooks {
            $($name: {
                #[allow(unsafe_op_in_unsafe_fn)]
                unsafe extern "C" fn hook($($argument: $type),*) $(-> $result)? $body
                Some(hook)
            }),*
        };
    };
}

hooks! {
    fn enabled() -> bool {
        guard(false, || Ok(Engine::global().settings().is_some()))
    }

    fn failures() -> u64 {
        FAILURES.get()
    }

    fn cache_unusable() {
        guard((), || Err(PagerError::CacheUnusable));
    }

    fn alloc_weights(
        model: *const c_void,
        buffer_type: ggml_backend_buffer_type_t,
        weights: *const sys::llama_paging_weight,
        len: usize
    ) -> ggml_backend_buffer_t {
        guard(ptr::null_mut(), || weights::allocate(model.addr(), buffer_type, items(weights, len)))
    }

    fn alloc_kv(
        cache: *const c_void,
        buffer_type: ggml_backend_buffer_type_t,
        tensors: *const sys::llama_paging_kv,
        len: usize
    ) -> ggml_backend_buffer_t {
        guard(ptr::null_mut(), || kv::allocate(cache.addr(), buffer_type, items(tensors, len)))
    }

    fn model_loaded() {
        notify(|engine| engine.model_loaded());
    }

    fn unpaged(owner: *const c_void, buffer_type: ggml_backend_buffer_type_t, bytes: usize, why: sys::llama_paging_unpaged) {
        notify(|engine| engine.note_unpaged(owner.addr(), buffers::describe_unpaged(buffer_type, bytes, why)));
    }

    fn buffer_freed(buffer: ggml_backend_buffer_t) {
        notify(|engine| {
            engine.forget(buffer.addr());
            buffers::unregister(buffer);
        });
    }

    fn context_freed(context: *const llama_context) {
        notify(|engine| engine.forget(context.addr()));
    }

    fn buffer_clear(buffer: ggml_backend_buffer_t, value: u8) -> bool {
        guard(true, || transfer::clear(buffer, value))
    }

    fn tensor_get(tensor: *const ggml_tensor, data: *mut c_void, offset: usize, len: usize) -> bool {
        guard(true, || transfer::get(Tensor::new(tensor), offset, data.cast(), len))
    }

    fn tensor_set(tensor: *mut ggml_tensor, data: *const c_void, offset: usize, len: usize) -> bool {
        guard(true, || transfer::set(Tensor::new(tensor), offset, items(data.cast(), len)))
    }

    fn tensor_memset(tensor: *mut ggml_tensor, value: u8, offset: usize, len: usize) -> bool {
        guard(true, || transfer::fill(Tensor::new(tensor), offset..offset + len, value))
    }

    fn tensor_copy(source: *const ggml_tensor, target: *mut ggml_tensor) -> bool {
        guard(true, || transfer::copy(Tensor::new(source), Tensor::new(target)))
    }

    fn pass_begin(splits: *const sys::llama_paging_split, len: usize) -> *mut c_void {
        let pass = guard(None, || GraphPass::begin(items(splits, len), CALL.get()));
        pass.map_or(ptr::null_mut(), |pass| Box::into_raw(Box::new(pass)).cast())
    }

    fn pass_acquire(pass: *mut c_void, first: usize, limit: usize, pinned: *mut bool) -> usize {
        let end;
        (end, *pinned) = guard((first, false), || (*pass.cast::<GraphPass>()).acquire(first, limit));
        end
    }

    fn crowded() -> bool {
        guard(false, || Ok(Engine::global().is_crowded()))
    }

    fn pass_release(pass: *mut c_void) {
        notify(|_| (*pass.cast::<GraphPass>()).release());
    }

    fn pass_end(pass: *mut c_void) {
        notify(|_| drop(Box::from_raw(pass.cast::<GraphPass>())));
    }

    fn compute_begin(context: *mut llama_context) {
        notify(|engine| {
            let threads = llama_cpp_sys_2::llama_n_threads_batch(context).max(1) as usize;
            let block_attention = engine.compute_begin(context.addr(), threads);
            CALL.set(Call { context: context.addr(), block_attention, updating: false });
        });
    }

    fn compute_end(context: *const llama_context) {
        CALL.take();
        notify(|engine| engine.compute_end(context.addr()));
    }

    fn updating(updating: bool) {
        CALL.set(Call { updating, ..CALL.get() });
    }

    fn restore_expected() -> bool {
        guard(true, || Ok(Engine::global().restore_expected()))
    }

    fn restore_sequence(context: *mut llama_context, sequence: i32) {
        guard((), || sequence::restore(context, sequence));
    }

    fn cells(cache: *const c_void, used: *const u16, len: usize) {
        notify(|engine| {
            let of_cache = buffers::all().into_iter().filter(|buffer| buffer.owner == cache.addr());
            of_cache.for_each(|buffer| engine.set_cells(buffer.region.id, items(used, len)));
        });
    }

    fn attention_work_size(node: *const ggml_tensor, threads: usize, size: *mut usize) -> bool {
        let ours = guard(None, || Ok(CALL.get().block_attention.then(|| attention::work_size(node, threads)).flatten()));
        (*node.cast_mut()).op_params[KERNEL_MARK] = ours.is_some().into();
        ours.inspect(|&ours| *size = ours).is_some()
    }

    fn attention(node: *mut ggml_tensor, thread: *const sys::llama_paging_thread) -> bool {
        (*node).op_params[KERNEL_MARK] != 0 && {
            let sys::llama_paging_thread { index, count, work, work_size, .. } = *thread;
            let barrier = &|| sys::llama_paging_barrier(thread);
            guard(true, || Ok(attention::compute(node, &attention::Thread { index, count, work: work.cast(), work_size, barrier })))
        }
    }
}
