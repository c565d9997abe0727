//! Each family and weight type against the CPU, with no pager.

use std::ffi::{CStr, c_char, c_void};

use llama_cpp_sys_2::{ggml_log_level, llama_log_get, llama_log_set};
use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::opencl::OpenClError;
use llama_paging_models::{Family, Shape, Spec, Weights};
use llama_paging_tests::*;

use crate::{assert_close, device, load_on, quantised};

/// The logits of a prefill, a question and one token. The tokens are fixed, so that a near tie cannot part two runs.
fn logits(model: &LlamaModel, params: LlamaContextParams) -> Vec<f32> {
    let mut context = context(model, params);
    [270, 8, 1].into_iter().flat_map(|count| decode(&mut context, &tokens(count as u64, count))).collect()
}

fn compare(spec: Spec, params: &LlamaContextParams, share: f32) {
    let (model, mut on_device) = (load_on(device(), model_path(spec)), Vec::new());
    let kernels = device().profile(|| on_device = logits(&model, params.clone()));
    assert!(kernels.iter().any(|kernel| kernel.name.starts_with("mul_mat")), "{}: {kernels:?}", spec.name());
    assert_close(&logits(&load(spec), params.clone()), &on_device, share, spec.name());
}

/// llama.cpp's line about the graph of a new context, which says into how many parts the devices divide it.
fn graph_summary(model: &LlamaModel) -> String {
    unsafe extern "C" fn collect(_: ggml_log_level, text: *const c_char, log: *mut c_void) {
        // SAFETY: llama.cpp passes a string, and the pointer from below.
        unsafe { (*log.cast::<String>()).push_str(&CStr::from_ptr(text).to_string_lossy()) };
    }
    let (mut log, mut callback, mut data) = (String::new(), None, std::ptr::null_mut());
    // SAFETY: the caller's `exclusive` keeps other threads from logging, and the old callback is back before `log` is read.
    unsafe {
        llama_log_get(&raw mut callback, &raw mut data);
        llama_log_set(Some(collect), (&raw mut log).cast());
        drop(model.new_context(backend(), context_params(256)));
        llama_log_set(callback, data);
    }
    log.lines().find(|line| line.contains("splits = ")).expect("llama.cpp describes its graph").to_owned()
}

#[test]
fn dense_families_agree_with_the_cpu() {
    let _exclusive = exclusive();
    for family in [Family::Llama, Family::Qwen2, Family::Qwen3, Family::Exaone4, Family::Gemma3] {
        compare(Spec::tiny(family), &context_params(512), 0.01);
    }
}

#[test]
fn these_families_run_every_layer_on_the_device() {
    let _exclusive = exclusive();
    for family in [Family::Llama, Family::Qwen2, Family::Qwen3, Family::Exaone4, Family::Gemma3, Family::Qwen3Moe] {
        let model = load_on(device(), model_path(Spec::tiny(family)));
        let mut context = context(&model, context_params(256));
        let kernels = device().profile(|| drop(decode(&mut context, &tokens(0, 1))));
        let attention = kernels.iter().find(|kernel| matches!(kernel.name, "attention" | "attention_mma"));
        assert_eq!(attention.map(|kernel| kernel.launches), Some(Shape::TINY.layers as u64), "{family:?}: {kernels:?}");
        // The other part is the CPU looking the tokens up.
        let summary = graph_summary(&model);
        assert!(summary.contains("splits = 2,"), "{family:?}: {summary}");
    }
}

#[test]
fn quantised_weights_agree_with_the_cpu() {
    let _exclusive = exclusive();
    // The CPU rounds activations to eight bits for these, and the device does not.
    for weights in [Weights::Q8_0, Weights::Q4_0, Weights::Q5_0, Weights::Q5_K, Weights::Q4_K_M] {
        compare(Spec::tiny(Family::Qwen3).with_weights(weights), &context_params(512), 0.08);
    }
}

#[test]
fn operations_without_a_kernel_go_to_the_cpu() {
    let _exclusive = exclusive();
    for family in [Family::Lfm2, Family::DeepSeek2] {
        compare(Spec::tiny(family), &context_params(512), 0.05);
    }
}

#[test]
fn a_mixture_of_experts_agrees_with_the_cpu() {
    let _exclusive = exclusive();
    compare(Spec::tiny(Family::Qwen3Moe), &context_params(512), 0.01);
}

#[test]
fn quantised_caches_agree_with_the_cpu() {
    let _exclusive = exclusive();
    // A value that rounds the other way moves by a whole step.
    compare(Spec::tiny(Family::Qwen3), &quantised(context_params(512), KvCacheType::Q8_0), 0.02);
    compare(Spec::tiny(Family::Qwen3), &quantised(context_params(512), KvCacheType::Q4_0), 0.08);
    compare(Spec::tiny(Family::Qwen3), &flash_params(512, false).with_type_k(KvCacheType::Q8_0), 0.02);
}

#[test]
fn attention_works_with_flash_attention_off() {
    let _exclusive = exclusive();
    compare(Spec::tiny(Family::Llama), &flash_params(512, false), 0.01);
}

#[test]
fn a_cache_type_without_kernels_is_an_error() {
    let _exclusive = exclusive();
    let model = load_on(device(), model_path(Spec::tiny(Family::Llama)));
    let mut context = context(&model, context_params(256).with_type_k(KvCacheType::Q5_1));
    assert!(context.decode(&mut LlamaBatch::get_one(&tokens(0, 2)).unwrap()).is_err());
    let error = device().take_error();
    assert!(matches!(&error, Some(OpenClError::Unsupported(what)) if what.contains("must be F16")), "{error:?}");
}

#[test]
fn a_model_that_does_not_ask_for_the_device_stays_on_the_cpu() {
    let _exclusive = exclusive();
    let (device, spec) = (device(), Spec::tiny(Family::Llama));
    let (before, mut by_default) = (device.allocated_bytes(), Vec::new());
    let model = load_with(model_path(spec), &LlamaModelParams::default());
    assert_eq!(device.profile(|| by_default = logits(&model, context_params(512))), []);
    assert_eq!(device.allocated_bytes(), before);
    assert_identical(&logits(&load(spec), context_params(512)), &by_default, "default parameters");
}
