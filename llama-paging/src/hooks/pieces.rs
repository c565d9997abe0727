//! The gate for the nodes that run on one of llama.cpp's own GPU back ends, which fuse operations and replay graphs.
//! They run uncut if the bounds can hold all that they need, and otherwise a layer at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2::{self as ggml, ggml_tensor};

use super::tensor::Tensor;
use super::weights::layer_of;
use crate::error::Result;
use crate::layout::Layer;
use crate::memory::Cuts;
use crate::residency::Pass;
use crate::restore::PagedRegion;

/// A split that uses a GPU's paged memory.
pub(super) struct GpuSplit {
    /// One for each node.
    pub steps: Range<usize>,
    pub nodes: Vec<*mut ggml_tensor>,
    /// One of the regions that it uses, which are all of a kind.
    pub region: Arc<PagedRegion>,
    /// The steps that touch another layer's units than the step before.
    pub layer_changes: Vec<usize>,
}

impl GpuSplit {
    /// The steps at which `steps` are cut if they cannot run together, and their end.
    fn cuts(&self, steps: Range<usize>) -> Vec<usize> {
        let nodes = &self.nodes[steps.start - self.steps.start..steps.end - self.steps.start];
        let mut seen = BTreeSet::new();
        // SAFETY: the scheduler keeps a split's nodes for as long as it runs.
        let (tensors, mut cuts) =
            unsafe { (nodes.iter().map(|&node| Tensor::new(node)), self.region.memory.forced_cuts(nodes)) };
        // No back end fuses the first product of a layer with what comes before it.
        let new_layers =
            tensors.enumerate().filter(|&(_, node)| layer_of_product(node).is_some_and(|layer| seen.insert(layer)));
        cuts.extend(new_layers.skip(1).map(|(index, _)| index));
        cuts.sort_unstable();
        cuts.into_iter().map(|index| steps.start + index).chain([steps.end]).collect()
    }
}

/// The layer of the weights that a node multiplies by, if it does.
fn layer_of_product(node: Tensor) -> Option<Layer> {
    let matrix = node.source(0).filter(|_| node.op == ggml::GGML_OP_MUL_MAT)?.root();
    matrix.is_weight().then(|| layer_of(&matrix.name(), false))
}

/// How one pass cuts the steps that it was last asked to run.
#[derive(Default)]
pub(super) struct Pieces {
    cuts: Vec<usize>,
}

impl Pieces {
    /// Waits until the first piece of `steps` can run, and returns its end.
    pub fn acquire(&mut self, pass: &mut Pass, split: &GpuSplit, steps: Range<usize>, is_shift: bool) -> Result<usize> {
        if self.cuts.last().is_none_or(|&end| end <= steps.start) {
            let may_cut = split.region.capabilities.cuts != Cuts::Nowhere;
            // A shift borrows memory for every block, and its layers have nothing to fuse.
            self.cuts = if is_shift {
                split.layer_changes.iter().copied().filter(|step| steps.contains(step)).chain([steps.end]).collect()
            } else if pass.acquire_together(steps.clone(), !may_cut)? {
                return Ok(steps.end);
            } else {
                split.cuts(steps.clone())
            };
        }
        let end = self.cuts[self.cuts.partition_point(|&cut| cut <= steps.start)];
        pass.acquire_together(steps.start..end, true).map(|_| end)
    }
}

/// Writes to KV whose nodes describe only the rows that have memory, until this is cleared or dropped.
/// A node's view is of the whole cache, and Vulkan may not be given a range beyond the end of a buffer.
#[derive(Default)]
pub(super) struct Clamps(Vec<(Tensor, i64)>);

impl Clamps {
    pub fn add(&mut self, node: Tensor, rows: usize) {
        if rows < node.dimension(1) {
            self.0.push((node, node.ne[1]));
            set_rows(node, rows as i64);
        }
    }

    pub fn clear(&mut self) {
        self.0.drain(..).for_each(|(node, rows)| set_rows(node, rows));
    }
}

impl Drop for Clamps {
    fn drop(&mut self) {
        self.clear();
    }
}

fn set_rows(node: Tensor, rows: i64) {
    // SAFETY: the node is a matrix of the graph that this thread runs, and no reference to it is live.
    let node = unsafe { &mut *node.as_ptr() };
    (node.ne[1], node.nb[2], node.nb[3]) = (rows, rows as usize * node.nb[1], rows as usize * node.nb[1]);
}
