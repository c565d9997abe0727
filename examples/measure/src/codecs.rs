//! Size and speed of each codec on a real KV cache, on one core.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use llama_paging::codec::{self, BLOCK_TOKENS, BlockShape, Format, Role};
use llama_paging::context::params::KvCacheType;

use crate::median_seconds;
use crate::subject::Subject;

const ROUNDS: usize = 9;

pub fn run(subject: &Subject) -> Result<()> {
    let state = std::fs::read(subject.state(KvCacheType::F16)?)?;
    let blocks = blocks(subject, &state)?;
    let len = blocks[0].1.len();
    // The whole cache is the destination, so that it is no more in the CPU's caches than in a restore.
    let mut restored = vec![1_u8; blocks.len() * len];
    let rate = |bytes: usize, seconds: f64| bytes as f64 / seconds / 1e9;
    println!("{} blocks of {} KiB, {}\n", blocks.len(), len >> 10, codec::instruction_set());
    println!("| format | blocks taken | saved | of K | of V | encode GB/s | decode GB/s | memcpy GB/s |");
    println!("|---|---|---|---|---|---|---|---|");

    for format in [Format::Lz4, Format::Lossless, Format::Q8, Format::Q4] {
        let encode_all = || blocks.iter().map(|(shape, block)| codec::encode(format, *shape, block));
        let encoding = median_seconds(ROUNDS, || {
            black_box(encode_all().flatten().count());
            Ok(())
        })?;
        let encoded: Vec<Option<Vec<u8>>> = encode_all().collect();
        let taken = || blocks.iter().zip(&encoded).filter_map(|(block, encoded)| Some((block, encoded.as_ref()?)));
        let copying = median_seconds(ROUNDS, || {
            taken()
                .zip(restored.chunks_mut(len))
                .for_each(|(((_, block), _), to)| black_box(to).copy_from_slice(block));
            Ok(())
        })?;
        restored.fill(1);
        let decoding = median_seconds(ROUNDS, || {
            for (((shape, _), encoded), to) in taken().zip(restored.chunks_mut(len)) {
                codec::decode(format, *shape, encoded, to)?;
            }
            Ok(())
        })?;
        let exact = taken().zip(restored.chunks(len)).all(|(((_, block), _), decoded)| *block == decoded);
        ensure!(exact || format.is_lossy(), "{format:?} changed a block");

        let [keys, values] = [Role::Key, Role::Value].map(|role| {
            let saved: usize = taken().filter(|((shape, _), _)| shape.role == role).map(|(_, e)| len - e.len()).sum();
            200.0 * saved as f64 / restored.len() as f64
        });
        let count = taken().count();
        println!(
            "| {format:?} | {count} | {:.1}% | {keys:.1}% | {values:.1}% | {:.1} | {:.1} | {:.1} |",
            keys.midpoint(values),
            rate(restored.len(), encoding),
            rate(count * len, decoding),
            rate(count * len, copying),
        );
    }
    Ok(())
}

/// The full blocks in a state file, which ends with each layer's keys and then each layer's values. Each of those is
/// an element type (`i32`), the bytes of a token (`u64`) and the tokens.
fn blocks<'a>(subject: &Subject, state: &'a [u8]) -> Result<Vec<(BlockShape, &'a [u8])>> {
    const UNKNOWN: &str = "the saved state is not that of a dense model with F16 keys and values of one size";
    let model = &subject.model;
    let head =
        match model.meta_val_str(&format!("{}.attention.key_length", model.meta_val_str("general.architecture")?)) {
            Ok(len) => len.parse()?,
            Err(_) => usize::try_from(model.n_embd())? / model.n_head() as usize,
        };
    let (layers, channels) = (model.n_layer() as usize, head * model.n_head_kv() as usize);
    let header = [&llama_cpp_sys_2::GGML_TYPE_F16.to_le_bytes()[..], &(2 * channels as u64).to_le_bytes()].concat();
    let record = header.len() + subject.prompt.len() * 2 * channels;
    let start = state.len().checked_sub(2 * layers * record).context(UNKNOWN)?;

    let mut blocks = Vec::new();
    for (index, record) in state[start..].chunks(record).enumerate() {
        let shape =
            BlockShape { role: if index < layers { Role::Key } else { Role::Value }, channels, transposed: false };
        let tokens = record.strip_prefix(&header[..]).context(UNKNOWN)?;
        blocks.extend(tokens.chunks_exact(BLOCK_TOKENS * 2 * channels).map(|block| (shape, block)));
    }
    Ok(blocks)
}
