//! Pressure on the system's RAM neither empties nor refills a card.

use std::time::Duration;

use llama_paging::Pager;
use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging_tests::*;

use crate::device::Device;

/// Runs `test` in the middle of a conversation on the fake, with the bytes that the card holds.
fn in_conversation(calm_period: Duration, test: impl FnOnce(&Pager, &Monitor, u64)) {
    let _exclusive = exclusive();
    let device = Device::fake();
    let program = |between: Box<dyn FnOnce() + '_>| {
        let model = device.load(device.deep(Family::Qwen3));
        let mut context = context(&model, flash_params(256, true));
        decode(&mut context, &tokens(0, 40));
        between();
        decode(&mut context, &tokens(1, 8))
    };
    let expected = program(Box::new(|| ()));
    let pager = device.pager();
    let config = MonitorConfig::new().with_system_signals(false).with_calm_period(calm_period);
    let actual = program(Box::new(|| {
        pager.wait_until_restored().unwrap();
        test(&pager, &Monitor::start(&pager, config).unwrap(), pager.stats().device_bytes);
    }));
    assert_identical(&expected, &actual, "after the monitor");
}

/// The embedding table, which llama.cpp keeps in RAM.
fn in_ram(pager: &Pager) -> u64 {
    let stats = pager.stats();
    stats.weight_bytes + stats.kv_bytes - stats.device_bytes
}

#[test]
fn pressure_leaves_the_fake_card_alone_and_the_background_frees_it() {
    in_conversation(Duration::from_secs(3600), |pager, monitor, whole| {
        let table = in_ram(pager);
        monitor.on_trim_memory(15);
        assert!(eventually(|| in_ram(pager) < table / 2), "RAM was not given back");
        assert_eq!(pager.stats().device_bytes, whole);
        monitor.on_background();
        assert!(eventually(|| pager.stats().device_bytes < whole / 20), "the card was not freed");
        monitor.on_foreground();
        assert!(eventually(|| pager.stats().device_bytes == whole), "the card was not refilled");
    });
}

#[test]
fn calm_does_not_refill_a_fake_card_that_the_app_has_freed() {
    in_conversation(Duration::from_millis(20), |pager, monitor, whole| {
        let table = in_ram(pager);
        pager.evict_device_to(0).unwrap();
        let read = pager.stats().bytes_read;
        monitor.on_trim_memory(15);
        assert!(eventually(|| pager.stats().compressed_bytes == 0), "the card's copies stayed in RAM");
        // The table comes last in a prefetch.
        assert!(eventually(|| pager.stats().bytes_read > read && in_ram(pager) == table), "RAM was not refilled");
        assert!(pager.stats().device_bytes < whole / 20, "{:?}", pager.stats());
    });
}
