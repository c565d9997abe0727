//! The C struct within [`LlamaModelParams`], which llama-cpp-2 keeps private.

use std::io;
use std::mem::offset_of;
use std::pin::Pin;

use llama_cpp_2::model::params::{LLAMA_CPP_MAX_DEVICES, LlamaModelParams};
use llama_cpp_sys_2 as ggml;

/// The fields of `LlamaModelParams` in the pinned release. One compiler lays out both alike, though it does not promise to.
#[allow(dead_code)]
struct Twin {
    params: ggml::llama_model_params,
    kv_overrides: Vec<ggml::llama_model_kv_override>,
    buft_overrides: Vec<ggml::llama_model_tensor_buft_override>,
    devices: Pin<Box<[ggml::ggml_backend_dev_t; LLAMA_CPP_MAX_DEVICES]>>,
    tensor_split: Vec<f32>,
    progress_callback: Option<Box<dyn FnMut(f32) -> bool>>,
}

const _: () = assert!(size_of::<Twin>() == size_of::<LlamaModelParams>());
const _: () = assert!(align_of::<Twin>() == align_of::<LlamaModelParams>());

fn place_in(params: &LlamaModelParams) -> *const ggml::llama_model_params {
    std::ptr::from_ref(params).wrapping_byte_add(offset_of!(Twin, params)).cast()
}

/// Its pointers are valid for as long as `params` is borrowed.
pub(super) fn raw(params: &LlamaModelParams) -> io::Result<ggml::llama_model_params> {
    const MARKS: (i32, i32) = (0x5EED_1234, 0x0DD5_4321);
    let marked = LlamaModelParams::default().with_n_gpu_layers(MARKS.0 as u32).with_main_gpu(MARKS.1);
    // SAFETY: both places lie within `marked`, and are aligned. Once they are found to hold the marks, the struct is there.
    unsafe {
        if ((*place_in(&marked)).n_gpu_layers, (*place_in(&marked)).main_gpu) != MARKS {
            return Err(io::Error::other("the compiler has laid out LlamaModelParams in an unexpected way"));
        }
        Ok(*place_in(params))
    }
}
