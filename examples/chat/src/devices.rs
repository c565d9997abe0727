//! `llama-paging devices`: what `--device` can name.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::{LlamaBackendDevice, LlamaBackendDeviceType, opencl};
use llama_paging_flags::{Device, DeviceArgs, gpus};

use crate::logs;

pub fn list(plugin: Option<PathBuf>) -> Result<String> {
    logs::install(false);
    let _backend = LlamaBackend::init()?;
    // A plug-in that offers no device is an error here for the same reasons as in a chat.
    Device::open(&DeviceArgs { backend: plugin, ..DeviceArgs::default() })?;
    let mut entries: Vec<_> = gpus().iter().map(describe).collect();
    match opencl::devices() {
        Ok(devices) => entries.extend(devices.iter().map(ToString::to_string)),
        Err(error) if entries.is_empty() => return Err(error.into()),
        // Someone who has a GPU to use does not need OpenCL.
        Err(_) => {}
    }
    ensure!(!entries.is_empty(), "no OpenCL device was found, and no other GPU; --backend loads a plug-in for one");
    Ok(entries.iter().map(|entry| format!("{}\n", entry.trim_end())).collect())
}

fn describe(gpu: &LlamaBackendDevice) -> String {
    let LlamaBackendDevice { name, description, backend, .. } = gpu;
    let kind = if gpu.device_type == LlamaBackendDeviceType::IntegratedGpu { "integrated GPU" } else { "GPU" };
    let [total, free] = [gpu.memory_total, gpu.memory_free].map(|bytes| HumanBytes(bytes as u64));
    format!("{name}: {description} ({kind})\n   llama.cpp's {backend} back end\n   {total}, {free} free")
}
