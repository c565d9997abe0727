//! Bindings for the hooks, and for the structs that a ggml back end has to fill in.

use std::path::Path;

use crate::Result;
use crate::upstream::Upstream;

pub fn generate(upstream: &Upstream, hooks: &Path, out: &Path) -> Result<()> {
    let ggml = upstream.source.join("ggml");
    // A cross compiler's own headers, where llama.cpp's build named them.
    let command = upstream.command_for(&ggml.join("src/ggml-backend.cpp"))?;
    let toolchain = command.iter().filter(|flag| flag.starts_with("--sysroot=") || flag.starts_with("--target="));
    bindgen::Builder::default()
        .header(hooks.join("llama-paging.h").to_string_lossy())
        .header(ggml.join("src/ggml-backend-impl.h").to_string_lossy())
        .header(upstream.source.join("include/llama.h").to_string_lossy())
        .clang_arg(format!("-I{}", ggml.join("include").display()))
        .clang_args(toolchain)
        .allowlist_item("(llama_paging|LLAMA_PAGING)_.*|LLAMA_STATE_SEQ_VERSION")
        .allowlist_item("GGML_BACKEND_API_VERSION|ggml_backend_buffer_init|ggml_backend_graph_optimize_params")
        .allowlist_type("ggml_backend(_buffer|_buffer_type|_device|_reg)?(_i)?|ggml_backend_event")
        // Every other type is llama-cpp-sys-2's.
        .allowlist_recursively(false)
        .prepend_enum_name(false)
        .generate()?
        .write_to_file(out.join("bindings.rs"))?;
    Ok(())
}
