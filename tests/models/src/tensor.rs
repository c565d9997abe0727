//! Tensor types and shapes, and encoding of values through ggml.

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as ggml;

/// How the values of one tensor are stored, under ggml's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, missing_docs)]
pub enum TensorType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q5_0,
    Q4_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

impl TensorType {
    /// ggml's number for this type.
    pub fn raw(self) -> ggml::ggml_type {
        match self {
            Self::F32 => ggml::GGML_TYPE_F32,
            Self::F16 => ggml::GGML_TYPE_F16,
            Self::BF16 => ggml::GGML_TYPE_BF16,
            Self::Q8_0 => ggml::GGML_TYPE_Q8_0,
            Self::Q5_0 => ggml::GGML_TYPE_Q5_0,
            Self::Q4_0 => ggml::GGML_TYPE_Q4_0,
            Self::Q4_K => ggml::GGML_TYPE_Q4_K,
            Self::Q5_K => ggml::GGML_TYPE_Q5_K,
            Self::Q6_K => ggml::GGML_TYPE_Q6_K,
        }
    }

    /// Values in one block. A row holds a whole number of blocks.
    pub fn block_len(self) -> usize {
        // SAFETY: a table look-up with a valid type.
        unsafe { ggml::ggml_blck_size(self.raw()) as usize }
    }

    /// Bytes that `values` values take, in whole blocks.
    pub fn bytes_for(self, values: usize) -> usize {
        // SAFETY: a table look-up with a valid type.
        values / self.block_len() * unsafe { ggml::ggml_type_size(self.raw()) }
    }

    /// Encodes whole blocks of finite values with ggml's quantiser.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        let (count, block) = (values.len(), self.block_len());
        ensure!(count.is_multiple_of(block), "{count} values do not fill {self:?} blocks of {block}");
        ensure!(values.iter().all(|value| value.is_finite()), "a weight is infinite or not a number");
        let mut bytes = vec![0_u8; self.bytes_for(count)];
        if count > 0 {
            let (source, target) = (values.as_ptr(), bytes.as_mut_ptr().cast());
            // SAFETY: `bytes` has room for one row of `count` values, and none of these types needs an importance matrix.
            unsafe { ggml::ggml_quantize_chunk(self.raw(), source, target, 0, 1, count as i64, std::ptr::null()) };
        }
        Ok(bytes)
    }
}

/// A tensor's entry in a GGUF header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// llama.cpp's name, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// Sizes in ggml's order: the length of a row comes first.
    pub dims: Vec<usize>,
    /// How it is stored.
    pub ty: TensorType,
}

impl TensorInfo {
    /// Describes a tensor. `dims` starts with the length of a row.
    pub fn new(name: impl Into<String>, dims: &[usize], ty: TensorType) -> Self {
        Self { name: name.into(), dims: dims.to_vec(), ty }
    }

    /// The number of values.
    pub fn values(&self) -> usize {
        self.dims.iter().product()
    }

    /// Bytes in the file, without padding.
    pub fn bytes(&self) -> usize {
        self.ty.bytes_for(self.values())
    }

    /// The same as a `ggml_tensor` without data. Refuses all that ggml would abort on.
    pub(crate) fn to_ggml(&self) -> Result<ggml::ggml_tensor> {
        let Self { name, dims, ty } = self;
        // SAFETY: a C struct of integers and nullable pointers, for which all zeros is valid.
        let mut tensor: ggml::ggml_tensor = unsafe { std::mem::zeroed() };
        ensure!(name.len() < tensor.name.len() && !name.contains('\0'), "{name:?} cannot be a tensor's name");
        ensure!((1..=4).contains(&dims.len()) && !dims.contains(&0), "tensor {name} cannot have the shape {dims:?}");
        let (row, block) = (dims[0], ty.block_len());
        ensure!(row.is_multiple_of(block), "tensor {name}: rows of {row} do not fill {ty:?} blocks of {block}");

        tensor.type_ = ty.raw();
        tensor.ne = std::array::from_fn(|axis| dims.get(axis).map_or(1, |&size| size as i64));
        tensor.nb[0] = ty.bytes_for(block);
        tensor.nb[1] = ty.bytes_for(row);
        for axis in 2..4 {
            tensor.nb[axis] = tensor.nb[axis - 1] * tensor.ne[axis - 1] as usize;
        }
        for (slot, byte) in tensor.name.iter_mut().zip(name.bytes()) {
            *slot = byte as _;
        }
        Ok(tensor)
    }
}
