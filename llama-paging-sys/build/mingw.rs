//! ggml's archives under MinGW. They have no `lib` prefix there, so llama-cpp-sys-2 does not find them.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

/// As dynamic libraries they come after every crate on the link line, and so after llama.cpp, which needs them.
pub fn link_ggml() -> Result<(), Box<dyn Error + Send + Sync>> {
    if !env::var("TARGET")?.contains("-windows-gnu") {
        return Ok(());
    }
    let entries = fs::read_dir(Path::new(&env::var("DEP_LLAMA_ROOT")?).join("lib"))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with("ggml") && name.ends_with(".a")).collect();
    // The registry needs the back ends, and they need the base.
    names.sort_by_key(|name| (name != "ggml.a", name == "ggml-base.a"));
    names.iter().for_each(|name| println!("cargo::rustc-link-lib=dylib:+verbatim={name}"));
    // The CPU back end reads the processor's name from the Windows registry.
    println!("cargo::rustc-link-lib=advapi32");
    Ok(())
}
