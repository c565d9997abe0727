//! Reads a ggml node.

use llama_cpp_sys_2::{
    GGML_OP_FLASH_ATTN_EXT, GGML_TYPE_F16, GGML_TYPE_F32, GGML_TYPE_Q4_0, GGML_TYPE_Q8_0, ggml_tensor, ggml_type,
};

use super::problem::{Problem, TILE, View};
use super::tile::{Cache, Element};
use crate::simd::LANES;

/// `None` for what the kernels lack: caches other than F16, q8_0 and q4_0, ALiBi, a mask for each head, and ragged sizes.
///
/// # Safety
///
/// `node` and its sources are valid tensors.
pub(super) unsafe fn problem(node: *const ggml_tensor) -> Option<Problem> {
    // SAFETY: the node and its sources are valid tensors, and a source that is absent is null.
    let (node, [q, k, v, mask, sinks, rest @ ..]) = unsafe { (&*node, (*node).src.map(|source| source.as_ref())) };
    let (q, k, v) = (q?, k?, v?);
    let [scale, alibi, softcap] = [0, 1, 2].map(|index| f32::from_bits(node.op_params[index].cast_unsigned()));
    let size = |tensor: &ggml_tensor| tensor.ne.map(|count| count as usize);
    let ([key_len, queries, heads, streams], [_, cells, kv_heads, _], value_len) = (size(q), size(k), size(v)[0]);

    let supported = node.op == GGML_OP_FLASH_ATTN_EXT
        && rest.iter().all(Option::is_none)
        && alibi == 0.0
        && [q, k, v].iter().all(|tensor| tensor.ne.iter().all(|count| *count > 0))
        && size(k) == [key_len, cells, kv_heads, streams]
        && size(v) == [value_len, cells, kv_heads, streams]
        && size(node) == [value_len, heads, queries, streams]
        && heads.is_multiple_of(kv_heads)
        && key_len.is_multiple_of(LANES)
        && value_len.is_multiple_of(LANES)
        && cells.is_multiple_of(TILE)
        && mask.map(size).is_none_or(|[columns, rows, mask_heads, mask_streams]| {
            columns >= cells && rows >= queries && mask_heads == 1 && [1, streams].contains(&mask_streams)
        });
    if !supported {
        return None;
    }
    let optional = |tensor: Option<_>, kind| tensor.map_or(Some(None), |tensor| view(tensor, kind).map(Some));
    let mut out = view(node, GGML_TYPE_F32)?;
    out.strides.swap(0, 1);
    Some(Problem {
        q: view(q, GGML_TYPE_F32)?,
        k: cache(k)?,
        v: cache(v)?,
        mask: optional(mask, GGML_TYPE_F16)?,
        sinks: optional(sinks, GGML_TYPE_F32)?,
        out,
        key_vectors: key_len / LANES,
        value_vectors: value_len / LANES,
        queries,
        cells,
        kv_heads,
        group: heads / kv_heads,
        streams,
        scale,
        softcap,
    })
}

fn cache(tensor: &ggml_tensor) -> Option<Cache> {
    let element = match tensor.type_ {
        GGML_TYPE_F16 => Element::F16,
        GGML_TYPE_Q8_0 => Element::Q8_0,
        GGML_TYPE_Q4_0 => Element::Q4_0,
        _ => return None,
    };
    Some(Cache { view: view(tensor, tensor.type_)?, element, compact: None })
}

/// `None` unless the tensor has contiguous rows of `kind`. A dimension of one repeats.
fn view(tensor: &ggml_tensor, kind: ggml_type) -> Option<View> {
    let strides = [1, 2, 3].map(|axis| if tensor.ne[axis] == 1 { 0 } else { tensor.nb[axis] });
    // SAFETY: the type is a valid tensor's.
    let is_contiguous = tensor.nb[0] == unsafe { llama_cpp_sys_2::ggml_type_size(tensor.type_) };
    (tensor.type_ == kind && is_contiguous).then_some(View { data: tensor.data.cast(), strides })
}
