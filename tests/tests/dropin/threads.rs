//! Several models and contexts at work on several threads, while another evicts.

use std::time::Duration;

use llama_paging::context::params::LlamaContextParams;
use llama_paging::model::LlamaModel;
use llama_paging_tests::*;

use crate::{Layout, small};

fn specs() -> [Spec; 2] {
    [small(Family::Llama), small(Family::Qwen3Moe).with_weights(Weights::Q4_0)]
}

fn params(round: usize) -> LlamaContextParams {
    Layout::F16[round % 2].params(512).with_n_ubatch(32)
}

/// Makes, uses and drops contexts.
fn work(model: &LlamaModel, worker: usize) -> Vec<f32> {
    let talk = |round: usize| converse(&mut context(model, params(round)), 100 + 60 * worker, || {});
    (0..3).flat_map(talk).collect()
}

/// Two workers share the first model, a third has the second, and a fourth loads and drops its own.
fn work_side_by_side(mut meanwhile: impl FnMut()) -> Vec<f32> {
    let models = &specs().map(load);
    std::thread::scope(|scope| {
        let workers = [0, 1, 2, 3].map(|worker| {
            scope.spawn(move || match worker {
                3 => specs().into_iter().flat_map(|spec| work(&load(spec), 0)).collect(),
                _ => work(&models[worker / 2], worker + 1),
            })
        });
        while !workers.iter().all(|worker| worker.is_finished()) {
            meanwhile();
            std::thread::sleep(Duration::from_millis(2));
        }
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn evictions_land_during_decodes() {
    let _exclusive = exclusive();
    assert_like_stock("four workers", |evict| work_side_by_side(evict));
}

#[test]
fn evictions_land_during_restores() {
    let _exclusive = exclusive();
    let expected = work_side_by_side(|| {});
    let pager = pager();
    let mut released = 0;
    let logits = work_side_by_side(|| {
        let report = pager.evict_to(0).unwrap();
        released += report.resident_before.saturating_sub(report.resident_after);
        pager.prefetch();
        pager.evict_to(pager.stats().working_set_bytes / 3).unwrap();
    });
    assert_identical(&expected, &logits, "four workers");
    assert!(released > specs()[0].weight_bytes().unwrap(), "only {released} bytes were evicted");
}

#[test]
fn workers_share_a_small_budget() {
    let _exclusive = exclusive();
    let expected = work_side_by_side(|| {});
    let pager = pager();
    let least = {
        let models = specs().map(load);
        let mut contexts = [0, 0, 1, 1].map(|model| context(&models[model], params(1)));
        contexts.iter_mut().for_each(|context| drop(decode(context, &tokens(1, 280))));
        pager.least_budget()
    };
    // Contexts that compute at the same time each need their compute buffers, which are under 512 KiB here.
    pager.set_budget(Some(least + 3 * (512 << 10))).unwrap();
    let before = pager.stats().bytes_read;
    assert_identical(&expected, &work_side_by_side(|| {}), "four workers");
    let size: u64 = specs().iter().map(|spec| spec.weight_bytes().unwrap()).sum();
    assert!(pager.stats().bytes_read - before > 4 * size, "nothing was streamed: {:?}", pager.stats());
}

#[test]
fn a_context_moves_between_threads() {
    let _exclusive = exclusive();
    assert_like_stock("moved", |evict| {
        let model = load(specs()[0]);
        let mut context =
            std::thread::scope(|scope| scope.spawn(|| context(&model, context_params(512))).join().unwrap());
        let rounds = (0..4).flat_map(|round| {
            evict();
            std::thread::scope(|scope| scope.spawn(|| decode(&mut context, &tokens(round, 100))).join().unwrap())
        });
        rounds.collect()
    });
}

/// Recurrent state of this size would have a token's pass hold its weights, for which the eviction would wait.
#[test]
fn a_callback_between_nodes_can_evict_and_read_weights() {
    use llama_cpp_sys_2::{GGML_OP_MUL_MAT, ggml_backend_tensor_get, ggml_tensor};

    static PAGER: std::sync::OnceLock<llama_paging::Pager> = std::sync::OnceLock::new();
    unsafe extern "C" fn after_products(node: *mut ggml_tensor, ask: bool, _: *mut std::ffi::c_void) -> bool {
        // SAFETY: ggml passes a node, and a matrix has more than 16 bytes.
        unsafe {
            if !ask && let Some(pager) = PAGER.get() {
                pager.evict_to(0).unwrap();
                ggml_backend_tensor_get((*node).src[0], [0u8; 16].as_mut_ptr().cast(), 0, 16);
            }
            !ask || (*node).op == GGML_OP_MUL_MAT
        }
    }
    in_own_process(|_| {
        let path = model_path(Spec::tiny(Family::Mamba2).with_shape(Shape { width: 1024, layers: 4, ..Shape::TINY }));
        let load = || RawContext::from_path(&path).with_callback(Some(after_products));
        let expected = load().decode(&tokens(1, 1));
        let pager = PAGER.get_or_init(pager);
        let mut context = load();
        pager.wait_until_restored().unwrap();
        assert_identical(&expected, &context.decode(&tokens(1, 1)), "with a callback");
    });
}
