use std::sync::Arc;

use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{both, is_simulated, portable};
use crate::PagerError;
use crate::codec::{self, BLOCK_TOKENS, BlockShape, Format, Role};
use crate::layout::{Extent, Span, SpanKind};
use crate::memory::{Fill, Memory, Release, Scratch};
use crate::opencl::ggml::Registration;
use crate::opencl::paged::Paged;
use crate::opencl::plain::Plain;

fn memory(device: Registration, len: usize, kind: SpanKind) -> Arc<dyn Memory> {
    Arc::new(Paged::new(device.gpu(), &[Span { range: 0..len, kind }]).unwrap())
}

fn read(memory: &dyn Memory, extent: Extent) -> Vec<u8> {
    let mut bytes = vec![0xaa; extent.bytes()];
    memory.read(extent, &mut bytes).unwrap();
    bytes
}

#[test]
fn blocks_come_and_go_in_any_order_and_cost_what_was_said() {
    const BLOCK: usize = 1 << 10;
    const BLOCKS: usize = 40;
    for device in both() {
        let memory = memory(device, BLOCK * BLOCKS, SpanKind::Blocks { block_bytes: BLOCK, streams: 1 });
        let (mut rng, mut model, mut present) = (SmallRng::seed_from_u64(1), vec![0; BLOCK * BLOCKS], [false; BLOCKS]);
        let extent = |block| Extent::contiguous(block * BLOCK, BLOCK);
        for round in 1..200 {
            let block = rng.random_range(0..BLOCKS);
            let (bytes, before) = (&mut model[block * BLOCK..][..BLOCK], memory.resident_bytes());
            present[block] ^= true;
            if !present[block] {
                memory.release(&[extent(block)], Release::Emptied);
                bytes.fill(0);
                continue;
            }
            let cost = memory.commit_cost(&[extent(block)]);
            memory.commit(&[extent(block)], Fill::Zeros).unwrap();
            assert_eq!(memory.resident_bytes(), before + cost);
            bytes.fill(0);
            bytes[100..300].fill(round);
            memory.write(Extent::contiguous(block * BLOCK + 100, 200), &bytes[100..300]).unwrap();
        }
        assert!(read(&*memory, Extent::contiguous(50, model.len() - 99)) == model[50..model.len() - 49]);
        for block in (0..BLOCKS).filter(|&block| present[block]) {
            assert_eq!(memory.host_address(block * BLOCK).is_some(), device.gpu().shares_memory);
            memory.release(&[extent(block)], Release::Emptied);
        }
        assert_eq!(memory.resident_bytes(), 0);
    }
}

#[test]
fn transposed_blocks_read_as_zeros_unless_they_hold_tokens() {
    let block = |index: usize| Extent { offset: index * 512, len: 512, strips: 16, stride: 1536 };
    for device in both() {
        let memory = memory(device, 16 * 1536, SpanKind::Tensors);
        let data: Vec<u8> = (0..16 * 512).map(|index| (index % 251) as u8).collect();
        memory.commit(&[block(1), block(2)], Fill::Restore).unwrap();
        memory.write(block(1), &data).unwrap();
        memory.write(block(2), &data).unwrap();
        memory.release(&[block(2)], Release::Emptied);
        assert_eq!(read(&*memory, block(1)), data);
        assert_eq!(read(&*memory, Extent::contiguous(1536, 1536)), [&[0; 512], &data[512..1024], &[0; 512]].concat());
    }
}

#[test]
fn a_refused_allocation_commits_nothing() {
    for device in both() {
        let huge = device.gpu().facts.allocation_bytes as usize + 8192;
        let spans = [0..4096, 4096..huge].map(|range| Span { range, kind: SpanKind::Tensors });
        let memory = Paged::new(device.gpu(), &spans).unwrap();
        let refusal = memory.commit(&[Extent::contiguous(0, 64), Extent::contiguous(4096, 64)], Fill::Restore);
        assert!(matches!(refusal, Err(PagerError::OutOfMemory { .. })), "{refusal:?}");
        assert_eq!(memory.resident_bytes(), 0);
    }
}

