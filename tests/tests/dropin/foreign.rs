//! Memory of a kind that the pager does not know, as CUDA's or Metal's would be, is left alone and reported.
//!
//! The stand-in is host memory under another name. llama-cpp-2 cannot ask for it, so this uses the C API.

use std::ffi::{CString, c_char};

use llama_cpp_sys_2::*;
use llama_paging_tests::*;

use crate::small;

unsafe extern "C" fn name(_: ggml_backend_buffer_type_t) -> *const c_char {
    c"Elsewhere".as_ptr()
}

/// Puts the FFN's matrices in the foreign memory, and decodes twice.
fn talk(between: impl Fn()) -> Vec<f32> {
    let path = CString::new(model_path(small(Family::Llama)).into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the buffer type is the CPU's in all but name, and it and the overrides outlive the model. Each pointer
    // is checked before use and freed once.
    unsafe {
        let mut foreign = ggml_backend_cpu_buffer_type().cast::<llama_paging_sys::ggml_backend_buffer_type>().read();
        foreign.iface.get_name = Some(name);
        let overrides = [
            llama_model_tensor_buft_override {
                pattern: c"ffn_(up|gate|down)".as_ptr(),
                buft: (&raw mut foreign).cast(),
            },
            std::mem::zeroed(),
        ];
        let params = llama_model_params { tensor_buft_overrides: overrides.as_ptr(), ..llama_model_default_params() };
        let model = llama_model_load_from_file(path.as_ptr(), params);
        assert!(!model.is_null());
        let params = llama_context_params { n_threads: 1, n_threads_batch: 1, ..llama_context_default_params() };
        let context = llama_init_from_model(model, params);
        assert!(!context.is_null());
        for round in 0..2 {
            let mut input: Vec<_> = tokens(round, 20).into_iter().map(|token| token.0).collect();
            assert_eq!(llama_decode(context, llama_batch_get_one(input.as_mut_ptr(), 20)), 0);
            between();
        }
        let logits = std::slice::from_raw_parts(llama_get_logits_ith(context, -1), Shape::TINY.vocabulary).to_vec();
        llama_free(context);
        llama_model_free(model);
        logits
    }
}

#[test]
fn foreign_memory_keeps_working_beside_paged_memory() {
    let _exclusive = exclusive();
    let expected = talk(|| {});
    let pager = pager();
    let logits = talk(|| {
        pager.evict_to(0).unwrap();
        let (unpaged, stats) = (pager.unpaged(), pager.stats());
        // Three F16 matrices in each layer.
        let Shape { layers, width, ffn, .. } = small(Family::Llama).shape;
        let ffn_bytes = (layers * 3 * width * ffn * 2) as u64;
        assert!(
            matches!(&unpaged[..], [one] if one.reason.contains("Elsewhere") && one.bytes >= ffn_bytes),
            "{unpaged:?}"
        );
        assert!(stats.unpaged_bytes >= ffn_bytes && stats.flash_bytes > ffn_bytes, "{stats:?}");
    });
    assert_identical(&expected, &logits, "foreign memory");
    assert_eq!(pager.stats().unpaged_bytes, 0);
}
