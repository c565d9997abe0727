//! Operations that take a work-group to a row: RMS norm, rotary embedding and softmax.

use llama_cpp_sys_2::*;

use super::operand::{Operand, arguments};
use super::{Ahead, may_overwrite, partner};
use crate::opencl::driver::Grid;
use crate::opencl::error::Result;
use crate::opencl::ggml::Node;
use crate::opencl::lane::Lane;
use crate::opencl::programs::Variant;

fn group_to_a_row(lane: &Lane, x: Node) -> Grid {
    Grid { groups: [x.rows(), 1, 1], items: lane.gpu.tuning.team(x.shape()[0]) }
}

#[derive(Clone, Copy)]
pub(super) struct Norm<'a> {
    x: Node<'a>,
    weight: Option<Node<'a>>,
    epsilon: f32,
    out: Node<'a>,
}

impl<'a> Norm<'a> {
    pub fn of(out: Node<'a>) -> Option<Self> {
        let x = out.source(0).filter(|x| x.has_float_rows() && out.has_float_rows())?;
        Some(Self { x, weight: None, epsilon: out.float_parameter(0), out })
    }

    /// Also does a multiplication that follows, and after that a rotation or an addition. Returns the nodes done.
    pub fn run(mut self, lane: &mut Lane, ahead: Ahead<'a>) -> Result<usize> {
        let step = |distance, op, result| {
            let next = ahead.at(distance, op)?;
            partner(next, result).filter(|&other| may_overwrite(next, other)).map(|other| (next, other))
        };
        let (mut done, mut addend) = (1, None);
        if let Some((product, weight)) = step(1, GGML_OP_MUL, self.out).filter(|_| ahead.can_skip_to(1)) {
            let weighted = Self { weight: Some(weight), out: product, ..self };
            let fits = |out: Node| may_overwrite(out, self.x) && may_overwrite(out, weight);
            if let Some(rope) = ahead.at(2, GGML_OP_ROPE).and_then(Rope::of)
                && (rope.x == product && weight.rows() == 1 && fits(rope.out) && ahead.can_skip_to(2))
            {
                return rope.run(lane, ahead, Some(weighted));
            }
            if let Some((sum, other)) =
                step(2, GGML_OP_ADD, product).filter(|(sum, _)| fits(*sum) && ahead.can_skip_to(2))
            {
                (self, addend, done) = (Self { out: sum, ..weighted }, Some(other), 3);
            } else if fits(product) {
                (self, done) = (weighted, 2);
            }
        }
        let (x, weight) = (Operand::new(lane, self.x)?, Operand::new(lane, self.weight)?);
        let (addend, out) = (Operand::new(lane, addend)?, Operand::new(lane, self.out)?);
        let grid = group_to_a_row(lane, self.x);
        let kernel = Variant::new("rms_norm", &[("TEAM", grid.items)]);
        lane.launch(&kernel, arguments![x, weight, addend, out, self.epsilon], grid).map(|()| done)
    }
}

/// Mirrors `Rotation` in `kernels/rope.cl`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rotation {
    dims: u32,
    split_halves: u32,
    ratio: f32,
    interpolation: f32,
    extrapolation: f32,
    ramp_start: f32,
    ramp_length: f32,
    magnitude: f32,
}

impl Rotation {
    fn of(node: Node) -> Self {
        let (dims, mode, trained_context) = (node.op_params[1], node.op_params[2], node.op_params[4]);
        let [base, interpolation, extrapolation, magnitude, fast, slow] =
            std::array::from_fn(|n| node.float_parameter(5 + n));
        let mut ramp = [0.0; 2];
        // SAFETY: it writes two floats.
        unsafe { ggml_rope_yarn_corr_dims(dims, trained_context, base, fast, slow, ramp.as_mut_ptr()) };
        let is_yarn = extrapolation != 0.0;
        Self {
            dims: dims as u32,
            split_halves: (mode != 0).into(),
            ratio: base.powf(-2.0 / dims as f32),
            interpolation,
            extrapolation,
            ramp_start: if is_yarn { ramp[0] } else { 0.0 },
            ramp_length: if is_yarn { (ramp[1] - ramp[0]).max(0.001) } else { 1.0 },
            magnitude: if is_yarn { magnitude * (1.0 - 0.1 * interpolation.ln()) } else { magnitude },
        }
    }
}

