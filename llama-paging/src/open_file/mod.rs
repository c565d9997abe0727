//! Loads a model from a file that is already open.

mod params;
mod stream;

use std::fs::File;
use std::{io, ptr};

use llama_cpp_2::LlamaModelLoadError;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_sys_2 as ggml;

use self::stream::with_stream;

/// Why [`load_from_open_file`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenFileError {
    /// It is a pipe, a socket or a folder. Android's cloud providers may hand out pipes.
    #[error("it is not a regular file; copy the model to one")]
    NotAFile,
    /// The offset and the length do not lie within the file.
    #[error("{len} bytes at offset {offset} do not lie within a file of {file_len} bytes")]
    #[allow(missing_docs)]
    OutOfRange { offset: u64, len: u64, file_len: u64 },
    /// No valid GGUF begins at the offset. llama.cpp's log has the details.
    #[error("no valid GGUF begins at offset {offset}; in an archive it has to be stored without compression")]
    #[allow(missing_docs)]
    NotGguf { offset: u64 },
    /// The model goes on past the length.
    #[error("the model takes {needed} bytes, and has only {len}")]
    #[allow(missing_docs)]
    Truncated { needed: u64, len: u64 },
    /// It is one part of a model that is split over several files.
    #[error("it is one of {0} parts of a model; load those by their path, or merge them")]
    Split(u16),
    /// The file cannot be read.
    #[error("cannot read the model: {0}")]
    Io(#[from] io::Error),
    /// llama.cpp refused the model, or the progress callback cancelled the load.
    #[error(transparent)]
    Load(#[from] LlamaModelLoadError),
}

/// Loads the GGUF that takes `len` bytes of `file` from `offset`, or with `None` the rest of it, as Android's file
/// picker and assets give it. Otherwise it is like [`LlamaModel::load_from_file`], with or without a pager.
///
/// The file may be closed afterwards, and its position is left as it was. Weights are restored fastest if the offset is
/// a multiple of 32.
pub fn load_from_open_file(
    _backend: &LlamaBackend,
    file: &File,
    offset: u64,
    len: Option<u64>,
    params: &LlamaModelParams,
) -> Result<LlamaModel, OpenFileError> {
    let file_len = Some(file.metadata()?).filter(|found| found.is_file()).ok_or(OpenFileError::NotAFile)?.len();
    let len = len.unwrap_or(file_len.saturating_sub(offset));
    if offset.checked_add(len).is_none_or(|end| end > file_len) {
        return Err(OpenFileError::OutOfRange { offset, len, file_len });
    }
    // SAFETY: the stream is open.
    let header = with_stream(file, offset, |stream| unsafe { Header::read(stream) })?;
    let header = header.ok_or(OpenFileError::NotGguf { offset })?;
    // llama.cpp would take whatever follows in the file for the missing weights.
    if header.end > offset + len {
        return Err(OpenFileError::Truncated { needed: header.end - offset, len });
    }
    if header.parts > 1 {
        return Err(OpenFileError::Split(header.parts));
    }

    let mut raw = params::raw(params)?;
    // SAFETY: the buffer type is static.
    let alignment = unsafe { ggml::ggml_backend_buft_get_alignment(ggml::ggml_backend_cpu_buffer_type()) };
    // llama.cpp cannot use a mapping in which the tensors are not aligned.
    if !header.data_offset.is_multiple_of(alignment as u64) {
        raw.load_mode = if params.use_mlock() { ggml::LLAMA_LOAD_MODE_MLOCK } else { ggml::LLAMA_LOAD_MODE_NONE };
        raw.lazy_mode = ggml::LLAMA_LAZY_MODE_OFF;
    }
    // SAFETY: the stream is open, and `params` owns all that `raw` points to. The model keeps no use of the stream.
    let model =
        with_stream(file, offset, |stream| unsafe { ggml::llama_model_load_from_file_ptr(stream.cast(), raw) })?;
    let model = ptr::NonNull::new(model).ok_or(LlamaModelLoadError::NullResult)?;
    // SAFETY: in the pinned release of llama-cpp-2, `LlamaModel` is `repr(transparent)` over this pointer, and owns it.
    Ok(unsafe { std::mem::transmute::<ptr::NonNull<ggml::llama_model>, LlamaModel>(model) })
}

/// Its offsets count from the start of the file.
struct Header {
    data_offset: u64,
    end: u64,
    parts: u16,
}

impl Header {
    /// # Safety
    /// The stream is open.
    unsafe fn read(stream: *mut libc::FILE) -> Option<Self> {
        let params = ggml::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: the context is checked, each index is within it, and the key's type is checked before its value is read.
        unsafe {
            let gguf = ptr::NonNull::new(ggml::gguf_init_from_file_ptr(stream.cast(), params))?.as_ptr();
            let end_of = |index| {
                ggml::gguf_get_tensor_offset(gguf, index) as u64 + ggml::gguf_get_tensor_size(gguf, index) as u64
            };
            let data_len = (0..ggml::gguf_get_n_tensors(gguf)).map(end_of).max().unwrap_or(0);
            let (data_offset, key) =
                (ggml::gguf_get_data_offset(gguf) as u64, ggml::gguf_find_key(gguf, c"split.count".as_ptr()));
            let is_split = key >= 0 && ggml::gguf_get_kv_type(gguf, key) == ggml::GGUF_TYPE_UINT16;
            let parts = if is_split { ggml::gguf_get_val_u16(gguf, key) } else { 1 };
            ggml::gguf_free(gguf);
            Some(Self { data_offset, end: data_offset.saturating_add(data_len), parts })
        }
    }
}
