//! KV takes device memory as it is used, and gives it back when it is cleared.

use std::time::{Duration, Instant};

use llama_paging_tests::*;

use crate::checks::{assert_adds_up, on_device};
use crate::device::{Device, Kind};

on_each_device!(memory_follows_the_tokens, memory_follows_each_stream, cleared_memory_is_reused_and_then_freed);

/// One layer with rows of 2 KiB, so that a few hundred tokens outgrow a granule.
const WIDE: Spec =
    Spec::tiny(Family::Qwen3).with_shape(Shape { layers: 1, ffn: 256, heads: 16, kv_heads: 16, ..Shape::TINY });
const ROW: u64 = 2048;
const TENSORS: u64 = 2;
const CELLS: u32 = 16_384;

/// Chunks double, so a stream's tensor may take twice its blocks, and a granule at each end.
fn most_for(device: Device, tokens: u64) -> u64 {
    TENSORS * 2 * (tokens.next_multiple_of(256) * ROW + device.granule())
}

fn memory_follows_the_tokens(device: Device) {
    // The second batch takes each tensor past its first granule or prefix.
    let steps: &[usize] = if device.is_emulated { &[500, 40, 1] } else { &[500, 40, 1, 500, 1, 2000, 1] };
    let program = |check: &dyn Fn(u64)| {
        let model = device.load(WIDE);
        let mut context = context(&model, flash_params(CELLS, true).with_n_ubatch(128));
        let (mut all, mut held) = (Vec::new(), 0);
        check(0);
        for &count in steps {
            all.extend(decode(&mut context, &tokens(held, count)));
            held += count as u64;
            check(held);
        }
        context.clear_kv_cache();
        check(0);
        all.extend(decode(&mut context, &tokens(1, 8)));
        check(8);
        all
    };
    let expected = program(&|_| ());
    let pager = device.pager();
    let actual = program(&|held| {
        pager.wait_until_restored().unwrap();
        assert_adds_up(device, &pager);
        let (stats, most) = (pager.stats(), if held == 0 { 0 } else { most_for(device, held) });
        assert!((TENSORS * held * ROW..=most).contains(&stats.kv_bytes), "{held} tokens: {stats:?}");
        assert!(stats.device_bytes > stats.kv_bytes, "the KV is not on the device: {stats:?}");
    });
    assert_identical(&expected, &actual, "a growing cache");
}

fn memory_follows_each_stream(device: Device) {
    let program = |check: &dyn Fn(u64)| {
        let model = device.load(WIDE);
        let params = flash_params(CELLS, true).with_n_ubatch(128).with_n_seq_max(4).with_kv_unified(false);
        let mut context = context(&model, params);
        let mut all = decode_seq(&mut context, 2, &tokens(1, 8));
        check(1);
        all.extend(decode_seq(&mut context, 0, &tokens(2, 8)));
        check(2);
        context.kv_cache_seq_rm(2, None, None).unwrap();
        check(1);
        all.extend(decode_seq(&mut context, 0, &tokens(3, 1)));
        context.clear_kv_cache();
        check(0);
        all
    };
    let expected = program(&|_| ());
    let pager = device.pager();
    let actual = program(&|streams| {
        pager.wait_until_restored().unwrap();
        assert_adds_up(device, &pager);
        let most = match device.kind {
            // A Vulkan tensor is a prefix, so with several streams it takes its full size.
            Kind::Vulkan | Kind::Unified if streams > 0 => TENSORS * (u64::from(CELLS) * ROW + device.granule()),
            _ => streams * most_for(device, 8),
        };
        let stats = pager.stats();
        assert!((streams * TENSORS * 8 * ROW..=most).contains(&stats.kv_bytes), "{streams} streams: {stats:?}");
    });
    assert_identical(&expected, &actual, "several streams");
}

fn cleared_memory_is_reused_and_then_freed(device: Device) {
    let program = |after_clear: [&dyn Fn(); 3]| {
        let model = device.load(WIDE);
        let mut context = context(&model, flash_params(CELLS, true).with_n_ubatch(128));
        let mut all = Vec::new();
        for (round, step) in (0..).zip(after_clear) {
            // The short prompt ends within a block that the long one has filled.
            for count in [520, 8] {
                context.clear_kv_cache();
                all.extend(decode(&mut context, &tokens(round, count)));
            }
            context.clear_kv_cache();
            step();
        }
        all
    };
    let expected = program([&|| (); 3]);

    let pager = device.pager();
    // The engine's own thread may free it at any moment after a clear, so only what is left in the end is certain.
    let left = std::cell::Cell::new(0);
    let by_flush = || {
        assert_eq!(pager.stats().kv_bytes, 0);
        pager.flush().unwrap();
        assert_adds_up(device, &pager);
        left.set(on_device(&pager.stats()));
    };
    let by_resting = || {
        let deadline = Instant::now() + Duration::from_secs(30);
        while on_device(&pager.stats()) != left.get() {
            assert!(Instant::now() < deadline, "{} bytes were left before: {:?}", left.get(), pager.stats());
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    let by_eviction = || {
        let (weights, report) = (pager.stats().weight_bytes, pager.evict_device_to(left.get()).unwrap());
        assert!(report.device_after <= left.get(), "{report:?}");
        assert_eq!(pager.stats().weight_bytes, weights, "weights went before memory that holds nothing");
        assert!(pager.evict_to(0).unwrap().device_after <= device.floor());
    };
    assert_identical(&expected, &program([&by_flush, &by_resting, &by_eviction]), "reused memory");
}
