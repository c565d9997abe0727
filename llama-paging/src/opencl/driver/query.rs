//! What the installed devices say about themselves.

use cl3::ext::*;

use super::Handle;
use crate::opencl::error::{OpenClError, Result};

/// The properties of a device that matter here. One that the driver withholds is zero or empty.
#[derive(Clone, Debug)]
pub(in crate::opencl) struct Facts {
    pub device: Handle,
    pub name: String,
    pub platform: String,
    pub driver: String,
    /// Of OpenCL.
    pub version: (u32, u32),
    pub is_gpu: bool,
    /// Whether kernels run on this process's own threads and memory.
    pub is_cpu: bool,
    pub available: bool,
    pub has_compiler: bool,
    pub little_endian: bool,
    pub has_long: bool,
    pub fine_grained_svm: bool,
    /// Whether its memory is the host's RAM.
    pub unified_memory: bool,
    /// Whether it has `cl_ext_buffer_device_address`, and so promises that a plain buffer keeps its address.
    pub buffer_addresses: bool,
    pub compute_units: usize,
    pub group_items: usize,
    pub local_bytes: u64,
    pub memory_bytes: u64,
    pub allocation_bytes: u64,
    /// NVIDIA's major compute capability, or zero.
    pub nvidia_generation: u64,
}

impl Facts {
    fn of(device: cl_device_id, platform: cl_platform_id) -> Self {
        let data = |name| cl3::device::get_device_data(device, name).unwrap_or_default();
        let number = |name| data(name).iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        let (version, extensions) = (text(data(CL_DEVICE_VERSION)), text(data(CL_DEVICE_EXTENSIONS)));
        let mut digits = version.split([' ', '.']).skip(1).map(|part| part.parse().unwrap_or(0));
        let is_gpu = number(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU != 0;
        let is_nvidia = extensions.contains("cl_nv_device_attribute_query");
        Self {
            device: Handle(device),
            name: text(data(CL_DEVICE_NAME)),
            platform: text(cl3::platform::get_platform_data(platform, CL_PLATFORM_NAME).unwrap_or_default()),
            driver: text(data(CL_DRIVER_VERSION)),
            version: (digits.next().unwrap_or(0), digits.next().unwrap_or(0)),
            is_gpu,
            is_cpu: !is_gpu && number(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU != 0,
            available: number(CL_DEVICE_AVAILABLE) != 0,
            has_compiler: number(CL_DEVICE_COMPILER_AVAILABLE) != 0,
            little_endian: number(CL_DEVICE_ENDIAN_LITTLE) != 0,
            has_long: text(data(CL_DEVICE_PROFILE)) == "FULL_PROFILE" || extensions.contains("cles_khr_int64"),
            fine_grained_svm: number(CL_DEVICE_SVM_CAPABILITIES) & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0,
            unified_memory: number(CL_DEVICE_HOST_UNIFIED_MEMORY) != 0,
            buffer_addresses: extensions.contains("cl_ext_buffer_device_address"),
            compute_units: number(CL_DEVICE_MAX_COMPUTE_UNITS).max(1) as usize,
            group_items: number(CL_DEVICE_MAX_WORK_GROUP_SIZE) as usize,
            local_bytes: number(CL_DEVICE_LOCAL_MEM_SIZE),
            memory_bytes: number(CL_DEVICE_GLOBAL_MEM_SIZE),
            allocation_bytes: number(CL_DEVICE_MAX_MEM_ALLOC_SIZE),
            nvidia_generation: if is_nvidia { number(CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) } else { 0 },
        }
    }

    pub fn takes_system_ram(&self) -> bool {
        self.is_cpu || self.unified_memory
    }

    /// A discrete AMD card has fine-grained SVM too, but that is the host's RAM, which kernels read over the bus.
    pub fn can_share_memory(&self) -> bool {
        self.fine_grained_svm && self.takes_system_ram()
    }
}

pub(super) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim().to_owned()
}

/// Every device of every platform, in the library's order.
pub(in crate::opencl) fn all_devices() -> Result<Vec<Facts>> {
    cl3::load_library().as_ref().map_err(|error| OpenClError::NoLibrary(error.to_string()))?;
    // Some loaders and drivers are not safe against two first calls at once.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = crate::sync::lock(&ONE_AT_A_TIME);
    let platforms = match cl3::platform::get_platform_ids() {
        Ok(platforms) => platforms,
        Err(CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        Err(code) => return Err(OpenClError::Call { call: "clGetPlatformIDs", code }),
    };
    let devices_of = |platform| {
        let devices = cl3::device::get_device_ids(platform, CL_DEVICE_TYPE_ALL).unwrap_or_default();
        devices.into_iter().map(move |device| Facts::of(device, platform))
    };
    Ok(platforms.into_iter().flat_map(devices_of).collect())
}
