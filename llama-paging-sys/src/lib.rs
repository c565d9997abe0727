//! Paging hooks, patched into the llama.cpp that `llama-cpp-sys-2` builds.
//!
//! This crate is the raw border, and changes with `llama-paging`: use that instead.
//! `hooks/llama-paging.h` describes each
//! hook. The `ggml_backend_*` structs are the insides of types that `llama-cpp-sys-2` keeps opaque.

// Puts stock's archives on the link line, after the patched files.
extern crate llama_cpp_sys_2;

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    use llama_cpp_sys_2::*;

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use bindings::*;

/// Why this build has stock llama.cpp, if it has. No function of this crate may then be called.
pub const UNPATCHED: Option<&str> = include!(concat!(env!("OUT_DIR"), "/unpatched.rs"));

/// The name and source of each OpenCL file, sorted by name.
pub const KERNELS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

#[cfg(test)]
mod tests {
    #[test]
    fn the_linker_takes_every_patched_file() {
        assert_eq!(super::UNPATCHED, None);
        // SAFETY: the check has no preconditions.
        assert!(unsafe { super::llama_paging_missing_patch() }.is_null());
    }
}
