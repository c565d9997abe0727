//! The device gets its memory back, by the pager's figures and by the driver's, and RAM is a tier for a discrete card.

use llama_paging::{Pager, Tier};
use llama_paging_tests::*;

use crate::checks::{assert_adds_up, assert_complete, on_device};
use crate::device::Device;

on_each_device!(evicting_everything_frees_the_device, evicting_the_device_keeps_a_cards_data_in_ram);

fn tiers(pager: &Pager) -> Vec<Tier> {
    let tiers: Vec<_> = pager.memory_map().into_iter().flat_map(|layer| layer.blocks).collect();
    assert!(!tiers.is_empty(), "no block is in use");
    tiers
}

fn evicting_everything_frees_the_device(device: Device) {
    // The model is large beside what a driver allocates for itself.
    let (pager, weights) = (device.pager(), LARGE.weight_bytes().unwrap());
    let model = device.load(LARGE);
    let mut context = context(&model, flash_params(512, true).with_n_ubatch(32));
    let first = decode(&mut context, &tokens(1, 1));
    pager.wait_until_restored().unwrap();
    assert_adds_up(device, &pager);
    let (before, used) = (pager.stats(), device.driver_bytes());
    assert!(before.device_bytes > weights / 100 * 95 && before.device_scratch_bytes > 0, "{before:?}");
    assert!(before.device_bytes - before.kv_bytes < weights / 100 * 120, "{weights} bytes of weights: {before:?}");
    assert!(before.unpaged_bytes < weights / 100, "{:?}", pager.unpaged());

    let report = pager.evict_to(0).unwrap();
    let (after, freed) = (pager.stats(), used.saturating_sub(device.driver_bytes()));
    assert_complete(&report);
    assert_adds_up(device, &pager);
    assert_eq!((report.device_before, report.device_after), (on_device(&before), on_device(&after)));
    assert_eq!((after.kv_bytes, after.compressed_bytes, after.device_scratch_bytes), (0, 0, 0), "{after:?}");
    assert!(after.resident_bytes <= before.resident_bytes / 20, "{after:?}");
    // A device that lives in the process is charged only for pages that were touched, and the weights all were.
    let held = if device.is_emulated || !device.is_discrete() { weights } else { on_device(&before) };
    assert!(freed >= held / 100 * 95, "the driver got back {freed} of {held} bytes");

    context.clear_kv_cache();
    assert_identical(&first, &decode(&mut context, &tokens(1, 1)), "after the eviction");
}

fn evicting_the_device_keeps_a_cards_data_in_ram(device: Device) {
    // With tied embeddings, every weight is used by each pass.
    let spec = device.deep(Family::Qwen3).with_tied(true);
    let program = |steps: [&dyn Fn(); 3]| {
        let model = device.load(spec);
        let mut context = context(&model, flash_params(512, true));
        let mut all = decode(&mut context, &tokens(1, 8));
        for (round, step) in (2..).zip(steps) {
            step();
            all.extend(decode(&mut context, &tokens(round, 1)));
        }
        all
    };
    let expected = program([&|| (); 3]);

    let (pager, weights) = (device.pager(), spec.weight_bytes().unwrap());
    let read_before = std::cell::Cell::new(0);
    let free_the_device = || {
        pager.wait_until_restored().unwrap();
        let report = pager.evict_device_to(0).unwrap();
        assert_complete(&report);
        assert_adds_up(device, &pager);
        let stats = pager.stats();
        assert!(report.device_before > weights / 2 && on_device(&stats) <= device.floor(), "{report:?}");
        assert!(stats.weight_bytes > stats.device_bytes, "the host's own weights were evicted too: {stats:?}");
        if device.is_discrete() {
            assert!(stats.compressed_bytes > weights / 2 && stats.flash_bytes == 0, "{stats:?}");
            assert!(tiers(&pager).iter().all(|&tier| tier == Tier::Compressed), "{:?}", tiers(&pager));
        } else {
            assert!(stats.compressed_bytes == 0 && stats.flash_bytes > weights / 2, "{stats:?}");
            assert!(tiers(&pager).iter().all(|&tier| tier == Tier::Flash), "{:?}", tiers(&pager));
        }
        read_before.set(stats.bytes_read);
    };
    let then_free_the_ram_too = || {
        let read = pager.stats().bytes_read - read_before.get();
        assert!(if device.is_discrete() { read == 0 } else { read > weights / 2 }, "the return read {read} bytes");
        free_the_device();
        assert_complete(&pager.evict_to(0).unwrap());
        let stats = pager.stats();
        assert!(stats.compressed_bytes == 0 && stats.resident_bytes <= 2 * device.floor(), "{stats:?}");
    };
    let then_leave_little_ram = || {
        assert!(pager.stats().bytes_read - read_before.get() > weights / 2, "the return did not come from flash");
        let budget = pager.least_budget().max(weights / 2);
        pager.set_budget(Some(budget)).unwrap();
        assert_complete(&pager.evict_device_to(0).unwrap());
        let stats = pager.stats();
        assert!(stats.resident_bytes <= budget && on_device(&stats) <= device.floor(), "{budget}: {stats:?}");
    };
    let actual = program([&free_the_device, &then_free_the_ram_too, &then_leave_little_ram]);
    assert_identical(&expected, &actual, "through each tier");
}
