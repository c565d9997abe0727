//! The ggml device, its buffer type and its back end.

use std::ffi::{CString, c_char};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use llama_cpp_sys_2::*;
use llama_paging_sys as raw;

use super::buffer::{self, Storage};
use super::{Graph, Node, guarded};
use crate::error::{PagerError, Result as PagerResult};
use crate::memory::{BufferRequest, Capabilities, DeviceStaging, Memory, Provider, Scratch};
use crate::opencl::gpu::Gpu;
use crate::opencl::ops;
use crate::opencl::paged::Paged;
use crate::opencl::plain::Plain;

/// A device type that llama.cpp has no name for. It gives every GPU and accelerator to models that did not ask for
/// one; this device it uses only when told to. The value is within the range of the C++ enum.
const ON_REQUEST: ggml_backend_dev_type = 7;

static GUID: ggml_guid = *b"llama-paging/ocl";

/// What ggml keeps pointers to. It is never freed, and never changes once it is built.
struct Parts {
    device: raw::ggml_backend_device,
    buffer_type: raw::ggml_backend_buffer_type,
    registry: raw::ggml_backend_reg,
    name: CString,
    description: CString,
    gpu: Arc<Gpu>,
}

// SAFETY: its pointers lead only to itself, and nothing writes through them.
unsafe impl Sync for Parts {}

/// An opened device as a ggml device.
#[derive(Clone, Copy)]
pub(in crate::opencl) struct Registration(&'static Parts);

impl Registration {
    pub fn new(gpu: Gpu, name: &str) -> Self {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        // SAFETY: these are C structs, in which zero is a null pointer or an absent callback.
        let (device, buffer_type, registry) = unsafe { mem::zeroed() };
        let (name, description) = (text(name), text(&gpu.facts.name));
        let address =
            Box::into_raw(Box::new(Parts { device, buffer_type, registry, name, description, gpu: gpu.into() }));
        // SAFETY: the box is leaked, and nothing else has its address yet.
        let parts = unsafe { &mut *address };

        parts.registry.api_version = raw::GGML_BACKEND_API_VERSION as _;
        parts.registry.context = address.cast();
        parts.registry.iface.get_name = Some(registry_name);
        parts.registry.iface.get_device_count = Some(device_count);
        parts.registry.iface.get_device = Some(registry_device);

        parts.buffer_type.context = address.cast();
        parts.buffer_type.device = (&raw mut parts.device).cast();
        parts.buffer_type.iface.get_name = Some(buffer_type_name);
        parts.buffer_type.iface.alloc_buffer = Some(alloc_buffer);
        parts.buffer_type.iface.get_alignment = Some(alignment);
        parts.buffer_type.iface.get_max_size = Some(max_size);

        parts.device.context = address.cast();
        parts.device.reg = (&raw mut parts.registry).cast();
        parts.device.iface.get_name = Some(device_name);
        parts.device.iface.get_description = Some(device_description);
        parts.device.iface.get_memory = Some(device_memory);
        parts.device.iface.get_type = Some(device_type);
        parts.device.iface.get_props = Some(device_properties);
        parts.device.iface.init_backend = Some(init_backend);
        parts.device.iface.get_buffer_type = Some(device_buffer_type);
        parts.device.iface.supports_op = Some(supports_op);
        parts.device.iface.supports_buft = Some(supports_buffer_type);
        Self(parts)
    }

    /// Adds the device to ggml's list, and returns its index there.
    pub fn publish(self) -> usize {
        // SAFETY: the device lasts for ever.
        unsafe {
            ggml_backend_device_register(self.device());
            ggml_backend_dev_count() - 1
        }
    }

    pub fn gpu(self) -> &'static Arc<Gpu> {
        &self.0.gpu
    }

    pub fn device(self) -> ggml_backend_dev_t {
        ptr::from_ref(&self.0.device).cast_mut().cast()
    }

    pub fn buffer_type(self) -> ggml_backend_buffer_type_t {
        ptr::from_ref(&self.0.buffer_type).cast_mut().cast()
    }

    /// # Safety
    ///
    /// `device` is that of a registration.
    unsafe fn of(device: ggml_backend_dev_t) -> Self {
        // SAFETY: a registration's device has its leaked `Parts` as its context.
        Self(unsafe { &*(*device.cast::<raw::ggml_backend_device>()).context.cast() })
    }
}

