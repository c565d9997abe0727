//! Finds the device that the flags ask for.

use anyhow::{Context, Result, anyhow, bail, ensure};
use llama_cpp_sys_2 as ggml;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{LlamaBackendDevice, LlamaBackendDeviceType, opencl};

use crate::args::{ALL_LAYERS, DeviceArgs, Kind};
use crate::plugin::load_plugin;

/// One of llama.cpp's GPU back ends.
struct Backend {
    kind: Kind,
    /// The name under which ggml registers it.
    registered: &'static str,
    name: &'static str,
    feature: &'static str,
    is_built_in: bool,
}

const BACKENDS: [Backend; 3] = [
    Backend {
        kind: Kind::Cuda,
        registered: "CUDA",
        name: "CUDA",
        feature: "cuda",
        is_built_in: cfg!(feature = "cuda"),
    },
    Backend {
        kind: Kind::Vulkan,
        registered: "Vulkan",
        name: "Vulkan",
        feature: "vulkan",
        is_built_in: cfg!(feature = "vulkan"),
    },
    Backend {
        kind: Kind::Metal,
        registered: "MTL",
        name: "Metal",
        feature: "metal",
        // llama.cpp builds Metal on a Mac whether or not it is asked to.
        is_built_in: cfg!(any(feature = "metal", target_os = "macos")),
    },
];

/// Where a model's layers go.
#[derive(Clone, Debug)]
pub struct Device {
    place: Place,
    layers: u32,
}

#[derive(Clone, Debug)]
enum Place {
    Cpu,
    Opencl(opencl::Device),
    Gpu(LlamaBackendDevice),
}

impl Device {
    /// Loads the plug-in, if there is one, and picks the first device of the kind. llama.cpp must have been started.
    pub fn open(args: &DeviceArgs) -> Result<Self> {
        args.check()?;
        let layers = args.gpu_layers.unwrap_or(ALL_LAYERS);
        Ok(match args.kind() {
            Kind::Cpu => Self { place: Place::Cpu, layers: 0 },
            Kind::Opencl => Self { place: Place::Opencl(opencl::enable().context("cannot use OpenCL")?), layers },
            _ => Self { place: Place::Gpu(find_gpu(args)?), layers },
        })
    }

    /// Places a model on this device and on no other.
    pub fn model_params(&self, params: LlamaModelParams) -> Result<LlamaModelParams> {
        let params = match &self.place {
            // Without an empty list, llama.cpp would send large batches to a GPU that is built in.
            Place::Cpu => params.with_devices(&[])?,
            Place::Opencl(device) => device.model_params(params),
            Place::Gpu(gpu) => params.with_devices(&[gpu.index])?,
        };
        Ok(params.with_n_gpu_layers(self.layers))
    }

    /// The device, for people.
    pub fn name(&self) -> String {
        match &self.place {
            Place::Cpu => "the CPU".to_owned(),
            Place::Opencl(device) => device.name().to_owned(),
            Place::Gpu(gpu) => format!("{} ({})", gpu.description, gpu.backend),
        }
    }

    /// The most layers that go on the device.
    pub fn layers(&self) -> u32 {
        self.layers
    }

    /// Whether the model runs on the processor alone.
    pub fn is_cpu(&self) -> bool {
        matches!(self.place, Place::Cpu)
    }

    /// This project's OpenCL device, if that is the one.
    pub fn opencl(&self) -> Option<opencl::Device> {
        if let Place::Opencl(device) = self.place { Some(device) } else { None }
    }

    /// ggml's entry for the device, if it belongs to one of llama.cpp's GPU back ends.
    pub fn gpu(&self) -> Option<&LlamaBackendDevice> {
        if let Place::Gpu(gpu) = &self.place { Some(gpu) } else { None }
    }

    /// The memory in use on such a GPU as its driver reports it, which may include that of other processes.
    pub fn used_bytes(&self) -> Option<u64> {
        let (index, mut free, mut total) = (self.gpu()?.index, 0, 0);
        // SAFETY: ggml listed a device at this index, and nothing here unloads a back end.
        unsafe { ggml::ggml_backend_dev_memory(ggml::ggml_backend_dev_get(index), &raw mut free, &raw mut total) };
        Some(total.saturating_sub(free) as u64)
    }
}

/// The GPUs that are registered with ggml, with discrete cards first.
pub fn gpus() -> Vec<LlamaBackendDevice> {
    let mut devices = llama_paging::list_llama_ggml_backend_devices();
    devices.retain(|device| {
        matches!(device.device_type, LlamaBackendDeviceType::Gpu | LlamaBackendDeviceType::IntegratedGpu)
    });
    devices.sort_by_key(|device| device.device_type != LlamaBackendDeviceType::Gpu);
    devices
}

fn find_gpu(args: &DeviceArgs) -> Result<LlamaBackendDevice> {
    let wanted = BACKENDS.iter().find(|backend| backend.kind == args.kind());
    let first_of = |backend: &str| gpus().into_iter().find(|gpu| gpu.backend == backend);
    if let Some(path) = &args.backend {
        let loaded = load_plugin(path)?;
        if let Some(Backend { registered, name, .. }) = wanted {
            ensure!(loaded == *registered, "{} is a {loaded} back end, and --device asks for {name}", path.display());
        }
        return first_of(&loaded).ok_or_else(|| no_device(&loaded));
    }
    let Some(Backend { registered, name, feature, is_built_in, .. }) = wanted else {
        let gpu = gpus().into_iter().next().ok_or_else(no_gpu);
        return if args.offloads() { gpu.context("-ngl needs a GPU") } else { gpu };
    };
    match first_of(registered) {
        Some(gpu) => Ok(gpu),
        None if *is_built_in => Err(no_device(name)),
        None => bail!(
            "this build has no {name} back end; name a plug-in such as libggml-{feature}.so with --backend, \
             or build with --features {feature}"
        ),
    }
}

fn no_gpu() -> anyhow::Error {
    match BACKENDS.iter().find(|backend| backend.is_built_in) {
        Some(backend) => no_device(backend.name),
        None => anyhow!(
            "this build has none of llama.cpp's GPU back ends; name a plug-in with --backend, \
             or build with --features cuda, vulkan or metal"
        ),
    }
}

fn no_device(backend: &str) -> anyhow::Error {
    anyhow!("the {backend} back end found no device; check that there is a GPU and that its driver is installed")
}
