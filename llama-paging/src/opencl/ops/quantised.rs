//! Rows on their way into a cache of one of llama.cpp's quantised types, and out of it for a context shift.

use llama_cpp_sys_2::*;

use super::operand::{Operand, arguments};
use crate::opencl::driver::Grid;
use crate::opencl::error::Result;
use crate::opencl::ggml::Node;
use crate::opencl::lane::Lane;
use crate::opencl::programs::Variant;
use crate::opencl::tuning::MIN_GROUP;

/// Elements that share a step.
const GROUP: usize = 32;

fn is_quantised(node: Node) -> bool {
    matches!(node.type_, GGML_TYPE_Q8_0 | GGML_TYPE_Q4_0)
        && node.has_dense_rows()
        && node.shape()[0].is_multiple_of(GROUP)
}

pub(super) struct Conversion<'a> {
    from: Node<'a>,
    indices: Option<Node<'a>>,
    out: Node<'a>,
}

impl<'a> Conversion<'a> {
    pub fn of(out: Node<'a>) -> Option<Self> {
        let from = out.source(0)?;
        let indices = match out.op {
            GGML_OP_SET_ROWS => out.source(1),
            GGML_OP_CPY if from.ne == out.ne => None,
            _ => return None,
        };
        let writes = from.has_float_rows() && is_quantised(out);
        let reads = is_quantised(from) && out.is_float_or_half() && indices.is_none();
        (writes || reads).then_some(Self { from, indices, out })
    }

    pub fn run(self, lane: &mut Lane) -> Result<()> {
        let (from, out) = (Operand::new(lane, self.from)?, Operand::new(lane, self.out)?);
        let elements = self.from.shape()[0] * self.from.rows();
        if is_quantised(self.from) {
            let kernel = Variant::new("dequantise", &[("TYPE", self.from.type_ as usize)]);
            return lane.launch(&kernel, arguments![from, out], Grid::covering(elements / 8, MIN_GROUP));
        }
        let (kernel, indices) =
            (Variant::new("quantise", &[("TYPE", self.out.type_ as usize)]), Operand::new(lane, self.indices)?);
        lane.launch(&kernel, arguments![from, indices, out], Grid::covering(elements / GROUP, MIN_GROUP))
    }
}
