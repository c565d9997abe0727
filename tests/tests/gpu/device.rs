//! The devices that tests run on, and what differs between them.

use std::ffi::CString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use llama_cpp_sys_2 as ggml;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{LlamaBackendDevice, Pager, PagerConfig, fake_memory, list_llama_ggml_backend_devices};
use llama_paging_tests::*;

const PLUGIN: &str = "LLAMA_PAGING_TEST_BACKEND";

/// The way in which a device's memory is paged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// CUDA's way, over host pages and with the CPU's kernels.
    Fake,
    Cuda,
    /// As a discrete card, even on lavapipe.
    Vulkan,
    /// The pager's own pages, which Vulkan imports.
    Unified,
}

#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub kind: Kind,
    /// The index among ggml's devices.
    pub index: usize,
    /// Whether the kernels run on the CPU, where long prompts are slow.
    pub is_emulated: bool,
}

impl Device {
    pub fn fake() -> Self {
        Self { kind: Kind::Fake, index: fake_memory::register(), is_emulated: true }
    }

    /// A second fake, whose graphs are never cut.
    pub fn uncut_fake() -> Self {
        Self { index: fake_memory::register_uncut(), ..Self::fake() }
    }

    /// The first device of the plug-in that `LLAMA_PAGING_TEST_BACKEND` names, or with `built-in` of a Cargo feature's.
    pub fn plugin() -> Self {
        // A failure is kept as a value, so that every test gives the reason and not only the first.
        static LOADED: LazyLock<Result<LlamaBackendDevice, String>> = LazyLock::new(load_plugin);
        let found = LOADED.as_ref().unwrap_or_else(|reason| panic!("{reason}"));
        let kind = match found.backend.as_str() {
            "CUDA" => Kind::Cuda,
            "Vulkan" => Kind::Vulkan,
            other => panic!("{PLUGIN} names the {other} back end, and these tests need CUDA or Vulkan"),
        };
        Self { kind, index: found.index, is_emulated: found.description.contains("llvmpipe") }
    }

    /// The plug-in's device with unified memory, which only Vulkan has.
    pub fn unified() -> Option<Self> {
        let device = Self::plugin();
        if device.kind == Kind::Cuda {
            announce("SKIPPED on CUDA: unified memory needs the Vulkan plug-in");
            return None;
        }
        Some(Self { kind: Kind::Unified, ..device })
    }

    pub fn is_discrete(self) -> bool {
        self.kind != Kind::Unified
    }

    /// The least memory that a KV tensor takes once it is in use.
    pub fn granule(self) -> u64 {
        match self.kind {
            Kind::Fake => 64 << 10,
            Kind::Vulkan | Kind::Unified => 1 << 20,
            Kind::Cuda => 2 << 20,
        }
    }

    /// The most that an eviction may leave on the device, for the norms and biases that always stay.
    pub fn floor(self) -> u64 {
        if self.kind == Kind::Cuda { 2 * self.granule() } else { 256 << 10 }
    }

    /// A model of many layers that are each several granules, so that a share of it can be held.
    pub fn deep(self, family: Family) -> Spec {
        let ffn = if self.is_emulated { 512 } else { 8192 };
        Spec::tiny(family).with_shape(Shape { layers: 12, ffn, ..Shape::TINY })
    }

    /// The memory in use by a count that is not the pager's. Only a difference between two of these means anything.
    pub fn driver_bytes(self) -> u64 {
        match self.kind {
            Kind::Fake => fake_memory::used_bytes(),
            Kind::Unified => anonymous_bytes(),
            _ if self.is_emulated => crate::lavapipe::used_bytes(self.index),
            _ => {
                let listed = &list_llama_ggml_backend_devices()[self.index];
                (listed.memory_total - listed.memory_free) as u64
            }
        }
    }

    pub fn config(self) -> PagerConfig {
        pager_config().with_unified_memory(!self.is_discrete())
    }

    #[track_caller]
    pub fn pager(self) -> Pager {
        Pager::new(self.config()).expect("the pager starts")
    }

    pub fn model_params(self) -> LlamaModelParams {
        LlamaModelParams::default().with_devices(&[self.index]).expect("the device is registered")
    }

    #[track_caller]
    pub fn load(self, spec: Spec) -> LlamaModel {
        load_with(model_path(spec), &self.model_params())
    }
}

/// Loads a model with no device at all. With no layers offloaded, llama.cpp would still run long batches on one.
#[track_caller]
pub fn load_on_cpu(spec: Spec) -> LlamaModel {
    load_with(model_path(spec), &LlamaModelParams::default().with_devices(&[]).expect("no device is a valid choice"))
}

fn load_plugin() -> Result<LlamaBackendDevice, String> {
    let path = std::env::var_os(PLUGIN)
        .ok_or(format!("set {PLUGIN} to the path that `scripts/build-backend.sh vulkan` prints, or run `make test`"))?;
    if path == "built-in" {
        let is_gpu = |device: &LlamaBackendDevice| ["CUDA", "Vulkan"].contains(&device.backend.as_str());
        let found = list_llama_ggml_backend_devices().into_iter().find(is_gpu).ok_or("no built-in GPU was found")?;
        announce(&format!("the built-in back end runs on {}: {}", found.name, found.description));
        return Ok(found);
    }
    let first = list_llama_ggml_backend_devices().len();
    let name = CString::new(path.as_bytes()).expect("a variable holds no null byte");
    // SAFETY: the string outlives the call, and `exclusive` keeps other tests away from ggml's registry.
    if unsafe { ggml::ggml_backend_load(name.as_ptr()) }.is_null() {
        return Err(format!(
            "{PLUGIN} names {}, which does not load; LLAMA_PAGING_TEST_LOG=1 says why",
            path.display()
        ));
    }
    let found = list_llama_ggml_backend_devices().into_iter().nth(first);
    let found = found.ok_or(format!("{} finds no device; lavapipe needs GGML_VK_VISIBLE_DEVICES=0", path.display()))?;
    announce(&format!("the plug-in runs on {}: {}", found.name, found.description));
    Ok(found)
}

/// Prints past the test harness, which hides `eprintln!` in a test that passes.
fn announce(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}
