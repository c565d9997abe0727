//! Matrix products.

use llama_cpp_sys_2::*;

use super::elementwise::Activation;
use super::operand::{Operand, arguments};
use super::{Ahead, may_overwrite, partner};
use crate::opencl::driver::Grid;
use crate::opencl::error::Result;
use crate::opencl::ggml::Node;
use crate::opencl::lane::Lane;
use crate::opencl::programs::Variant;
use crate::opencl::tuning::Style;

/// How many columns the kernel for few tokens takes at once.
const FEW: usize = 8;

/// Whether `weights8` in `kernels/weights.cl` can read a tensor's rows.
pub(super) fn is_readable(node: Node) -> bool {
    let alignment = match node.type_ {
        GGML_TYPE_F32 | GGML_TYPE_F16 | GGML_TYPE_BF16 | GGML_TYPE_Q4_K | GGML_TYPE_Q5_K => 16,
        GGML_TYPE_Q8_0 | GGML_TYPE_Q4_0 | GGML_TYPE_Q5_0 | GGML_TYPE_Q6_K => 2,
        _ => return false,
    };
    node.ne[0] % 8 == 0 && node.has_dense_rows() && node.is_aligned(alignment)
}

#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    weights: Node<'a>,
    x: Node<'a>,
    out: Node<'a>,
}

impl<'a> Product<'a> {
    pub fn of(out: Node<'a>) -> Option<Self> {
        let (weights, x) = out.source(0).zip(out.source(1))?;
        let fits = is_readable(weights) && x.type_ == GGML_TYPE_F32 && is_readable(x) && out.has_float_rows();
        fits.then_some(Self { weights, x, out })
    }

    /// The gate, its function and the other product, if this one and the next make a gated unit.
    fn gated_unit(self, ahead: Ahead<'a>) -> Option<(Node<'a>, Activation, Self)> {
        let (other, unit) = (Self::of(ahead.at(1, GGML_OP_MUL_MAT)?)?, ahead.at(2, GGML_OP_GLU)?);
        let (gate, up) = if unit.source(0)? == self.out { (self, other) } else { (other, self) };
        let is_unit = unit.source(0)? == gate.out && unit.source(1)? == up.out && gate.x == up.x;
        let alike = gate.weights.type_ == up.weights.type_ && gate.weights.ne == up.weights.ne;
        let is_safe = !unit.overlaps(up.x) && !unit.overlaps(up.weights) && !unit.overlaps(gate.weights);
        (is_unit && alike && is_safe && ahead.can_skip_to(2)).then_some(())?;
        Some((gate.weights, Activation::of(unit)?, Self { out: unit, ..up }))
    }

    /// The sum and its other operand, if an addition to this product comes next.
    fn sum(self, ahead: Ahead<'a>) -> Option<(Node<'a>, Node<'a>)> {
        let sum = ahead.at(1, GGML_OP_ADD)?;
        let addend = partner(sum, self.out)?;
        let is_safe = !sum.overlaps(self.x) && !sum.overlaps(self.weights) && may_overwrite(sum, addend);
        (is_safe && ahead.can_skip_to(1)).then_some((sum, addend))
    }

    /// Also does an addition that follows, or a whole gated unit. Returns the nodes done.
    pub fn run(mut self, lane: &mut Lane, ahead: Ahead<'a>) -> Result<usize> {
        let tuning = lane.gpu.tuning;
        let ([rows, columns, ..], depth) = (self.out.shape(), self.x.shape()[0]);
        let (batches, kind) = (self.out.rows() / columns, ("TYPE", self.weights.type_ as usize));
        // Matrix units round their inputs to F16, which is not for attention's scores or for F32 weights.
        let is_quantised_or_half = !matches!(self.weights.type_, GGML_TYPE_F32 | GGML_TYPE_BF16);
        let may_round = is_quantised_or_half
            && batches == 1
            && self.weights.view_src.is_null()
            && self.out.op_params[..4] == [0; 4];
        let batched = match tuning.style {
            Style::Nvidia if columns > FEW && may_round && depth.is_multiple_of(32) => {
                let terms = (1 << depth.trailing_zeros()).min(128);
                let grid = Grid { groups: [rows.div_ceil(64), columns.div_ceil(64), 1], items: 256 };
                Some((Variant::new("mul_mat_mma", &[kind, ("TERMS", terms)]), grid))
            }
            Style::Portable | Style::Nvidia if columns > 3 * FEW && tuning.has_tiles => {
                let grid = Grid { groups: [rows.div_ceil(64), columns.div_ceil(64), batches], items: 256 };
                Some((Variant::new("mul_mat_tiled", &[kind]), grid))
            }
            _ => None,
        };
        let batched = match batched {
            Some((kernel, grid)) if !lane.can_run(&kernel, grid.items)? => None,
            other => other,
        };

        let (mut done, mut addend, mut gate, mut function) = (1, None, None, Activation::None);
        if let Some((sum, other)) = self.sum(ahead) {
            (self.out, addend, done) = (sum, Some(other), 2);
        } else if batched.is_none()
            && tuning.style != Style::Vector
            && let Some(unit) = self.gated_unit(ahead)
        {
            (gate, function, self, done) = (Some(unit.0), unit.1, unit.2, 3);
        }
        let (weights, x) = (Operand::new(lane, self.weights)?, Operand::new(lane, self.x)?);
        let (addend, out) = (Operand::new(lane, addend)?, Operand::new(lane, self.out)?);
        if let Some((kernel, grid)) = batched {
            return lane.launch(&kernel, arguments![weights, x, addend, out], grid).map(|()| done);
        }

        let team = if tuning.style == Style::Vector { 1 } else { 32 };
        let together = if columns == 1 { 1 } else { FEW };
        let variant_for = |items| {
            let gated = ("GATED", gate.is_some().into());
            Variant::new("mul_mat_vec", &[kind, ("COLUMNS", together), gated, ("TEAM", team), ("ITEMS", items)])
        };
        let (kernel, items) = if team == 1 { (variant_for(16), 16) } else { lane.widest(variant_for)? };
        let grid = Grid { groups: [(rows * team).div_ceil(items), columns.div_ceil(together), batches], items };
        let gate = Operand::new(lane, gate)?;
        lane.launch(&kernel, arguments![weights, x, addend, out, gate, function], grid).map(|()| done)
    }
}
