//! The calls of llama.cpp's C API that llama-cpp-2 does not wrap.

use std::ffi::CString;
use std::path::Path;
use std::ptr::null_mut;

use llama_cpp_sys_2 as llama;
use llama_paging::token::LlamaToken;

/// A model and a context of 256 cells on it.
pub struct RawContext {
    model: *mut llama::llama_model,
    context: *mut llama::llama_context,
}

fn params() -> llama::llama_context_params {
    // SAFETY: the call has no preconditions.
    let defaults = unsafe { llama::llama_context_default_params() };
    llama::llama_context_params { n_ctx: 256, n_threads: 1, n_threads_batch: 1, ..defaults }
}

impl RawContext {
    /// Loads a model on the CPU.
    pub fn from_path(path: &Path) -> Self {
        Self::on_device(path, None)
    }

    /// Loads a model on the ggml device with this index, or on the CPU.
    pub fn on_device(path: &Path, index: Option<usize>) -> Self {
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: ggml checks the index, the list of devices ends with null, and it and the path outlive the load.
        Self::new(unsafe {
            let mut devices = [index.map_or(null_mut(), |index| llama::ggml_backend_dev_get(index)), null_mut()];
            let defaults = llama::llama_model_default_params();
            let params = llama::llama_model_params { devices: devices.as_mut_ptr(), ..defaults };
            llama::llama_model_load_from_file(path.as_ptr(), params)
        })
    }

    /// Loads through a stream that has no descriptor. The stream and its bytes are gone before the model is used.
    #[cfg(unix)]
    pub fn from_memory(mut bytes: Vec<u8>) -> Self {
        // SAFETY: `bytes` outlives the stream, which is closed once the load has returned.
        let model = unsafe {
            let stream = libc::fmemopen(bytes.as_mut_ptr().cast(), bytes.len(), c"r".as_ptr());
            let load_mode = llama::LLAMA_LOAD_MODE_NONE;
            let params = llama::llama_model_params { load_mode, ..llama::llama_model_default_params() };
            let model = llama::llama_model_load_from_file_ptr(stream.cast(), params);
            libc::fclose(stream);
            model
        };
        drop(bytes);
        Self::new(model)
    }

    /// Replaces the context with one that calls `callback` between nodes.
    pub fn with_callback(mut self, callback: llama::ggml_backend_sched_eval_callback) -> Self {
        // SAFETY: the model is alive, and the old context is not used again.
        unsafe {
            llama::llama_free(self.context);
            self.context =
                llama::llama_init_from_model(self.model, llama::llama_context_params { cb_eval: callback, ..params() });
        }
        self
    }

    fn new(model: *mut llama::llama_model) -> Self {
        assert!(!model.is_null(), "the model did not load");
        // SAFETY: the model has just been loaded.
        let context = unsafe { llama::llama_init_from_model(model, params()) };
        assert!(!context.is_null(), "the context was not made");
        Self { model, context }
    }

    /// Appends tokens to sequence 0, and returns the last one's logits.
    pub fn decode(&mut self, tokens: &[LlamaToken]) -> Vec<f32> {
        self.try_decode(tokens).expect("the decode works")
    }

    /// The same, with llama.cpp's code for a failure.
    pub fn try_decode(&mut self, tokens: &[LlamaToken]) -> Result<Vec<f32>, i32> {
        let mut tokens: Vec<_> = tokens.iter().map(|token| token.0).collect();
        // SAFETY: the batch borrows `tokens`, and a decode that succeeds leaves a whole row of logits.
        unsafe {
            let batch = llama::llama_batch_get_one(tokens.as_mut_ptr(), tokens.len() as i32);
            let (code, len) =
                (llama::llama_decode(self.context, batch), llama::llama_vocab_n_tokens(self.vocabulary()));
            if code != 0 {
                return Err(code);
            }
            Ok(std::slice::from_raw_parts(llama::llama_get_logits_ith(self.context, -1), len as usize).to_vec())
        }
    }

    /// The model's vocabulary, which lasts as long as this value.
    pub fn vocabulary(&self) -> *const llama::llama_vocab {
        // SAFETY: the model is alive.
        unsafe { llama::llama_model_get_vocab(self.model) }
    }

    /// The whole state of the context.
    pub fn state(&self) -> Vec<u8> {
        // SAFETY: the context is alive, and llama.cpp is told the buffer's length.
        unsafe {
            let mut bytes = vec![0; llama::llama_state_get_size(self.context)];
            assert_eq!(llama::llama_state_get_data(self.context, bytes.as_mut_ptr(), bytes.len()), bytes.len());
            bytes
        }
    }

    /// Loads a whole state, and says whether that worked.
    pub fn set_state(&mut self, bytes: &[u8]) -> bool {
        // SAFETY: the context is alive, and llama.cpp is told the buffer's length.
        unsafe { llama::llama_state_set_data(self.context, bytes.as_ptr(), bytes.len()) > 0 }
    }
}

impl Drop for RawContext {
    fn drop(&mut self) {
        // SAFETY: this value owns both, and frees the context before its model.
        unsafe {
            llama::llama_free(self.context);
            llama::llama_model_free(self.model);
        }
    }
}
