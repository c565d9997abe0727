//! Each kernel against ggml's CPU result, and the device's memory against its contract.
//!
//! The same tests run on PoCL, under Oclgrind (`.ci/oclgrind`) and on a GPU, where they add larger cases.

mod attention;
mod elementwise;
mod experts;
mod harness;
mod memory;
mod products;
mod rows;
mod setup;

use std::sync::LazyLock;

use super::Options;
use super::driver::{Facts, all_devices};
use super::ggml::Registration;
use super::gpu::Gpu;

fn facts() -> Facts {
    let devices = all_devices().expect("an OpenCL library is installed");
    devices.into_iter().min_by_key(|facts| !facts.is_gpu).expect("an OpenCL device is installed")
}

fn open(facts: &Facts, options: &Options) -> Registration {
    let gpu = Gpu::open(facts, options).expect("the device opens");
    let Facts { name, buffer_addresses, .. } = facts;
    let (style, shared) = (gpu.tuning.style, gpu.shares_memory);
    eprintln!("{name}: {style:?} kernels, shared memory: {shared}, fixed buffer addresses: {buffer_addresses}");
    Registration::new(gpu, "test")
}

/// The device as users get it. Oclgrind poses as a CPU here, so that it checks those kernels too.
fn native() -> Registration {
    static DEVICE: LazyLock<Registration> = LazyLock::new(|| {
        let facts = facts();
        open(&Facts { is_cpu: facts.is_cpu || is_simulated(), ..facts }, &Options::new())
    });
    *DEVICE
}

/// The device with a phone GPU's limits and kernels, and with plain buffers.
fn portable() -> Registration {
    static DEVICE: LazyLock<Registration> = LazyLock::new(|| {
        let facts = Facts { group_items: 256, local_bytes: 32 << 10, compute_units: 4, ..facts() };
        open(&facts, &Options::new().with_portable_kernels(true).with_plain_buffers(true))
    });
    *DEVICE
}

fn both() -> [Registration; 2] {
    [native(), portable()]
}

fn is_simulated() -> bool {
    facts().name.contains("Oclgrind")
}

/// Whether there is time for large cases and for every variant of a kernel.
fn is_real_gpu() -> bool {
    facts().is_gpu && !is_simulated()
}
