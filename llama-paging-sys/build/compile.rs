//! Compiles the patched files and the hooks exactly as CMake compiled their neighbours.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use crate::Result;
use crate::upstream::Upstream;

pub struct Job {
    pub source: PathBuf,
    /// The stock file whose flags and folder of headers it takes.
    pub like: PathBuf,
}

/// The whole archive is linked, so its symbols are defined before the linker searches stock's archives.
pub fn link_ahead_of_stock(jobs: &[Job], upstream: &Upstream, hooks: &Path, out: &Path) -> Result<()> {
    let at_once = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let mut objects = Vec::new();
    for group in jobs.chunks(at_once) {
        let compiled: Result<Vec<_>> = thread::scope(|scope| {
            let running: Vec<_> = group.iter().map(|job| scope.spawn(|| compile(job, upstream, hooks, out))).collect();
            running.into_iter().map(|job| job.join().map_err(|_| "a compile job panicked")?).collect()
        });
        objects.extend(compiled?);
    }
    // llama-cpp-sys-2 chooses the C++ standard library.
    cc::Build::new().objects(objects).link_lib_modifier("+whole-archive").try_compile("llama_paging_hooks")?;
    Ok(())
}

fn compile(job: &Job, upstream: &Upstream, hooks: &Path, out: &Path) -> Result<PathBuf> {
    let object = out.join(job.source.file_name().ok_or("a source has no name")?).with_extension("o");
    let mut words = upstream.launcher.iter().cloned().chain(upstream.command_for(&job.like)?);
    let mut command = Command::new(words.next().ok_or("an empty compile command")?);
    command.args(words).current_dir(out);
    for headers in [job.like.parent().ok_or("a source has no folder")?, &upstream.source.join("ggml/src"), hooks] {
        command.arg("-iquote").arg(headers);
    }
    let output = command.arg("-c").arg(&job.source).arg("-o").arg(&object).output()?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{} does not compile: {message}", job.source.display()).into());
    }
    Ok(object)
}
