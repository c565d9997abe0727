//! Stock's way back after it has freed its model and context, in a process that keeps its back end.
//!
//! llama-cpp-2 has no setting for direct I/O, so this uses llama.cpp's C interface.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, ensure};
use llama_cpp_sys_2 as llama;
use llama_paging_flags::Device;
use llama_paging_harness::process::{next_request, reply};
use serde_json::json;

use super::protocol::{Decoded, LoadMode, Request, Setup};
use super::session::{hash, seeded_tokens};
use crate::os::files;

/// Answers the requests that follow `Close`, until the input ends.
pub(super) fn serve(setup: &Setup, device: &Device) -> Result<()> {
    while let Some(request) = next_request()? {
        reply(match request {
            Request::Reload { mode, state, question } => {
                reload(setup, device, mode, &state, question).map(|answer| json!(answer))
            }
            request => Err(anyhow!("the model was closed before {request:?}")),
        })?;
    }
    Ok(())
}

/// The time runs from the start of loading until the question's logits can be read.
fn reload(setup: &Setup, device: &Device, mode: LoadMode, state: &Path, question: u32) -> Result<Decoded> {
    let start = Instant::now();
    thread::scope(|scope| {
        if mode == LoadMode::ReadAhead {
            // llama.cpp reads the same files, and reports what is wrong with them.
            scope.spawn(|| [setup.model.as_path(), state].into_iter().try_for_each(files::read_ahead).ok());
        }
        let mut stock = Stock::load(setup, device, mode)?;
        let position = stock.load_state(state, setup.cells as usize)?;
        let logits = stock.ask(position, question)?;
        Ok(Decoded { seconds: start.elapsed().as_secs_f64(), logits: hash(logits) })
    })
}

/// Neither pointer is null once `load` has returned it.
struct Stock {
    model: *mut llama::llama_model,
    context: *mut llama::llama_context,
}

impl Stock {
    fn load(setup: &Setup, device: &Device, mode: LoadMode) -> Result<Self> {
        let path = CString::new(setup.model.as_os_str().as_bytes())?;
        let index = device.gpu().context("this worker has no GPU")?.index;
        let load_mode = match mode {
            LoadMode::Mmap | LoadMode::ReadAhead => llama::LLAMA_LOAD_MODE_MMAP,
            LoadMode::NoMmap => llama::LLAMA_LOAD_MODE_NONE,
            LoadMode::DirectIo => llama::LLAMA_LOAD_MODE_DIRECT_IO,
        };
        let n_gpu_layers = device.layers().try_into()?;
        // SAFETY: ggml listed a device at `index`. The list ends with a null, and llama.cpp copies it while loading.
        let model = unsafe {
            let mut devices = [llama::ggml_backend_dev_get(index), ptr::null_mut()];
            let devices = devices.as_mut_ptr();
            let params =
                llama::llama_model_params { devices, n_gpu_layers, load_mode, ..llama::llama_model_default_params() };
            llama::llama_model_load_from_file(path.as_ptr(), params)
        };
        ensure!(!model.is_null(), "cannot load {}", setup.model.display());

        // SAFETY: the model is alive, and `drop` frees the context first.
        let context = unsafe {
            let params = llama::llama_context_params {
                n_ctx: setup.cells,
                n_threads: setup.threads.into(),
                n_threads_batch: setup.threads.into(),
                flash_attn_type: llama::LLAMA_FLASH_ATTN_TYPE_ENABLED,
                swa_full: setup.swa_full,
                ..llama::llama_context_default_params()
            };
            llama::llama_init_from_model(model, params)
        };
        let stock = Self { model, context };
        ensure!(!context.is_null(), "cannot make a context of {} tokens", setup.cells);
        Ok(stock)
    }

    /// Returns the number of tokens in the state.
    fn load_state(&mut self, state: &Path, capacity: usize) -> Result<usize> {
        let path = CString::new(state.as_os_str().as_bytes())?;
        let (mut tokens, mut count) = (vec![0; capacity], 0);
        // SAFETY: the context is alive, and `tokens` has room for `capacity`.
        let read = unsafe {
            llama::llama_state_seq_load_file(
                self.context,
                path.as_ptr(),
                0,
                tokens.as_mut_ptr(),
                capacity,
                &raw mut count,
            )
        };
        ensure!(read > 0, "cannot load {}", state.display());
        Ok(count)
    }

    fn ask(&mut self, position: usize, count: u32) -> Result<&[f32]> {
        // SAFETY: the model is alive, and so is its vocabulary.
        let vocabulary = unsafe { llama::llama_vocab_n_tokens(llama::llama_model_get_vocab(self.model)) };
        let mut tokens: Vec<_> = seeded_tokens(position, count, vocabulary).iter().map(|token| token.0).collect();
        let count = count.try_into()?;
        // SAFETY: the context is alive, and the batch points at `count` tokens that outlive the call.
        let status =
            unsafe { llama::llama_decode(self.context, llama::llama_batch_get_one(tokens.as_mut_ptr(), count)) };
        ensure!(status == 0, "a decode failed with status {status}");
        // SAFETY: the last token of such a batch has a logit for each token of the vocabulary. They stay until the
        // next call on the context, which the borrow prevents.
        Ok(unsafe { std::slice::from_raw_parts(llama::llama_get_logits_ith(self.context, -1), vocabulary as usize) })
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        // SAFETY: neither is used again, and llama.cpp accepts a null context.
        unsafe {
            llama::llama_free(self.context);
            llama::llama_model_free(self.model);
        }
    }
}
