//! A ggml device that is the CPU's, but for its name, its type, and buffers that do not count as the host's.

use std::ffi::c_char;
use std::mem;

use llama_cpp_sys_2::*;
use llama_paging_sys as raw;

/// It is never freed.
pub(super) fn new() -> ggml_backend_dev_t {
    // SAFETY: the CPU's device and buffer type are statics of plain data, and in a registry zero is an absent callback.
    // The copies are leaked, and nothing else has their addresses yet.
    unsafe {
        let device = Box::into_raw(Box::new(cpu().cast::<raw::ggml_backend_device>().read()));
        let kind =
            Box::into_raw(Box::new(ggml_backend_cpu_buffer_type().cast::<raw::ggml_backend_buffer_type>().read()));
        let registry = Box::into_raw(Box::new(mem::zeroed::<raw::ggml_backend_reg>()));
        (*registry).iface.get_name = Some(name);

        (*kind).device = device.cast();
        (*kind).iface.get_name = Some(name);
        (*kind).iface.alloc_buffer = Some(alloc_buffer);
        (*kind).iface.is_host = None;

        ((*device).reg, (*device).context) = (registry.cast(), kind.cast());
        (*device).iface.get_name = Some(name);
        (*device).iface.get_description = Some(name);
        (*device).iface.get_memory = Some(memory);
        (*device).iface.get_type = Some(device_type);
        (*device).iface.get_props = Some(properties);
        (*device).iface.init_backend = Some(init_backend);
        (*device).iface.get_buffer_type = Some(buffer_type);
        (*device).iface.supports_buft = Some(supports_buffer_type);
        (*device).iface.buffer_from_host_ptr = None;
        device.cast()
    }
}

fn cpu() -> ggml_backend_dev_t {
    // SAFETY: the CPU back end is always registered.
    unsafe { ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) }
}

extern "C" fn name<T>(_: *mut T) -> *const c_char {
    c"Fake".as_ptr()
}

extern "C" fn device_type(_: ggml_backend_dev_t) -> ggml_backend_dev_type {
    GGML_BACKEND_DEVICE_TYPE_GPU
}

unsafe extern "C" fn memory(_: ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    let left = super::driver::free_bytes().min(u32::MAX.into()) as usize;
    // SAFETY: ggml passes places for both.
    unsafe { (*free, *total) = (left, left.saturating_add(super::used_bytes() as usize)) };
}

unsafe extern "C" fn properties(device: ggml_backend_dev_t, properties: *mut ggml_backend_dev_props) {
    // SAFETY: ggml passes our device, and properties that it has set to zero.
    unsafe {
        let properties = &mut *properties;
        (properties.name, properties.description, properties.type_) = (name(device), name(device), device_type(device));
        properties.caps.mmap_support = true;
        ggml_backend_dev_memory(device, &mut properties.memory_free, &mut properties.memory_total);
    }
}

unsafe extern "C" fn buffer_type(device: ggml_backend_dev_t) -> ggml_backend_buffer_type_t {
    // SAFETY: ggml passes our device, whose context is its buffer type.
    unsafe { (*device.cast::<raw::ggml_backend_device>()).context.cast() }
}

unsafe extern "C" fn supports_buffer_type(device: ggml_backend_dev_t, kind: ggml_backend_buffer_type_t) -> bool {
    // SAFETY: ggml passes our device.
    kind == unsafe { buffer_type(device) }
}

unsafe extern "C" fn alloc_buffer(kind: ggml_backend_buffer_type_t, size: usize) -> ggml_backend_buffer_t {
    // SAFETY: the CPU's buffer functions do not look at a buffer's type.
    unsafe {
        let buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        buffer.cast::<raw::ggml_backend_buffer>().as_mut().into_iter().for_each(|buffer| buffer.buft = kind);
        buffer
    }
}

unsafe extern "C" fn init_backend(device: ggml_backend_dev_t, parameters: *const c_char) -> ggml_backend_t {
    // SAFETY: the CPU's back end functions do not look at its device.
    unsafe {
        let backend = ggml_backend_dev_init(cpu(), parameters);
        if let Some(parts) = backend.cast::<raw::ggml_backend>().as_mut() {
            parts.device = device;
            parts.iface.get_name = Some(name);
            ggml_backend_cpu_set_n_threads(backend, 1);
        }
        backend
    }
}
