//! A safe view of a ggml graph, or of a piece of one.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use llama_cpp_sys_2::*;

use super::Node;

#[derive(Clone, Copy)]
pub(in crate::opencl) struct Graph<'a> {
    raw: *mut ggml_cgraph,
    len: usize,
    nodes: PhantomData<Node<'a>>,
}

impl<'a> Graph<'a> {
    /// # Safety
    ///
    /// The graph and its tensors last unchanged for `'a`.
    pub(super) unsafe fn new(raw: *mut ggml_cgraph) -> Self {
        // SAFETY: the graph is alive for `'a`.
        Self { raw, len: unsafe { ggml_graph_n_nodes(raw) } as usize, nodes: PhantomData }
    }

    pub fn node(self, index: usize) -> Option<Node<'a>> {
        // SAFETY: the index is in range, and the graph's tensors last for `'a`.
        (index < self.len).then(|| unsafe { Node::new(ggml_graph_node(self.raw, index as c_int)) }).flatten()
    }

    /// Whether all of a few nodes are to be computed, and only the last is needed by the rest of the whole graph.
    pub fn needs_only_last(self, nodes: RangeInclusive<usize>) -> bool {
        const MOST: usize = 8;
        let (mut indices, mut operations, mut count) = ([0; MOST], [GGML_OP_NONE; MOST], 0);
        for index in nodes.clone() {
            let Some(node) = self.node(index).filter(|_| count < MOST) else { return false };
            (indices[count], operations[count]) = (index as c_int, node.op);
            count += 1;
        }
        // SAFETY: both arrays have `count` entries, and each index is that of a node.
        unsafe {
            llama_paging_sys::llama_paging_can_fuse(self.raw, indices.as_ptr(), operations.as_ptr(), count as c_int)
        }
    }
}
