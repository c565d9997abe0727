//! Rebuilds the few files of llama.cpp that `patches/` changes, and links them ahead of the stock ones.

mod bindings;
mod compile;
mod kernels;
mod patch;
mod upstream;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use compile::Job;
use upstream::Upstream;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() {
    if let Err(error) = run() {
        println!("cargo::error=llama-paging cannot patch llama.cpp: {}", error.to_string().replace('\n', " "));
    }
}

fn run() -> Result<()> {
    let here = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let hooks = here.join("hooks");
    let upstream = Upstream::find()?;

    let mut jobs = Vec::new();
    for patch in files_in(&here.join("patches"), "patch")? {
        let patched = patch::apply(&patch, &upstream.source, &out)?;
        jobs.push(Job { source: patched.copy, like: patched.original });
    }
    for source in files_in(&hooks, "cpp")? {
        jobs.push(Job { source, like: upstream.source.join("src/llama-context.cpp") });
    }
    compile::link_ahead_of_stock(&jobs, &upstream, &hooks, &out)?;
    bindings::generate(&upstream, &hooks, &out)?;
    kernels::embed(&files_in(&here.join("kernels"), "cl")?, &out)
}

/// The files of one kind in a folder, sorted. Any change in the folder runs the build again.
fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={}", folder.canonicalize()?.display());
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|found| found == extension));
    files.sort();
    Ok(files)
}
