//! Lists the devices, and picks one.

use std::fmt;

use super::Options;
use super::driver::all_devices;
use super::error::{OpenClError, Result};
use super::gpu::Gpu;

/// An installed OpenCL device. Its `Display` is a few lines for people to read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its place in the list, for [`Options::with_device`].
    pub index: usize,
    /// What its driver calls it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is a GPU.
    pub is_gpu: bool,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Whether it has unified, fine-grained shared virtual memory, which restores write straight into.
    pub shares_memory: bool,
    /// Why it cannot be used, if it cannot.
    pub refusal: Option<String>,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, name, driver, .. } = self;
        let (kind, size) =
            (if self.is_gpu { "GPU" } else { "not a GPU" }, self.memory_bytes as f64 / f64::from(1 << 30));
        let memory = if self.shares_memory { "shared with the CPU" } else { "in plain buffers" };
        write!(formatter, "{index}: {name} ({kind})\n   {driver}\n   {size:.1} GiB, {memory}\n   ")?;
        match &self.refusal {
            Some(reason) => write!(formatter, "refused: {reason}"),
            None => write!(formatter, "usable"),
        }
    }
}

fn reason(error: OpenClError) -> String {
    match error {
        OpenClError::NoDevice(reason) => reason,
        other => other.to_string(),
    }
}

/// Lists the installed devices. Each is opened and runs a small kernel, to see whether it can be used.
///
/// # Errors
///
/// If there is no OpenCL library. With a library and no driver, the list is empty.
pub fn devices() -> Result<Vec<DeviceInfo>, OpenClError> {
    let listed = all_devices()?.into_iter().enumerate().map(|(index, facts)| DeviceInfo {
        index,
        refusal: Gpu::open(&facts, &Options::new()).err().map(reason),
        driver: format!("{} {}, OpenCL {}.{}", facts.platform, facts.driver, facts.version.0, facts.version.1),
        is_gpu: facts.is_gpu,
        memory_bytes: facts.memory_bytes,
        shares_memory: facts.can_share_memory(),
        name: facts.name,
    });
    Ok(listed.collect())
}

pub(super) fn open(options: &Options) -> Result<Gpu> {
    let all = all_devices()?;
    let mut candidates: Vec<_> = match options.device {
        _ if all.is_empty() => return Err(OpenClError::NoDevice("no OpenCL driver offers one".to_owned())),
        Some(index) if index >= all.len() => {
            return Err(OpenClError::NoDevice(format!("there is no device {index}; the last is {}", all.len() - 1)));
        }
        Some(index) => vec![&all[index]],
        None => all.iter().collect(),
    };
    candidates.sort_by_key(|facts| !facts.is_gpu);
    let mut refusals = Vec::new();
    for facts in candidates {
        match Gpu::open(facts, options) {
            Ok(gpu) => {
                refusals.iter().for_each(|refusal| tracing::warn!("using {}, because {refusal}", facts.name));
                return Ok(gpu);
            }
            Err(error) => refusals.push(format!("{} was refused: {}", facts.name, reason(error))),
        }
    }
    Err(OpenClError::NoDevice(refusals.join("; ")))
}
