//! Keeps Vulkan's results the same when a graph is cut.
//!
//! When a norm of one row follows an addition, the addition also sums the squares for it, in another order than the
//! norm would. The sums go into an area that each graph starts afresh, and pairs that find it full are not fused. In a
//! cut graph all would find room. So those that would not in the whole graph are parted by a cut of their own.

use llama_cpp_sys_2::{self as ggml, ggml_tensor};

/// The size of that area, and the elements behind each of its four-byte sums.
const SUM_AREA_BYTES: usize = 1024;
const ELEMENTS_PER_SUM: usize = 512;

/// The indices of the norms that have to begin a piece.
///
/// # Safety
/// The nodes are those of a live graph.
pub(super) unsafe fn forced_cuts(nodes: &[*mut ggml_tensor], alignment: usize) -> Vec<usize> {
    // SAFETY: each node is valid.
    let nodes: Vec<&ggml_tensor> = nodes.iter().map(|&node| unsafe { &*node }).collect();
    let is_fed = |index: usize, op| {
        index > 0
            && nodes[index - 1].op == op
            && nodes[index].src.iter().any(|&source| std::ptr::eq(source, nodes[index - 1]))
    };
    let (mut cuts, mut used) = (Vec::new(), 0);
    for (norm, node) in nodes.iter().enumerate() {
        if node.op != ggml::GGML_OP_RMS_NORM || node.ne[1..] != [1; 3] || !is_fed(norm, ggml::GGML_OP_ADD) {
            continue;
        }
        // A product takes up to two of the additions after it into its own kernel, and a scaled norm takes one.
        let first = (0..norm).rev().find(|&add| !is_fed(add, ggml::GGML_OP_ADD)).unwrap_or(0);
        let taken = match () {
            () if is_fed(first, ggml::GGML_OP_MUL_MAT) => 2,
            () if is_fed(first, ggml::GGML_OP_MUL) && is_fed(first - 1, ggml::GGML_OP_RMS_NORM) => 1,
            () => 0,
        };
        if norm - first > taken && node.flags & ggml::GGML_TENSOR_FLAG_COMPUTE as i32 != 0 {
            used += ((node.ne[0] as usize).div_ceil(ELEMENTS_PER_SUM) * size_of::<f32>()).next_multiple_of(alignment);
            cuts.extend((used > SUM_AREA_BYTES).then_some(norm));
        }
    }
    cuts
}

#[cfg(test)]
mod tests {
    use ggml::{
        GGML_OP_ADD as ADD, GGML_OP_MUL_MAT as MUL_MAT, GGML_OP_MUL_MAT_ID as EXPERTS, GGML_OP_RMS_NORM as NORM,
    };

    use super::*;

    /// The cuts of six layers of `ops`, in which each node feeds the next. Four sums fill the area.
    fn cuts_of(ops: &[ggml::ggml_op], rows: i64) -> Vec<usize> {
        // SAFETY: a tensor is plain data, and zeros are valid in each field.
        let blank: ggml_tensor = unsafe { std::mem::zeroed() };
        let flags = ggml::GGML_TENSOR_FLAG_COMPUTE as i32;
        let mut tensors: Vec<_> =
            ops.repeat(6).into_iter().map(|op| ggml_tensor { op, ne: [1024, rows, 1, 1], flags, ..blank }).collect();
        let nodes: Vec<_> = tensors.iter_mut().map(std::ptr::from_mut).collect();
        // SAFETY: the tensors outlive these calls.
        unsafe {
            nodes.windows(2).for_each(|pair| (*pair[1]).src[0] = pair[0]);
            forced_cuts(&nodes, 256)
        }
    }

    #[test]
    fn norms_that_find_the_area_full_begin_a_piece() {
        assert_eq!(cuts_of(&[EXPERTS, ADD, NORM], 1), [14, 17]);
        assert_eq!(cuts_of(&[MUL_MAT, ADD, ADD, ADD, NORM], 1), [24, 29]);
    }

    #[test]
    fn pairs_that_are_never_fused_need_no_cut() {
        assert_eq!(cuts_of(&[EXPERTS, ADD, NORM], 2), []);
        assert_eq!(cuts_of(&[MUL_MAT, ADD, ADD, NORM], 1), []);
    }
}
