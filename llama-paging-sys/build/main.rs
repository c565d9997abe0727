//! Rebuilds the few files of llama.cpp that `patches/` changes, and links them ahead of the stock ones.
//!
//! Where that cannot be done, the build goes on with stock llama.cpp, and `UNPATCHED` has the reason.

mod bindings;
mod commands;
mod compile;
mod file_api;
mod kernels;
mod mingw;
mod patch;
mod upstream;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use commands::Commands;
use compile::Job;
use upstream::Upstream;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Set to 1, it makes a build without the patches an error. Cargo hides the warnings of crates that it has downloaded.
const REQUIRE: &str = "LLAMA_PAGING_REQUIRE_PATCHES";

fn main() {
    if let Err(error) = run() {
        println!("cargo::error=llama-paging-sys: {}", one_line(&*error));
    }
}

fn run() -> Result<()> {
    let here = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let upstream = Upstream::find()?;
    // For this crate's tests.
    println!("cargo::rustc-env=LLAMA_CPP_SOURCE={}", upstream.source.display());

    let unpatched = link_patched(&upstream, &here, &out).err().map(|error| one_line(&*error));
    if let Some(reason) = &unpatched {
        println!("cargo::rerun-if-env-changed={REQUIRE}");
        let level = if env::var_os(REQUIRE).is_some_and(|value| value == "1") { "error" } else { "warning" };
        println!("cargo::{level}=llama.cpp is left as stock, and Pager::new will fail: {reason}");
    }
    mingw::link_the_rest()?;
    fs::write(out.join("unpatched.rs"), format!("{unpatched:?}"))?;
    bindings::generate(&upstream.source, &here, unpatched.is_none(), &out)?;
    kernels::embed(&files_in(&here, "kernels", "cl")?, &out)
}

fn link_patched(upstream: &Upstream, here: &Path, out: &Path) -> Result<()> {
    let (patches, hooks) = (files_in(here, "patches", "patch")?, files_in(here, "hooks", "cpp")?);
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    if os == "emscripten" {
        return Err("WebAssembly cannot give memory back".into());
    }
    upstream.check_options()?;

    let mut jobs = Vec::new();
    for patch in patches {
        let patched = patch::apply(&patch, &upstream.source, out)?;
        if upstream.builds(&patched.original) {
            jobs.push(Job { source: patched.copy, like: patched.original });
        }
    }
    jobs.extend(hooks.into_iter().map(|source| Job { source, like: upstream.source.join("src/llama-context.cpp") }));
    compile::link_ahead_of_stock(&jobs, upstream, &Commands::of(upstream)?, &here.join("hooks"), out)?;
    if os == "windows" {
        println!("cargo::rustc-link-lib=synchronization");
    }
    Ok(())
}

/// The files of one kind in a folder of the crate, sorted. Any change in the folder runs the build again.
fn files_in(here: &Path, name: &str, extension: &str) -> Result<Vec<PathBuf>> {
    // In the repository some are links to the folders beside the crate, which Git on Windows checks out as files.
    let folder = Some(here.join(name)).filter(|folder| folder.is_dir()).unwrap_or(here.with_file_name(name));
    println!("cargo::rerun-if-changed={}", folder.canonicalize()?.display());
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|found| found == extension));
    files.sort();
    Ok(files)
}

fn one_line(error: &dyn Error) -> String {
    error.to_string().replace(['\r', '\n'], " ")
}