impl Provider for Registration {
    fn owns(&self, buffer_type: ggml_backend_buffer_type_t) -> bool {
        buffer_type == self.buffer_type()
    }

    fn capabilities(&self) -> Capabilities {
        self.gpu().capabilities()
    }

    fn reads_compact_blocks(&self) -> bool {
        true
    }

    fn allocate(&self, request: &BufferRequest<'_>) -> PagerResult<(ggml_backend_buffer_t, Arc<dyn Memory>)> {
        if self.gpu().is_inherited() {
            return Err(PagerError::Forked);
        }
        let paged = Arc::new(Paged::new(self.gpu(), request.spans)?);
        Ok((buffer::new(self.buffer_type(), self.gpu(), Storage::Paged(paged.clone()), request.len()), paged))
    }

    fn scratch(&self, buffer: ggml_backend_buffer_t) -> Option<Arc<dyn Scratch>> {
        // SAFETY: the pager passes a live buffer, and its contents are read only once it is known to be ours.
        unsafe {
            let is_mine = buffer::is_ours(buffer) && self.owns(ggml_backend_buffer_get_type(buffer));
            match &is_mine.then(|| buffer::contents(buffer))?.0.storage {
                Storage::Plain(plain) => Some(plain.clone()),
                Storage::Paged(_) => None,
            }
        }
    }

    fn staging(&self) -> Option<Arc<dyn DeviceStaging>> {
        Some(self.gpu().clone())
    }
}

extern "C" fn registry_name(_: ggml_backend_reg_t) -> *const c_char {
    c"PagedOpenCL".as_ptr()
}

extern "C" fn device_count(_: ggml_backend_reg_t) -> usize {
    1
}

unsafe extern "C" fn registry_device(registry: ggml_backend_reg_t, _: usize) -> ggml_backend_dev_t {
    // SAFETY: ggml passes our registry, whose context is its `Parts`.
    Registration(unsafe { &*(*registry.cast::<raw::ggml_backend_reg>()).context.cast() }).device()
}

unsafe extern "C" fn buffer_type_name(kind: ggml_backend_buffer_type_t) -> *const c_char {
    // SAFETY: ggml passes our buffer type.
    unsafe { device_name(ggml_backend_buft_get_device(kind)) }
}

unsafe extern "C" fn alloc_buffer(kind: ggml_backend_buffer_type_t, size: usize) -> ggml_backend_buffer_t {
    // SAFETY: ggml passes our buffer type.
    let gpu = unsafe { Registration::of(ggml_backend_buft_get_device(kind)) }.gpu();
    if gpu.is_inherited() {
        return ptr::null_mut();
    }
    buffer::new(kind, gpu, Storage::Plain(Arc::new(Plain::new(gpu, size))), size)
}

extern "C" fn alignment(_: ggml_backend_buffer_type_t) -> usize {
    128
}

unsafe extern "C" fn max_size(kind: ggml_backend_buffer_type_t) -> usize {
    // SAFETY: ggml passes our buffer type.
    let gpu = unsafe { Registration::of(ggml_backend_buft_get_device(kind)) }.gpu();
    usize::try_from(gpu.facts.allocation_bytes).unwrap_or(usize::MAX)
}

unsafe extern "C" fn device_name(device: ggml_backend_dev_t) -> *const c_char {
    // SAFETY: ggml passes our device.
    unsafe { Registration::of(device) }.0.name.as_ptr()
}

unsafe extern "C" fn device_description(device: ggml_backend_dev_t) -> *const c_char {
    // SAFETY: ggml passes our device.
    unsafe { Registration::of(device) }.0.description.as_ptr()
}

