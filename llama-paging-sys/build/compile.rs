//! Compiles the patched files and the hooks exactly as CMake compiled their neighbours.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use crate::Result;
use crate::commands::Commands;
use crate::upstream::Upstream;

pub struct Job {
    pub source: PathBuf,
    /// The stock file whose flags and folder of headers it takes.
    pub like: PathBuf,
}

/// The whole archive is linked, so its symbols are defined before the linker searches stock's archives.
pub fn link_ahead_of_stock(
    jobs: &[Job],
    upstream: &Upstream,
    commands: &Commands,
    hooks: &Path,
    out: &Path,
) -> Result<()> {
    let at_once = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    // Outside a developer's prompt, Microsoft's compiler has to be told where its headers are.
    let msvc = cc::windows_registry::find_tool(&env::var("TARGET")?, "cl.exe");
    let compile = |job: &Job| {
        let object = out.join(job.source.file_name().ok_or("a source has no name")?).with_extension("o");
        let mut command = job.command(upstream, commands, hooks, &object)?;
        let output = command.envs(msvc.iter().flat_map(|tool| tool.get_envs())).output()?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
            return Err(format!("{} does not compile: {message}", job.source.display()).into());
        }
        Ok(object)
    };
    let mut objects = Vec::new();
    for group in jobs.chunks(at_once) {
        let compiled: Result<Vec<_>> = thread::scope(|scope| {
            let running: Vec<_> = group.iter().map(|job| scope.spawn(|| compile(job))).collect();
            running.into_iter().map(|job| job.join().map_err(|_| "a compile job panicked")?).collect()
        });
        objects.extend(compiled?);
    }
    // llama-cpp-sys-2 chooses the C++ standard library.
    cc::Build::new().objects(objects).link_lib_modifier("+whole-archive").try_compile("llama_paging_hooks")?;
    Ok(())
}

impl Job {
    pub fn command(&self, upstream: &Upstream, commands: &Commands, hooks: &Path, object: &Path) -> Result<Command> {
        let like = commands.like(&self.like)?;
        let launcher = upstream.launcher().filter(|_| !like.is_cl());
        let mut command = Command::new(launcher.unwrap_or(&like.compiler));
        command.args(launcher.map(|_| &like.compiler)).current_dir(&like.folder);
        // These come first, as the stock file's own folder did.
        for headers in [self.like.parent().ok_or("a source has no folder")?, &upstream.source.join("ggml/src"), hooks] {
            command.arg(if like.is_cl() { "-I" } else { "-iquote" }).arg(headers);
        }
        command.args(&like.flags);
        if like.is_cl() {
            // CMake may have been given an older toolset than the one whose headers the environment names.
            let toolset = Path::new(&like.compiler).ancestors().nth(4);
            command.args(toolset.map(|toolset| format!("-I{}", toolset.join("include").display())));
            // A failed call is taken back by destructors, and its exception passes through `extern "C"` functions.
            command.arg("-EHsc-").arg(format!("-Fo{}", object.display()));
        } else {
            command.arg("-o").arg(object);
        }
        command.arg("-c").arg(&self.source);
        Ok(command)
    }
}
