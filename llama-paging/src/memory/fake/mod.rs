//! A discrete card for tests, on which any call can be made to fail.
//!
//! It takes CUDA's route, over host pages and with the CPU's kernels. Memory that is not mapped traps, and fresh memory
//! holds NaNs.

mod device;
mod driver;

use std::sync::{Arc, Mutex, OnceLock};

use llama_cpp_sys_2 as ggml;

pub use driver::{set_capacity, used_bytes};

use super::Cuts;
use super::gpu::Gpu;
use crate::error::{PagerError, Result};
use crate::sync::lock;

/// A call that the pager makes on a kind of memory, and that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Making a buffer.
    Allocate,
    /// Backing some of it with memory.
    Commit,
    /// Copying bytes out.
    Read,
    /// Copying bytes in.
    Write,
}

type Rule = Arc<dyn Fn(Call) -> bool + Send + Sync>;

static RULE: Mutex<Option<Rule>> = Mutex::new(None);

/// Has each call fail for which `fails` says so. It may also block the call, or panic.
pub fn set_rule(fails: impl Fn(Call) -> bool + Send + Sync + 'static) {
    *lock(&RULE) = Some(Arc::new(fails));
}

fn attempt(call: Call) -> Result<()> {
    let rule = lock(&RULE).clone();
    if rule.is_some_and(|fails| fails(call)) {
        Err(PagerError::Device(format!("{call:?} was made to fail")))
    } else {
        Ok(())
    }
}

/// Adds the card to ggml's devices, unless it is there, and returns its index. Models then use it by default.
pub fn register() -> usize {
    static INDEX: OnceLock<usize> = OnceLock::new();
    *INDEX.get_or_init(|| add(Cuts::BetweenLayers))
}

/// The same for a second card, whose graphs are never cut, as Metal's are not. The two share their memory.
pub fn register_uncut() -> usize {
    static INDEX: OnceLock<usize> = OnceLock::new();
    *INDEX.get_or_init(|| add(Cuts::Nowhere))
}

fn add(cuts: Cuts) -> usize {
    let device = device::new();
    // SAFETY: the device is never freed.
    unsafe {
        let (buffer_type, driver) = (ggml::ggml_backend_dev_buffer_type(device), driver::FakeDriver::default());
        super::register(Arc::new(Gpu::mapped(buffer_type, Arc::new(driver), cuts)));
        ggml::ggml_backend_device_register(device);
        ggml::ggml_backend_dev_count() - 1
    }
}