#[test]
fn a_compute_buffer_grows_with_its_contents_and_is_given_back() {
    for device in both() {
        let (buffer, lane, word) =
            (Plain::new(device.gpu(), 1 << 30), device.gpu().lane().unwrap(), Extent::contiguous(8, 4));
        buffer.reach(12).unwrap().write(&lane.queue, word, b"kept").unwrap();
        buffer.expect(100_000);
        let mut found = [0; 4];
        buffer.reach(12).unwrap().read(&lane.queue, word, &mut found).unwrap();
        assert_eq!(&found, b"kept");
        assert!((100_000..120_000).contains(&buffer.resident_bytes()));
        buffer.release();
        assert_eq!(buffer.resident_bytes(), 0);
    }
}

#[test]
fn the_device_encodes_and_decodes_to_the_bytes_of_the_cpu() {
    let mut rng = SmallRng::seed_from_u64(2);
    for (format, role, channels) in [
        (Format::Q8, Role::Key, 32),
        (Format::Q8, Role::Value, 80),
        (Format::Q4, Role::Key, 16),
        (Format::Q4, Role::Value, 64),
    ] {
        let (shape, len) = (BlockShape { role, channels, transposed: false }, 2 * channels * BLOCK_TOKENS);
        let memory = memory(portable(), 2 * len, SpanKind::Blocks { block_bytes: len, streams: 1 });
        let extents = [Extent::contiguous(len, len), Extent::contiguous(0, len)];
        memory.commit(&extents, Fill::Restore).unwrap();
        // Channels of every size down to subnormal, and then whole blocks of zeros and of subnormals.
        let mut block = |size: &dyn Fn(usize) -> f32| -> Vec<u8> {
            (0..len / 2)
                .flat_map(|index| f16::from_f32(rng.random_range(-1.0..1.0) * size(index)).to_le_bytes())
                .collect()
        };
        let blocks = [
            block(&|index| 3e4 / 8_f32.powi((index % 16) as i32)),
            block(&|index| (index * 2 / (len / 2)) as f32 * 1e-5),
        ];
        let encoded = blocks.each_ref().map(|block| codec::encode(format, shape, block).unwrap());
        for index in 0..2 {
            memory.write(extents[index], &blocks[index]).unwrap();
            let on_device = memory.read_encoded(extents[index], format, shape).unwrap();
            assert!(on_device.as_ref() == Some(&encoded[index]), "encoding block {index}, {format:?} {shape:?}");
        }

        assert!(memory.write_encoded(&[(extents[0], &encoded[1]), (extents[1], &encoded[0])], format, shape).unwrap());
        for index in 0..2 {
            let mut expected = vec![0; len];
            codec::decode(format, shape, &encoded[1 - index], &mut expected).unwrap();
            assert!(read(&*memory, extents[index]) == expected, "decoding block {index}, {format:?} {shape:?}");
        }

        memory.write(Extent::contiguous(70, 2), &f16::NAN.to_le_bytes()).unwrap();
        assert_eq!(memory.read_encoded(extents[1], format, shape).unwrap(), None);
        assert!(!memory.write_encoded(&[(extents[0], &encoded[0][1..])], format, shape).unwrap());
    }
}

#[test]
fn more_threads_than_pinned_pieces_upload_at_once() {
    let lens = [100 << 10, (2 << 20) + 77].repeat(5);
    let memory = memory(portable(), lens.iter().sum(), SpanKind::Tensors);
    let extents: Vec<_> =
        (0..lens.len()).map(|index| Extent::contiguous(lens[..index].iter().sum(), lens[index])).collect();
    let data = |extent: Extent| -> Vec<u8> { (extent.offset..).take(extent.len).map(|at| (at % 251) as u8).collect() };
    memory.commit(&extents, Fill::Restore).unwrap();
    // Oclgrind takes one thread at a time.
    std::thread::scope(|scope| {
        for some in extents.chunks(if is_simulated() { extents.len() } else { 1 }) {
            scope.spawn(|| some.iter().for_each(|&extent| memory.write(extent, &data(extent)).unwrap()));
        }
    });
    assert!(extents.iter().all(|&extent| read(&*memory, extent) == data(extent)));
}
