//! Size and speed of each codec on a real KV cache, on one core.

use std::hint::black_box;

use anyhow::{Result, ensure};
use llama_paging::codec::{self, BLOCK_TOKENS, Format, Role};
use llama_paging_harness::summary::median_seconds;
use llama_paging_harness::table::table;

use crate::state::State;
use crate::subject::Subject;

const ROUNDS: usize = 9;

pub fn run(subject: &Subject) -> Result<()> {
    let file = std::fs::read(subject.state()?)?;
    let tensors = State::parse(&file, &subject.model, subject.prompt.len())?.tensors;
    let len = BLOCK_TOKENS * 2 * tensors[0].0.channels;
    let blocks: Vec<_> =
        tensors.iter().flat_map(|(shape, bytes)| bytes.chunks_exact(len).map(|block| (*shape, block))).collect();
    // The whole cache is the destination, so that it is no more in the CPU's caches than in a restore.
    let mut restored = vec![1_u8; blocks.len() * len];
    let rate = |bytes: usize, seconds: f64| format!("{:.1}", bytes as f64 / seconds / 1e9);
    println!("{} blocks of {} KiB, {}", blocks.len(), len >> 10, codec::instruction_set());

    let mut rows = Vec::new();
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
        rows.push([
            format!("{format:?}"),
            count.to_string(),
            format!("{:.1}%", keys.midpoint(values)),
            format!("{keys:.1}%"),
            format!("{values:.1}%"),
            rate(restored.len(), encoding),
            rate(count * len, decoding),
            rate(count * len, copying),
        ]);
    }
    let header = ["format", "blocks taken", "saved", "of K", "of V", "encode GB/s", "decode GB/s", "memcpy GB/s"];
    print!("{}", table(header, rows));
    Ok(())
}
