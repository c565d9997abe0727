//! A ggml device for OpenCL, whose weights and KV blocks the pager can evict and restore.
//!
//! ```no_run
//! use llama_paging::model::params::LlamaModelParams;
//!
//! let device = llama_paging::opencl::enable()?;
//! eprintln!("running on {}", device.name());
//! let params = device.model_params(LlamaModelParams::default());
//! # Ok::<(), llama_paging::opencl::OpenClError>(())
//! ```
//!
//! Only models that are loaded with such parameters use the device. It works with or without a pager.

mod allocation;
mod discovery;
mod driver;
mod error;
mod ggml;
mod gpu;
mod kv_codec;
mod lane;
mod meter;
mod ops;
mod paged;
mod plain;
mod profile;
mod programs;
mod slab;
mod slab_map;
mod staging;
#[cfg(test)]
mod tests;
mod tuning;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use discovery::{DeviceInfo, devices};
pub use error::OpenClError;
use ggml::Registration;
use llama_cpp_2::model::params::LlamaModelParams;
pub use profile::KernelTime;

use crate::sync::lock;

/// Which device [`enable_with`] opens, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    device: Option<usize>,
    cache_dir: Option<PathBuf>,
    plain_buffers: bool,
    portable_kernels: bool,
}

impl Options {
    /// The defaults: the first usable GPU, or else the first usable device of any kind.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the device that has this [`DeviceInfo::index`], and no other.
    #[must_use]
    pub fn with_device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    /// Keeps compiled kernels in this folder. The default is `llama-paging/opencl` in the user's cache folder,
    /// which an Android app does not have.
    #[must_use]
    pub fn with_cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// Uses plain buffers, as on a discrete card, even where memory could be shared with the CPU.
    #[must_use]
    pub fn with_plain_buffers(self, plain_buffers: bool) -> Self {
        Self { plain_buffers, ..self }
    }

    /// Uses the kernels that any GPU can run, even where there are faster ones for the device.
    #[must_use]
    pub fn with_portable_kernels(self, portable_kernels: bool) -> Self {
        Self { portable_kernels, ..self }
    }
}

/// An opened device. It stays open until the process ends.
#[derive(Clone, Copy)]
pub struct Device {
    registration: Registration,
    /// In ggml's list of devices.
    index: usize,
}

impl Device {
    /// What its driver calls it.
    #[must_use]
    pub fn name(&self) -> &str {
        &self.registration.gpu().facts.name
    }

    /// Makes `params` put all layers of a model, and their KV cache, on this device.
    #[must_use]
    pub fn model_params(&self, params: LlamaModelParams) -> LlamaModelParams {
        params.with_n_gpu_layers(i32::MAX as u32).with_devices(&[self.index]).expect("the device is registered")
    }

    /// Why a model failed to load on this device, or a decode failed on it, if the device was the cause.
    pub fn take_error(&self) -> Option<OpenClError> {
        lock(&self.registration.gpu().last_error).take()
    }

    /// Runs `work`, and returns the kernels that this thread launched meanwhile. Timing slows launches down.
    pub fn profile(&self, work: impl FnOnce()) -> Vec<KernelTime> {
        self.registration.gpu().profile.during(work)
    }

    /// The bytes of device memory in use now, by all models and contexts.
    #[must_use]
    pub fn allocated_bytes(&self) -> u64 {
        self.registration.gpu().allocated.load(std::sync::atomic::Ordering::Relaxed)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// Opens the first usable GPU, or else the first usable OpenCL device of any kind.
///
/// # Errors
///
/// As for [`enable_with`].
pub fn enable() -> Result<Device, OpenClError> {
    enable_with(&Options::new())
}

/// Opens a device and adds it to ggml's list. The same options give the same device again.
///
/// ggml does not lock that list: do not call this while another thread loads a model or makes a context.
///
/// # Errors
///
/// If there is no OpenCL library or no usable device. The error says why each device was refused.
pub fn enable_with(options: &Options) -> Result<Device, OpenClError> {
    static OPEN: Mutex<Vec<(Options, Device)>> = Mutex::new(Vec::new());
    if let Some(reason) = llama_paging_sys::UNPATCHED {
        return Err(OpenClError::NoDevice(format!("this build has stock llama.cpp: {reason}")));
    }
    let mut open = lock(&OPEN);
    if open.iter().any(|(_, device)| device.registration.gpu().is_inherited()) {
        return Err(OpenClError::NoDevice("OpenCL was in use when this process was forked".to_owned()));
    }
    if let Some((_, device)) = open.iter().find(|(known, _)| known == options) {
        return Ok(*device);
    }
    let registration = Registration::new(discovery::open(options)?, &format!("PagedOpenCL{}", open.len()));
    crate::memory::register(Arc::new(registration));
    let device = Device { registration, index: registration.publish() };
    open.push((options.clone(), device));
    Ok(device)
}
