//! Bindings for the hooks, and for the structs that a ggml back end has to fill in.

use std::fs;
use std::path::Path;

use quote::{ToTokens, quote};
use syn::{ForeignItem, Item};

use crate::Result;

pub fn generate(source: &Path, here: &Path, is_patched: bool, out: &Path) -> Result<()> {
    let include = |folder: &Path| format!("-I{}", folder.display());
    let bindings = bindgen::Builder::default()
        .header(here.join("hooks/llama-paging.h").to_string_lossy())
        .header(source.join("ggml/src/ggml-backend-impl.h").to_string_lossy())
        .header(source.join("include/llama.h").to_string_lossy())
        // These headers need little of the C library. With that little in `freestanding`, no target needs its SDK found.
        .detect_include_paths(false)
        .clang_args(["-nostdinc", "-fvisibility=default"])
        .clang_args([include(&here.join("build/freestanding")), include(&source.join("ggml/include"))])
        .allowlist_item("(llama_paging|LLAMA_PAGING)_.*|LLAMA_STATE_SEQ_VERSION")
        .allowlist_item("GGML_BACKEND_API_VERSION|ggml_backend_buffer_init|ggml_backend_graph_optimize_params")
        .allowlist_type("ggml_backend(_buffer|_buffer_type|_device|_reg)?(_i)?|ggml_backend_event")
        // Every other type is llama-cpp-sys-2's.
        .allowlist_recursively(false)
        .prepend_enum_name(false)
        .generate()?
        .to_string();
    Ok(fs::write(out.join("bindings.rs"), if is_patched { bindings } else { without_symbols(&bindings)? })?)
}

/// Gives each function a body, so that a program links although there are no hooks. None is called, since nothing that
/// would call one can be made.
fn without_symbols(bindings: &str) -> Result<String> {
    let define = |item: &ForeignItem| match item {
        ForeignItem::Fn(function) => {
            let signature = &function.sig;
            quote!(#[allow(unused_variables)] pub unsafe extern "C" #signature { unreachable!("llama.cpp is not patched") })
        }
        other => quote!(unsafe extern "C" { #other }),
    };
    let rewrite = |item: &Item| match item {
        Item::ForeignMod(block) => block.items.iter().map(|item| define(item).to_string()).collect(),
        other => other.to_token_stream().to_string(),
    };
    Ok(syn::parse_file(bindings)?.items.iter().map(|item| rewrite(item) + "\n").collect())
}
