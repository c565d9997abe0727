//! llama.cpp's state file for one sequence with an F16 cache.
//!
//! It ends with the sizes of the rotations of keys and values (two `u32`), each layer's keys and each layer's values.
//! Each of those is an element type (`i32`), the bytes of a token (`u64`) and the tokens.

use anyhow::{Context, Result, ensure};
use half::f16;
use llama_cpp_sys_2::{GGML_TYPE_F16, ggml_quantize_chunk, ggml_row_size, ggml_type};
use llama_paging::codec::{BlockShape, Role};
use llama_paging::model::LlamaModel;

pub struct State<'a> {
    /// All that comes before the rotations.
    front: &'a [u8],
    /// Elements in a head.
    head: usize,
    pub tensors: Vec<(BlockShape, &'a [u8])>,
}

impl<'a> State<'a> {
    pub fn parse(file: &'a [u8], model: &LlamaModel, tokens: usize) -> Result<Self> {
        const UNKNOWN: &str = "the saved state is not that of a dense model with F16 keys and values of one size";
        let key = format!("{}.attention.key_length", model.meta_val_str("general.architecture")?);
        let head = match model.meta_val_str(&key) {
            Ok(len) => len.parse()?,
            Err(_) => usize::try_from(model.n_embd())? / model.n_head() as usize,
        };
        let (layers, channels) = (model.n_layer() as usize, head * model.n_head_kv() as usize);
        let header = header(GGML_TYPE_F16, 2 * channels);
        let record = header.len() + tokens * 2 * channels;
        let (front, rest) = file.split_at(file.len().checked_sub(8 + 2 * layers * record).context(UNKNOWN)?);
        let tensors = rest[8..].chunks(record).enumerate().map(|(index, record)| {
            let role = if index < layers { Role::Key } else { Role::Value };
            Ok((BlockShape { role, channels, transposed: false }, record.strip_prefix(&header[..]).context(UNKNOWN)?))
        });
        Ok(Self { front, head, tensors: tensors.collect::<Result<_>>()? })
    }

    /// The file that a cache of `kind` would give for the same keys and values. llama.cpp rotates them before it
    /// quantises, keys by the largest power of two that divides a head, and refuses a file with other rotations.
    pub fn quantised(&self, kind: ggml_type) -> Result<Vec<u8>> {
        ensure!(self.head.is_multiple_of(64), "heads of {} are not a multiple of 64", self.head);
        let rotations: [u32; 2] = [1 << self.head.trailing_zeros(), 64];
        let mut file = [self.front, rotations.map(u32::to_le_bytes).as_flattened()].concat();
        for (shape, halves) in &self.tensors {
            let mut values: Vec<f32> =
                halves.as_chunks().0.iter().map(|half| f16::from_le_bytes(*half).into()).collect();
            values.chunks_mut(rotations[usize::from(shape.role == Role::Value)] as usize).for_each(hadamard);
            let (tokens, channels) = (values.len() / shape.channels, shape.channels as i64);
            // SAFETY: a row is whole blocks of `kind`, and `rows` has the size that ggml gives for all of them.
            unsafe {
                let row = ggml_row_size(kind, channels);
                let mut rows = vec![0_u8; tokens * row];
                let to = rows.as_mut_ptr().cast();
                ggml_quantize_chunk(kind, values.as_ptr(), to, 0, tokens as i64, channels, std::ptr::null());
                file.extend(header(kind, row));
                file.extend(rows);
            }
        }
        Ok(file)
    }
}

fn header(kind: ggml_type, row_bytes: usize) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &(row_bytes as u64).to_le_bytes()].concat()
}

/// The orthonormal Walsh-Hadamard transform of a power of two of values.
fn hadamard(values: &mut [f32]) {
    if values.len() > 1 {
        let (low, high) = values.split_at_mut(values.len() / 2);
        for (a, b) in low.iter_mut().zip(high.iter_mut()) {
            (*a, *b) = ((*a + *b) * std::f32::consts::FRAC_1_SQRT_2, (*a - *b) * std::f32::consts::FRAC_1_SQRT_2);
        }
        hadamard(low);
        hadamard(high);
    }
}
