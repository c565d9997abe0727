//! Shifts, copies and removals work on a cache that has left the device.

use llama_paging::context::params::KvCacheType;
use llama_paging_tests::*;

use crate::checks::assert_survives;
use crate::device::Device;
use crate::small;

on_each_device!(a_shift, a_copy_between_sequences, a_hole_of_empty_blocks);

fn a_shift(device: Device) {
    for (flash, keys) in [(true, KvCacheType::F16), (false, KvCacheType::Q8_0)] {
        assert_survives(device, format!("flash attention {flash}, {keys:?} keys"), |evict| {
            let model = device.load(small(Family::Qwen3));
            // A shift runs over every cell, and most of these have never been written.
            let mut context = context(&model, flash_params(2048, flash).with_type_k(keys));
            let mut all = decode(&mut context, &tokens(1, 270));
            for round in 0..4 {
                context.kv_cache_seq_rm(0, Some(4), Some(24)).unwrap();
                context.kv_cache_seq_add(0, Some(24), None, -20).unwrap();
                evict();
                all.extend(decode(&mut context, &tokens(2 + round, 8)));
            }
            all
        });
    }
}

fn a_copy_between_sequences(device: Device) {
    for (one_stream, flash) in [(true, true), (false, true), (false, false)] {
        assert_survives(device, format!("one stream {one_stream}, flash attention {flash}"), |evict| {
            let model = device.load(small(Family::Qwen3));
            let mut context = context(&model, flash_params(1536, flash).with_n_seq_max(3).with_kv_unified(one_stream));
            let mut all = decode(&mut context, &tokens(1, 270));
            evict();
            context.kv_cache_seq_cp(0, 2, None, None).unwrap();
            all.extend(decode_seq(&mut context, 2, &tokens(2, 8)));

            // A copy between streams moves its bytes at the next decode, so this eviction comes in the middle of it.
            context.kv_cache_seq_cp(2, 1, None, None).unwrap();
            evict();
            let mut both = batch(&context, &[(0, &tokens(3, 1)), (1, &tokens(4, 1))]);
            context.decode(&mut both).unwrap();
            all.extend([0, 1].iter().flat_map(|&index| context.get_logits_ith(index)));

            evict();
            context.kv_cache_seq_rm(0, None, None).unwrap();
            context.kv_cache_seq_rm(1, Some(200), None).unwrap();
            evict();
            all.extend(decode_seq(&mut context, 1, &tokens(5, 8)));
            all.extend(decode_seq(&mut context, 0, &tokens(6, 8)));
            all
        });
    }
}

/// Attention reads the masked cells of the hole, which has no memory of its own.
fn a_hole_of_empty_blocks(device: Device) {
    // On a real card the hole has to be longer than a granule.
    let hole = if device.is_emulated { 512 } else { 20_480 };
    for flash in [true, false] {
        assert_survives(device, format!("flash attention {flash}"), |evict| {
            let model = device.load(small(Family::Qwen3));
            let params = flash_params(hole as u32 + 512, flash).with_n_seq_max(2).with_kv_unified(true);
            let mut context = context(&model, params);
            let mut all = decode_seq(&mut context, 0, &tokens(1, hole));
            all.extend(decode_seq(&mut context, 1, &tokens(2, 40)));
            context.kv_cache_seq_rm(0, None, None).unwrap();
            all.extend(decode_seq(&mut context, 1, &tokens(3, 1)));
            // The new tokens go into the hole, and so they write where it read zeros before.
            for (round, sequence) in (4..).zip([1, 0, 1, 0]) {
                evict();
                all.extend(decode_seq(&mut context, sequence, &tokens(round, 8)));
            }
            all
        });
    }
}
