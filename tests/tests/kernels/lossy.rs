//! Under a lossy codec, a block is rounded once however often it is evicted. Q4 spares both ends of each sequence.

use std::ops::Range;

use llama_paging::codec::{self, BLOCK_TOKENS, BlockShape, Format, Role};
use llama_paging::context::LlamaContext;
use llama_paging::{KvCodec, Pager, Tier};
use llama_paging_tests::*;

const SHAPE: Shape = Shape { layers: 1, ..Shape::TINY };
const CHANNELS: usize = SHAPE.kv_heads * SHAPE.head_size;
const BLOCK_BYTES: usize = BLOCK_TOKENS * CHANNELS * 2;
const BLOCKS: usize = 4;

/// The blocks of keys and of values. A state ends with the keys, 12 bytes of header and the values.
fn blocks(context: &LlamaContext) -> [Vec<Vec<u8>>; 2] {
    let folder = scratch();
    let path = folder.path().join("state");
    context.state_seq_save_file(&path, 0, &[]).unwrap();
    let (state, len) = (std::fs::read(path).unwrap(), BLOCKS * BLOCK_BYTES);
    [2 * len + 12, len].map(|back| state[state.len() - back..][..len].chunks(BLOCK_BYTES).map(Vec::from).collect())
}

fn is_rounded_once(kv_codec: KvCodec, format: Format, rounded: Range<usize>) {
    let _exclusive = exclusive();
    let pager = Pager::new(pager_config().with_kv_codec(kv_codec)).unwrap();
    let model = load(Spec::tiny(Family::Llama).with_shape(SHAPE));
    let params = context_params(2048).with_flash_attention_policy(llama_cpp_sys_2::LLAMA_FLASH_ATTN_TYPE_ENABLED);
    let mut context = context(&model, params);
    decode(&mut context, &tokens(1, BLOCKS * BLOCK_TOKENS));

    let mut expected = blocks(&context);
    for (blocks, role) in expected.iter_mut().zip([Role::Key, Role::Value]) {
        let shape = BlockShape { role, channels: CHANNELS, transposed: false };
        for block in &mut blocks[rounded.clone()] {
            codec::decode(format, shape, &codec::encode(format, shape, block).unwrap(), block).unwrap();
        }
    }

    pager.evict_to(0).unwrap();
    let written = pager.stats().bytes_written;
    assert!(written > 0 && written < (2 * BLOCKS * BLOCK_BYTES) as u64);
    for quarters in [0, 3, 1, 0] {
        pager.wait_until_restored().unwrap();
        assert!(blocks(&context) == expected, "the cache is not the original with blocks {rounded:?} rounded once");
        pager.evict_to(pager.stats().working_set_bytes * quarters / 4).unwrap();
        assert_eq!(pager.stats().bytes_written, written, "a block was written again");
    }
    assert!(decode(&mut context, &tokens(2, 1)).iter().all(|logit| logit.is_finite()));
}

#[test]
fn q8_rounds_a_block_once() {
    is_rounded_once(KvCodec::Q8, Format::Q8, 0..BLOCKS);
}

#[test]
fn q4_rounds_a_block_once() {
    is_rounded_once(KvCodec::Q4, Format::Q4, 1..BLOCKS - 1);
}

#[test]
fn q4_spares_the_ends_of_each_sequence_wherever_their_cells_are() {
    let _exclusive = exclusive();
    let pager = Pager::new(pager_config().with_kv_codec(KvCodec::Q4).with_compact_kv(true)).unwrap();
    let model = load(Spec::tiny(Family::Llama).with_shape(SHAPE));
    let mut context = context(&model, flash_params(2048, true).with_n_seq_max(2).with_kv_unified(true));
    let mut add = |sequence, blocks: usize| {
        decode_seq(&mut context, sequence, &tokens(blocks as u64, blocks * BLOCK_TOKENS));
        let blocks = pager.memory_map().into_iter().flat_map(|layer| layer.blocks);
        blocks.map(|tier| if tier == Tier::Compressed { '4' } else { '=' }).collect::<String>()
    };
    assert_eq!(add(0, 3), "=4=");
    assert_eq!(add(1, 3), "=4==4=");
    // The first sequence's third block is no longer its latest, and the second's still is.
    assert_eq!(add(0, 1), "=44=4==");
}

#[test]
fn a_block_that_the_codec_refuses_stays_exact_and_is_not_tried_for_each_token() {
    let _exclusive = exclusive();
    let pager = Pager::new(pager_config().with_kv_codec(KvCodec::Q8).with_compact_kv(true)).unwrap();
    let model = load(Spec::tiny(Family::Llama).with_shape(SHAPE));
    let (mut context, folder) = (context(&model, flash_params(2048, true)), scratch());
    decode(&mut context, &tokens(1, BLOCKS * BLOCK_TOKENS));
    let path = folder.path().join("state");
    context.state_seq_save_file(&path, 0, &[]).unwrap();
    // The last value of all becomes 32768.
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    write_at(&file, &0x7800u16.to_le_bytes(), file.metadata().unwrap().len() - 2);
    drop(file);
    context.clear_kv_cache();
    context.state_seq_load_file(&path, 0, 1).unwrap();

    let token = tokens(2, 1);
    decode(&mut context, &token);
    let stalled = pager.stats().stalled;
    (0..3).for_each(|_| drop(decode(&mut context, &token)));
    assert_eq!(pager.stats().stalled, stalled, "something was restored");
    let tiers: Vec<_> = pager.memory_map().into_iter().flat_map(|layer| layer.blocks).collect();
    assert_eq!(tiers[..BLOCKS], [Tier::Compressed; BLOCKS], "the keys are compact");
}
