//! Block-wise flash attention on the CPU.
//!
//! Each tile of keys and values is read once for all the queries and heads that share it. The work is cut into jobs
//! by its shape alone and their results are merged in a fixed order, so the output is the same bits however many
//! threads run and whichever takes which job.

mod narrow;
mod node;
mod problem;
mod schedule;
mod softmax;
#[cfg(test)]
mod tests;
mod wide;

use llama_cpp_sys_2::ggml_tensor;

use crate::simd::Backend;
use schedule::Schedule;

/// One of the threads that compute a node together.
pub(crate) struct Thread<'a> {
    pub index: usize,
    pub count: usize,
    /// The work buffer that all threads share.
    pub work: *mut u8,
    pub work_size: usize,
    /// Waits for all threads.
    pub barrier: &'a dyn Fn(),
}

/// The bytes of work buffer that [`compute`] needs for a `FLASH_ATTN_EXT` node, or `None` if it leaves it to ggml.
///
/// # Safety
///
/// `node` and its sources are valid tensors. Their data is not read.
pub(crate) unsafe fn work_size(node: *const ggml_tensor, threads: usize) -> Option<usize> {
    simd_backend()?;
    // SAFETY: the caller's promise.
    Some(Schedule::new(unsafe { node::problem(node) }?).work_size(threads))
}

/// Does this thread's share of a `FLASH_ATTN_EXT` node. Returns false, on every thread, if it leaves it to ggml.
///
/// # Safety
///
/// `node` and its sources are valid tensors in host memory. All `thread.count` threads call this with the same node
/// and work buffer, and nothing else uses the buffer or the node's data until all have returned.
pub(crate) unsafe fn compute(node: *mut ggml_tensor, thread: &Thread) -> bool {
    // SAFETY: the caller's promise.
    let Some((backend, problem)) = simd_backend().zip(unsafe { node::problem(node) }) else { return false };
    let schedule = Schedule::new(problem);
    // ggml sized the buffer by `work_size`, but what `run` relies on is checked here.
    let fits = schedule.work_size(thread.count) <= thread.work_size;
    if fits {
        // SAFETY: the caller's promise, and the buffer is large enough.
        unsafe { schedule.run(backend, thread) };
    }
    fits
}

/// Without SIMD, ggml's kernel is the faster.
fn simd_backend() -> Option<Backend> {
    Some(Backend::best()).filter(|backend| !matches!(backend, Backend::Scalar))
}
