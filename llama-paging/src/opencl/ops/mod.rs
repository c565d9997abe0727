//! Turns a graph into kernel launches.
//!
//! Some kernels do the work of several nodes. The pager may cut a graph anywhere, so a fused kernel
//! gives the very bits of the separate ones, and fusing is only ever a matter of speed.

mod attention;
mod elementwise;
mod mul_mat;
mod operand;
mod quantised;
mod routing;
mod rows;

use llama_cpp_sys_2::*;

use super::error::{OpenClError, Result};
use super::ggml::{Graph, Node};
use super::gpu::Gpu;

/// Whether a kernel can compute `node`. ggml's scheduler gives the others to the CPU.
pub(super) fn supports(node: Node) -> bool {
    // Kernels count elements in 32 bits.
    let fits = node.ne.iter().product::<i64>() <= i64::from(u32::MAX);
    let has_kernel = match node.op {
        _ if node.is_view() => return true,
        GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID => mul_mat::Product::of(node).is_some(),
        GGML_OP_ARGSORT | GGML_OP_SUM_ROWS => routing::Scores::of(node).is_some(),
        GGML_OP_FLASH_ATTN_EXT => attention::Attention::of(node).is_some(),
        GGML_OP_RMS_NORM => rows::Norm::of(node).is_some(),
        GGML_OP_ROPE => rows::Rope::of(node).is_some(),
        GGML_OP_SOFT_MAX => rows::SoftMax::of(node).is_some(),
        _ => elementwise::Map::of(node).is_some() || quantised::Conversion::of(node).is_some(),
    };
    fits && has_kernel
}

/// Computes a graph, and waits for it.
pub(super) fn compute(gpu: &Gpu, graph: Graph) -> Result<()> {
    let (lane, mut index) = (&mut gpu.lane()?, 0);
    while let Some(node) = graph.node(index) {
        if node.is_view() || node.flags & GGML_TENSOR_FLAG_COMPUTE as i32 == 0 || node.ne.contains(&0) {
            index += 1;
            continue;
        }
        let ahead = Ahead { graph, first: index };
        let done = match node.op {
            GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID => mul_mat::Product::of(node).map(|product| product.run(lane, ahead)),
            GGML_OP_ARGSORT | GGML_OP_SUM_ROWS => routing::Scores::of(node).map(|scores| scores.run(lane).map(|()| 1)),
            GGML_OP_FLASH_ATTN_EXT => attention::Attention::of(node).map(|attention| attention.run(lane).map(|()| 1)),
            GGML_OP_RMS_NORM => rows::Norm::of(node).map(|norm| norm.run(lane, ahead)),
            GGML_OP_ROPE => rows::Rope::of(node).map(|rope| rope.run(lane, ahead, None)),
            GGML_OP_SOFT_MAX => rows::SoftMax::of(node).map(|soft_max| soft_max.run(lane).map(|()| 1)),
            _ => match quantised::Conversion::of(node) {
                Some(conversion) => Some(conversion.run(lane).map(|()| 1)),
                None => elementwise::Map::of(node).map(|map| map.run(lane).map(|()| 1)),
            },
        };
        index += done.unwrap_or_else(|| {
            Err(OpenClError::Unsupported(format!(
                "compute {}; its KV cache must be F16, F32, Q8_0 or Q4_0",
                node.describe()
            )))
        })?;
    }
    lane.finish()
}

/// The input of each matrix product, with the node that the product may be fused up to.
pub(super) fn inputs_to_keep<'a>(graph: Graph<'a>) -> impl Iterator<Item = (Node<'a>, Node<'a>)> {
    (1..).map_while(move |index| graph.node(index - 1).zip(graph.node(index))).filter_map(|(product, next)| {
        let fuses =
            matches!(product.op, GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID) && matches!(next.op, GGML_OP_ADD | GGML_OP_GLU);
        product.source(1).filter(|_| fuses).zip(Some(next))
    })
}

/// The nodes from the one in hand on.
#[derive(Clone, Copy)]
struct Ahead<'a> {
    graph: Graph<'a>,
    first: usize,
}

impl<'a> Ahead<'a> {
    /// The node `distance` further on, if its operation is `op`.
    fn at(self, distance: usize, op: ggml_op) -> Option<Node<'a>> {
        self.graph.node(self.first + distance).filter(|node| node.op == op)
    }

    /// Whether the results before the one `distance` further on need never be stored.
    fn can_skip_to(self, distance: usize) -> bool {
        self.graph.needs_only_last(self.first..=self.first + distance)
    }
}

/// The second operand of an addition or a multiplication of `result`, if it is F32 rows that a kernel can read
/// beside its own: as wide as `result`, and in each other dimension of its size or of size 1.
fn partner<'a>(node: Node<'a>, result: Node) -> Option<Node<'a>> {
    let (a, b) = node.source(0).zip(node.source(1))?;
    let other = Some(b).filter(|_| a == result).or(Some(a).filter(|_| b == result))?;
    let broadcasts =
        other.ne[0] == result.ne[0] && (1..4).all(|dim| other.ne[dim] == 1 || other.ne[dim] == result.ne[dim]);
    (other != result && broadcasts && node.ne == result.ne && other.has_float_rows() && node.has_float_rows())
        .then_some(other)
}

/// Whether a kernel that reads each element of `input` before it writes that of `out` may have both.
fn may_overwrite(out: Node, input: Node) -> bool {
    out.coincides(input) || !out.overlaps(input)
}
