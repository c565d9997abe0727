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
mod tile;
mod wide;

use std::cell::Cell;

use llama_cpp_sys_2::ggml_tensor;

use crate::error::{PagerError, Result, catch_panic};
use crate::simd::Backend;
use schedule::Schedule;
pub(crate) use tile::CompactBlocks;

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
    // SAFETY: the node and its sources are valid tensors.
    Some(Schedule::new(unsafe { node::problem(node) }?).work_size(threads))
}

impl CompactBlocks {
    /// Whether [`compute`] can find a view's elements in these blocks: each tile's cells are consecutive in one block,
    /// and each head's vectors are those of the block.
    pub(crate) fn suit(&self, view: &ggml_tensor) -> bool {
        let (start, vector) = (view.data.addr() - self.plain.addr(), size_of::<crate::simd::Halves>());
        let [len, heads] = [view.ne[0] as usize * 2, view.ne[2] as usize];
        view.nb[1] == self.cell_bytes
            && (view.ne[3] == 1 || view.nb[3].is_multiple_of(problem::TILE * self.cell_bytes))
            && start.is_multiple_of(vector)
            && (heads == 1 || view.nb[2].is_multiple_of(vector))
            && start % (problem::TILE * self.cell_bytes) + (heads - 1) * view.nb[2] + len <= self.cell_bytes
    }
}

/// Does this thread's share of a `FLASH_ATTN_EXT` node. Returns false, on every thread, if it leaves it to ggml.
/// A panic becomes an error, and the other threads still finish.
///
/// # Safety
///
/// `node` and its sources are valid tensors in host memory. All `thread.count` threads call this with the same node
/// and work buffer, and nothing else uses the buffer or the node's data until all have returned.
/// `compact` describes the keys and the values, and [suits](CompactBlocks::suit) them.
pub(crate) unsafe fn compute(
    node: *mut ggml_tensor,
    compact: [Option<CompactBlocks>; 2],
    thread: &Thread,
) -> Result<bool> {
    // SAFETY: the node and its sources are valid tensors.
    let Some((backend, mut problem)) = simd_backend().zip(unsafe { node::problem(node) }) else { return Ok(false) };
    [problem.k.compact, problem.v.compact] = compact;
    let schedule = Schedule::new(problem);
    // ggml sized the buffer by `work_size`, but what `run` relies on is checked here.
    if schedule.work_size(thread.count) > thread.work_size {
        return Err(PagerError::Internal("attention has too small a work buffer".into()));
    }
    let passed = Cell::new(0);
    let barrier = &|| {
        (thread.barrier)();
        passed.set(passed.get() + 1);
    };
    let outcome = catch_panic(|| {
        // SAFETY: all threads are here with the same node, and the buffer is large enough.
        unsafe { schedule.run(backend, &Thread { barrier, ..*thread }) };
        Ok(true)
    });
    (passed.get()..schedule.barriers()).for_each(|_| barrier());
    outcome
}

/// Without SIMD, ggml's kernel is the faster.
fn simd_backend() -> Option<Backend> {
    Some(Backend::best()).filter(|backend| !matches!(backend, Backend::Scalar))
}