unsafe extern "C" fn device_memory(device: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes our device, and places for the answers.
    unsafe {
        let gpu = Registration::of(device).gpu();
        *total = gpu.facts.memory_bytes as usize;
        *free = gpu.capacity().saturating_sub(gpu.allocated.load(Relaxed)) as usize;
    }
}

extern "C" fn device_type(_: ggml_backend_dev_t) -> ggml_backend_dev_type {
    ON_REQUEST
}

unsafe extern "C" fn device_properties(device: ggml_backend_dev_t, properties: *mut ggml_backend_dev_props) {
    // SAFETY: ggml passes our device, and properties that it has set to zero.
    unsafe {
        let properties = &mut *properties;
        (properties.name, properties.description) = (device_name(device), device_description(device));
        properties.type_ = ON_REQUEST;
        properties.caps.mmap_support = true;
        device_memory(device, &mut properties.memory_free, &mut properties.memory_total);
    }
}

unsafe extern "C" fn device_buffer_type(device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    // SAFETY: ggml passes our device.
    unsafe { Registration::of(device) }.buffer_type()
}

unsafe extern "C" fn supports_buffer_type(device: ggml_backend_dev_t, kind: ggml_backend_buffer_type_t) -> bool {
    // SAFETY: ggml passes our device.
    unsafe { Registration::of(device) }.owns(kind)
}

unsafe extern "C" fn supports_op(_: ggml_backend_dev_t, tensor: *const ggml_tensor) -> bool {
    // SAFETY: ggml passes a live tensor, whose buffer is null or alive.
    let found = unsafe { Node::new(tensor).map(|node| (node, buffer::is_ours(node.root().buffer))) };
    // The scheduler aborts if no device takes a write into our memory. Taking it makes that a failed graph.
    found.is_some_and(|(node, writes_here)| writes_here || guarded(|| Ok(ops::supports(node))).unwrap_or(false))
}

extern "C" fn init_backend(device: ggml_backend_dev_t, _: *const c_char) -> ggml_backend_t {
    // SAFETY: a C struct, in which zero is a null pointer or an absent callback.
    let mut backend: raw::ggml_backend = unsafe { mem::zeroed() };
    backend.guid = ptr::from_ref(&GUID).cast_mut();
    backend.device = device;
    backend.iface.get_name = Some(backend_name);
    backend.iface.free = Some(free_backend);
    backend.iface.graph_compute = Some(graph_compute);
    backend.iface.graph_optimize = Some(graph_optimize);
    Box::into_raw(Box::new(backend)).cast()
}

unsafe extern "C" fn backend_name(backend: ggml_backend_t) -> *const c_char {
    // SAFETY: ggml passes one of our back ends.
    unsafe { device_name(ggml_backend_get_device(backend)) }
}

unsafe extern "C" fn free_backend(backend: ggml_backend_t) {
    // SAFETY: ggml calls this once, on a back end from `init_backend`.
    drop(unsafe { Box::from_raw(backend.cast::<raw::ggml_backend>()) });
}

/// Waits for the results, because a failure that showed only in `synchronize` could not be reported.
unsafe extern "C" fn graph_compute(backend: ggml_backend_t, graph: *mut ggml_cgraph) -> ggml_status {
    // SAFETY: ggml passes one of our back ends, and a graph that stays as it is during the call.
    let (gpu, graph) = unsafe { (Registration::of(ggml_backend_get_device(backend)).gpu(), Graph::new(graph)) };
    guarded(|| ops::compute(gpu, graph))
        .map_err(|error| gpu.report(error))
        .map_or(GGML_STATUS_FAILED, |()| GGML_STATUS_SUCCESS)
}

/// Keeps the allocator from putting the result of a fused kernel on top of one of its inputs.
unsafe extern "C" fn graph_optimize(
    _: ggml_backend_t,
    graph: *mut ggml_cgraph,
    parameters: *mut raw::ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes a graph that stays as it is during the call, and takes pairs of its tensors.
    unsafe {
        let Some(keep) = (*parameters).add_alloc_dep else { return };
        for (input, until) in ops::inputs_to_keep(Graph::new(graph)) {
            keep((*parameters).user_data, input.as_ptr(), until.as_ptr());
        }
    }
}
