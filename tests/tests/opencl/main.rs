//! Whole models on the OpenCL device. Its kernels are tested one by one inside the crate.

mod absence;
mod compact;
mod models;
mod paging;
#[cfg(feature = "mtmd")]
mod projectors;
mod sequences;

use std::path::Path;

use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::opencl::{self, Device, DeviceInfo, Options};
use llama_paging_tests::{load_with, relative_difference};

/// The device as users get it: on PoCL, with memory that is shared with the CPU.
fn device() -> Device {
    let device = opencl::enable().expect("an OpenCL device is installed");
    eprintln!("running on {}", device.name());
    device
}

/// That device, and the same with plain buffers, as on a discrete card.
fn both_kinds() -> [Device; 2] {
    [device(), opencl::enable_with(&Options::new().with_plain_buffers(true)).expect("plain buffers work")]
}

fn listing(device: Device) -> DeviceInfo {
    opencl::devices().unwrap().into_iter().find(|entry| entry.name == device.name()).expect("the device is listed")
}

fn quantised(params: LlamaContextParams, cache: KvCacheType) -> LlamaContextParams {
    params.with_type_k(cache).with_type_v(cache)
}

fn load_on(device: Device, path: impl AsRef<Path>) -> LlamaModel {
    load_with(path, &device.model_params(LlamaModelParams::default()))
}

/// Checks that no logit is further from the CPU's than `share` of the largest.
#[track_caller]
fn assert_close(on_cpu: &[f32], on_device: &[f32], share: f32, what: impl std::fmt::Display) {
    let difference = relative_difference(on_cpu, on_device);
    eprintln!("{what}: logits differ by {:.3}% of the largest", 100.0 * difference);
    assert!(difference <= share, "{what}: logits differ by {difference} of the largest");
}
