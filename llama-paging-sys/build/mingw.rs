//! What llama-cpp-sys-2 leaves out of the link under MinGW.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

/// All are named as dynamic libraries, which come after every crate on the link line, and so after llama.cpp.
pub fn link_the_rest() -> Result<(), Box<dyn Error + Send + Sync>> {
    let target = env::var("TARGET")?;
    if !target.contains("-windows-gnu") {
        return Ok(());
    }
    // It looks only for archives with a `lib` prefix, which ggml's lack here.
    let entries = fs::read_dir(Path::new(&env::var("DEP_LLAMA_ROOT")?).join("lib"))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with("ggml") && name.ends_with(".a")).collect();
    // The registry needs the back ends, and they need the base.
    names.sort_by_key(|name| (name != "ggml.a", name == "ggml-base.a"));
    names.iter().for_each(|name| println!("cargo::rustc-link-lib=dylib:+verbatim={name}"));
    // The CPU back end reads the processor's name from the Windows registry.
    println!("cargo::rustc-link-lib=advapi32");
    if target.ends_with("-gnu") {
        // Rust links GCC's runtime statically. With two copies of its thread-local storage, `std::call_once` crashes.
        ["stdc++", "gcc_s"].iter().for_each(|name| println!("cargo::rustc-link-lib={name}"));
    }
    Ok(())
}
