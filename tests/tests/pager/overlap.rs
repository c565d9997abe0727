//! A decode computes on what is there while the rest is restored.

use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;

use llama_paging::{Activity, Layer, Pager, PagerConfig, Tier};
use llama_paging_tests::*;

use crate::disk::{Disk, Kind};

#[test]
fn early_layers_compute_while_a_late_layers_restore_is_held_back() {
    let (_exclusive, folder, disk) = (exclusive(), scratch(), Disk::new());
    let spec = Spec::tiny(Family::Llama).with_tied(false).with_shape(Shape { layers: 6, ..Shape::TINY });
    let ask = |before_question: &dyn Fn(), meanwhile: &(dyn Fn() + Sync)| {
        let model = load(spec);
        let mut context = context(&model, context_params(512));
        decode(&mut context, &tokens(0, 300));
        before_question();
        thread::scope(|scope| {
            scope.spawn(meanwhile);
            decode(&mut context, &tokens(1, 8))
        })
    };
    let stock = ask(&|| (), &|| ());

    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
    let gate = Arc::new((Mutex::new(false), Condvar::new()));
    let stalled_before = OnceLock::new();
    let hold_the_last_layer = || {
        stalled_before.set(pager.stats().stalled).unwrap();
        pager.evict_to(0).unwrap();
        let in_last_layer = tensor_offset(&model_path(spec), "blk.5.ffn_up.weight") + 8192;
        let gate = gate.clone();
        disk.set_rule(move |operation| {
            if operation.kind == Kind::ReadModel && operation.range.contains(&in_last_layer) {
                drop(gate.1.wait_while(gate.0.lock().unwrap(), |open| !*open));
            }
            None
        });
    };
    let watch_then_open = || {
        let computed =
            |layer| pager.timeline().iter().any(|span| (span.activity, span.layer) == (Activity::Compute, layer));
        let reached_the_gate = eventually(|| computed(Layer::Block(4)));
        let (passed_the_gate, map) = (computed(Layer::Block(5)), pager.memory_map());
        *gate.0.lock().unwrap() = true;
        gate.1.notify_all();
        assert!(reached_the_gate && !passed_the_gate);
        assert_eq!(map.iter().find(|layer| layer.layer == Layer::Block(5)).unwrap().weights_resident, 0);
    };
    assert_identical(&stock, &ask(&hold_the_last_layer, &watch_then_open), "held back");
    assert!(pager.stats().stalled > stalled_before.into_inner().unwrap());
}

fn tensor_offset(path: &std::path::Path, name: &str) -> u64 {
    use llama_cpp_sys_2 as ggml;
    let [path, name] = [path.to_str().unwrap(), name].map(|text| std::ffi::CString::new(text).unwrap());
    // SAFETY: the strings outlive the calls, and the context is freed last.
    unsafe {
        let gguf = ggml::gguf_init_from_file(
            path.as_ptr(),
            ggml::gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() },
        );
        let offset = ggml::gguf_get_data_offset(gguf)
            + ggml::gguf_get_tensor_offset(gguf, ggml::gguf_find_tensor(gguf, name.as_ptr()));
        ggml::gguf_free(gguf);
        offset as u64
    }
}

#[test]
fn after_a_prefetch_a_decode_reads_nothing_and_waits_for_nothing() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    let model = load(Spec::tiny(Family::Qwen3).with_tied(true));
    let mut context = context(&model, context_params(1024));
    decode(&mut context, &tokens(0, 600));
    pager.evict_to(0).unwrap();
    assert!(pager.stats().flash_bytes > 0);

    pager.prefetch();
    let is_back = |layer: &llama_paging::LayerMap| {
        layer.weights_resident == layer.weights_total && layer.blocks == vec![Tier::Resident; layer.blocks.len()]
    };
    assert!(eventually(|| pager.memory_map().iter().all(is_back)));
    let before = pager.stats();
    decode(&mut context, &tokens(1, 8));
    let after = pager.stats();
    assert_eq!((after.bytes_read, after.stalled, after.flash_bytes), (before.bytes_read, before.stalled, 0));
}
