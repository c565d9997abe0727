//! Eviction gives memory back, and never changes an answer.

use std::sync::Mutex;
use std::time::Duration;

use llama_paging::context::params::KvCacheType;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{Layer, Pager, PagerConfig};
use llama_paging_tests::*;

use crate::disk::{Disk, Kind};

#[test]
fn the_real_model_answers_bit_for_bit_after_any_eviction() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let run = |between: &mut dyn FnMut()| {
        let model = load_with(real_model_path(), &LlamaModelParams::default());
        let mut context = context(&model, context_params(1024).with_n_threads(2).with_n_threads_batch(2));
        converse(&mut context, 300, between)
    };
    let stock = run(&mut || ());

    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    let mut shares = [0, 25, 50, 75].into_iter();
    let paged = run(&mut || {
        let target = pager.stats().resident_bytes * shares.next().unwrap() / 100;
        let report = pager.evict_to(target).unwrap();
        assert!(report.shortfall.is_none(), "{report:?}");
        assert!(report.resident_after <= target.max(1 << 20), "{report:?} for {target}");
        assert!(report.resident_after + (8 << 20) >= target, "{report:?} gave back too much for {target}");
    });
    assert_eq!(shares.next(), None);
    assert_identical(&stock, &paged, "SmolLM2");
}

#[cfg(target_os = "linux")]
#[test]
fn the_system_gets_the_memory_back_page_cache_included() {
    let (_exclusive, folder) = (exclusive(), scratch());
    // A copy of its own, so that no other process keeps it in the cache.
    let path = folder.path().join("model.gguf");
    std::fs::copy(real_model_path(), &path).unwrap();
    std::fs::File::open(&path).unwrap().sync_all().unwrap();
    let before_loading = anonymous_bytes();
    let charged = || anonymous_bytes().saturating_sub(before_loading) + cached_bytes(&path);

    let pager = Pager::new(PagerConfig::new(&folder)).unwrap();
    let model = load_with(&path, &LlamaModelParams::default());
    let mut context = context(&model, context_params(2048).with_n_threads_batch(2));
    decode(&mut context, &tokens(0, 300));
    let (loaded, counted) = (charged(), pager.stats().resident_bytes);
    assert!(counted <= loaded && counted > loaded * 4 / 5, "the pager counts {counted} of {loaded}");

    // Another reader puts the whole file in the page cache.
    std::fs::read(&path).unwrap();
    pager.evict_to(0).unwrap();
    println!("{loaded} bytes fell to {}", charged());
    assert!(charged() <= loaded / 5);
    assert_eq!(cached_bytes(&path), 0);
}

#[test]
fn late_layers_go_first_and_a_lower_target_restores_nothing() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let pager = Pager::new(PagerConfig::new(&folder).with_compressed_tier(false)).unwrap();
    let model = load(Spec::tiny(Family::Llama).with_shape(Shape { layers: 16, ..Shape::TINY }));
    let mut context = context(&model, context_params(512));
    decode(&mut context, &tokens(0, 8));
    let before = pager.stats();
    for quarters in [3, 2, 1] {
        pager.evict_to((before.weight_bytes + before.kv_bytes) * quarters / 4).unwrap();
        let blocks = pager.memory_map().into_iter().filter(|layer| matches!(layer.layer, Layer::Block(_)));
        let resident: Vec<bool> = blocks.map(|layer| layer.weights_resident > 0).collect();
        assert!(resident[0] && !resident[15] && resident.is_sorted_by(|early, late| early >= late), "{resident:?}");
    }
    assert_eq!(pager.stats().bytes_read, before.bytes_read);
}

#[test]
fn full_blocks_are_written_behind_unless_that_is_switched_off() {
    let _exclusive = exclusive();
    for write_behind in [true, false] {
        let folder = scratch();
        let pager =
            Pager::new(PagerConfig::new(&folder).with_write_behind(write_behind).with_compressed_tier(false)).unwrap();
        let model = load(Spec::tiny(Family::Llama));
        let mut context = context(&model, context_params(1024));
        decode(&mut context, &tokens(0, 600));
        let row_of_blocks = pager.stats().kv_bytes / 3;
        let behind = if write_behind { 2 * row_of_blocks } else { 0 };
        assert!(eventually(|| pager.idle_for() > Duration::from_secs(1) && pager.stats().bytes_written == behind));
        assert_eq!(pager.evict_to(0).unwrap().written_bytes, 3 * row_of_blocks - behind);
        pager.wait_until_restored().unwrap();
        assert_eq!(pager.evict_to(0).unwrap().written_bytes, 0);
    }
}

#[test]
fn on_slow_flash_exact_kv_is_kept_compressed() {
    let (_exclusive, folder, disk) = (exclusive(), scratch(), Disk::new());
    let spec = Spec::tiny(Family::Llama).with_shape(Shape { layers: 16, kv_heads: 4, ..Shape::TINY });
    let stock = converse(&mut context(&load(spec), context_params(1024)), 900, || ());
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
    let one_queue = Mutex::new(());
    disk.set_rule(move |operation| {
        let _in_queue = (operation.kind != Kind::Write).then(|| one_queue.lock())?;
        // 40 MB/s.
        std::thread::sleep(Duration::from_nanos(25 * (operation.range.end - operation.range.start)));
        None
    });
    let mut most_compressed = 0;
    let paged = converse(&mut context(&load(spec), context_params(1024)), 900, || {
        let before = pager.stats();
        let target = (before.weight_bytes + before.kv_bytes) / 2;
        assert!(pager.evict_to(target).unwrap().resident_after <= target);
        most_compressed = most_compressed.max(pager.stats().compressed_bytes);
    });
    assert!(most_compressed > 0);
    assert_identical(&stock, &paged, "the compressed tier");
}

/// Small enough for an emulator, where it runs with 16 KiB pages too.
#[test]
fn blocks_that_share_pages_survive_eviction_and_a_shift() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let shape = Shape { layers: 2, width: 64, ffn: 64, heads: 1, kv_heads: 1, head_size: 64, ..Shape::TINY };
    let spec = Spec::tiny(Family::Llama).with_shape(shape).with_weights(Weights::Q4_0).with_tied(false);
    let quantised = context_params(768).with_type_k(KvCacheType::Q8_0).with_type_v(KvCacheType::Q4_0);
    for params in [quantised, flash_params(768, false)] {
        let run = |evict: &dyn Fn()| {
            let model = load(spec);
            let mut context = context(&model, params.clone());
            let mut logits = converse(&mut context, 270, evict);
            context.kv_cache_seq_rm(0, None, Some(260)).unwrap();
            context.kv_cache_seq_add(0, Some(260), None, -260).unwrap();
            evict();
            logits.extend(decode(&mut context, &tokens(2, 4)));
            logits
        };
        let stock = run(&|| ());
        let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
        let evict = || {
            pager.evict_to(0).unwrap();
            assert_eq!(pager.stats().kv_bytes, 0);
        };
        assert_identical(&stock, &run(&evict), "shared pages");
    }
}
