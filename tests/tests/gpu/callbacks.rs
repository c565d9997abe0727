//! An app's `cb_eval` callback sees stock's tensors, though it cuts the graph where it likes.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};

use llama_cpp_sys_2::{self as ggml, ggml_tensor};
use llama_paging_tests::*;

use crate::checks::assert_survives;
use crate::device::Device;
use crate::small;

on_each_device!(a_callback_reads_each_layers_output);

thread_local! {
    static SEEN: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn read_layer_outputs(tensor: *mut ggml_tensor, ask: bool, _: *mut c_void) -> bool {
    // SAFETY: ggml passes a node, whose name ends with a null byte, and a layer's output is contiguous F32.
    unsafe {
        if ask {
            return CStr::from_ptr((*tensor).name.as_ptr()).to_bytes().starts_with(b"l_out");
        }
        let mut values = vec![0.0_f32; ggml::ggml_nelements(tensor) as usize];
        ggml::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, size_of_val(&values[..]));
        SEEN.with_borrow_mut(|seen| seen.extend(values));
    }
    true
}

fn a_callback_reads_each_layers_output(device: Device) {
    let spec = small(Family::Qwen3);
    assert_survives(device, "with a callback", |evict| {
        let context = RawContext::on_device(&model_path(spec), Some(device.index));
        let mut context = context.with_callback(Some(read_layer_outputs));
        let mut all = Vec::new();
        for (seed, count) in (0..).zip([40, 8, 1, 8, 1]) {
            all.extend(context.decode(&tokens(seed, count)));
            let seen = SEEN.take();
            assert!(seen.len() >= spec.shape.layers * spec.shape.width, "the callback saw {} values", seen.len());
            all.extend(seen);
            evict();
        }
        all
    });
}