pub(super) struct Rope<'a> {
    x: Node<'a>,
    out: Node<'a>,
}

impl<'a> Rope<'a> {
    pub fn of(out: Node<'a>) -> Option<Self> {
        let (mode, first_element) = (out.op_params[2], out.op_params[15]);
        let is_plain = matches!(mode, LLAMA_ROPE_TYPE_NORM | LLAMA_ROPE_TYPE_NEOX) && first_element == 0;
        out.source(0).filter(|x| is_plain && x.is_float_or_half() && x.ne[0] % 2 == 0).map(|x| Self { x, out })
    }

    /// The node that stores the result in the cache, if it comes next, `distance` nodes on.
    fn store(&self, ahead: Ahead<'a>, distance: usize) -> Option<Node<'a>> {
        let (view, store) = ahead.at(distance - 1, GGML_OP_VIEW).zip(ahead.at(distance, GGML_OP_SET_ROWS))?;
        let [width, heads, tokens, streams] = self.out.ne;
        let is_whole = view.source(0)? == self.out && view.data == self.out.data && self.out.is_contiguous();
        let is_by_token = view.ne == [width * heads, tokens, 1, 1] && view.is_contiguous() && streams == 1;
        let fits = store.source(0)? == view && store.is_float_or_half() && !store.overlaps(self.x);
        (is_whole && is_by_token && fits && ahead.can_skip_to(distance)).then_some(store)
    }

    /// Begins with `norm` if there is one, and also does a store in the cache that follows. Returns the nodes done.
    pub fn run(self, lane: &mut Lane, ahead: Ahead<'a>, norm: Option<Norm<'a>>) -> Result<usize> {
        let (done, input) = norm.map_or((1, self.x), |norm| (3, norm.x));
        let store = self.store(ahead, done + 1).filter(|store| !store.overlaps(input));
        let (x, weight) = (Operand::new(lane, input)?, Operand::new(lane, norm.and_then(|norm| norm.weight))?);
        let (positions, divisors) = (Operand::new(lane, self.out.source(1))?, Operand::new(lane, self.out.source(2))?);
        let cells = Operand::new(lane, store.and_then(|store| store.source(1)))?;
        let mut out = Operand::new(lane, store.unwrap_or(self.out))?;
        if let Some(cache) = store {
            let ([width, heads, ..], [element, row, ..]) = (input.shape(), cache.nb);
            out = out.seen_as([width, heads, cache.shape()[1], 1], [element, width * element, row, 0]);
        }
        let (rotation, epsilon) = (Rotation::of(self.out), norm.map_or(0.0, |norm| norm.epsilon));
        let grid = group_to_a_row(lane, input);
        let kernel = Variant::new("rope", &[("TEAM", grid.items), ("NORM", norm.is_some().into())]);
        lane.launch(&kernel, arguments![x, weight, positions, divisors, cells, out, rotation, epsilon], grid)?;
        Ok(if store.is_some() { done + 2 } else { done })
    }
}

pub(super) struct SoftMax<'a> {
    x: Node<'a>,
    out: Node<'a>,
}

impl<'a> SoftMax<'a> {
    pub fn of(out: Node<'a>) -> Option<Self> {
        let (has_alibi, has_sinks) = (out.float_parameter(1) != 0.0, out.source(2).is_some());
        out.source(0).filter(|x| x.has_float_rows() && !has_alibi && !has_sinks).map(|x| Self { x, out })
    }

    pub fn run(self, lane: &mut Lane) -> Result<()> {
        let (x, mask) = (Operand::new(lane, self.x)?, Operand::new(lane, self.out.source(1))?);
        let (out, scale, grid) =
            (Operand::new(lane, self.out)?, self.out.float_parameter(0), group_to_a_row(lane, self.x));
        lane.launch(&Variant::new("soft_max", &[("TEAM", grid.items)]), arguments![x, mask, out, scale], grid)
    }
}
