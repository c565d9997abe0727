//! Loads a back end from a shared library.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result, anyhow, ensure};
use libloading::Library;
use llama_cpp_sys_2 as ggml;

/// Registers a plug-in's devices with ggml, and returns the name of its back end, such as `CUDA`.
///
/// ggml does not lock its list of back ends, so call this before any thread uses llama.cpp.
pub(crate) fn load_plugin(path: &Path) -> Result<String> {
    load(path).with_context(|| format!("cannot load the plug-in {}", path.display()))
}

fn load(path: &Path) -> Result<String> {
    // The system would look for a bare file name among its own libraries, and not in the current folder.
    let path = path.canonicalize()?;
    ensure!(!path.is_dir(), "it is a folder; name a file such as libggml-vulkan.so");

    // ggml only logs why a library did not open, so it is opened here first.
    // SAFETY: the user named this library in order to run its code.
    let library = unsafe { Library::new(&path) }
        .map_err(|error| anyhow!("{}", error.to_string().trim_start_matches(&format!("{}: ", path.display()))))?;
    // SAFETY: the symbol is only looked up, and never used.
    let is_backend = unsafe { library.get::<*const c_void>(b"ggml_backend_init") }.is_ok();
    ensure!(is_backend, "it is not a ggml back end that was built with GGML_BACKEND_DL");
    share_log(&library);

    let name = CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: `name` is a C string that outlives the call.
    let backend = unsafe { ggml::ggml_backend_load(name.as_ptr()) };
    // A driver that failed to start may have left threads or exit handlers in the library, so it stays loaded.
    std::mem::forget(library);
    ensure!(!backend.is_null(), "it found no driver, or it was built for another version of llama.cpp");
    // SAFETY: ggml keeps a registered back end, and its name, for the life of the process.
    Ok(unsafe { CStr::from_ptr(ggml::ggml_backend_reg_name(backend)) }.to_string_lossy().into_owned())
}

/// A plug-in has its own copy of ggml's logger, which would print every debug line to stderr.
fn share_log(library: &Library) {
    type SetLog = unsafe extern "C" fn(ggml::ggml_log_callback, *mut c_void);
    let (mut callback, mut data) = (None, ptr::null_mut());
    // SAFETY: `SetLog` is the signature in ggml.h, and ggml's logger and its data stay valid until the process ends.
    unsafe {
        if let Ok(set_log) = library.get::<SetLog>(b"ggml_log_set") {
            ggml::ggml_log_get(&raw mut callback, &raw mut data);
            set_log(callback, data);
        }
    }
}
