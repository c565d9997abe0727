//! What llama-cpp-sys-2 built, read from its CMake build folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Result;

/// CMake options under which the stock files would win over the patched ones.
const DEFEATING_OPTIONS: [(&str, &str); 6] = [
    ("GGML_BACKEND_DL", "dynamic back ends (the `dynamic-backends` feature) keep their own unpatched code"),
    (
        "BUILD_SHARED_LIBS",
        "shared libraries (the `dynamic-link` feature, or LLAMA_BUILD_SHARED_LIBS) keep their own unpatched code",
    ),
    ("LLAMA_USE_SYSTEM_GGML", "the system's ggml (the `system-ggml` features) is not built from the patched source"),
    ("CMAKE_UNITY_BUILD", "a unity build merges the patched files with others"),
    ("GGML_LTO", "link-time optimisation of llama.cpp inlines the stock code"),
    ("CMAKE_INTERPROCEDURAL_OPTIMIZATION", "link-time optimisation of llama.cpp inlines the stock code"),
];

pub struct Upstream {
    /// llama.cpp's source tree.
    pub source: PathBuf,
    /// The compiler cache that CMake used, if any.
    pub launcher: Option<String>,
    commands: HashMap<PathBuf, String>,
}

impl Upstream {
    pub fn find() -> Result<Self> {
        if env::var_os("CARGO_CFG_UNIX").is_none() {
            return Err("paging needs a Unix system's memory mappings".into());
        }
        let root = env::var_os("DEP_LLAMA_ROOT").ok_or("llama-cpp-sys-2 did not say where it built llama.cpp")?;
        let build = Path::new(&root).join("build");
        let cache = read(&build.join("CMakeCache.txt"))?;
        let setting = |name: &str| {
            let line = cache.lines().find(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(':')));
            let value = line?.split_once('=')?.1;
            let is_off = ["", "OFF", "0", "NO", "N", "FALSE"].contains(&value.to_uppercase().as_str());
            (!is_off && !value.ends_with("NOTFOUND")).then_some(value)
        };
        if let Some((name, reason)) = DEFEATING_OPTIONS.iter().find(|(name, _)| setting(name).is_some()) {
            return Err(format!("{name} is on: {reason}. Link llama.cpp statically, without that option").into());
        }

        let entries: Vec<serde_json::Value> = serde_json::from_str(&read(&build.join("compile_commands.json"))?)?;
        let commands = entries
            .iter()
            .filter_map(|entry| Some((entry["file"].as_str()?.into(), entry["command"].as_str()?.to_owned())));
        Ok(Self {
            source: setting("CMAKE_HOME_DIRECTORY").ok_or("CMakeCache.txt names no source tree")?.into(),
            launcher: setting("CMAKE_CXX_COMPILER_LAUNCHER").or(setting("GGML_CCACHE_FOUND")).map(str::to_owned),
            commands: commands.collect(),
        })
    }

    /// The compiler and flags that built `file`, without the input and output.
    pub fn command_for(&self, file: &Path) -> Result<Vec<String>> {
        let command = self.commands.get(file).ok_or(format!("{} was not compiled on its own", file.display()))?;
        let mut words = shlex::split(command).ok_or(format!("cannot parse `{command}`"))?.into_iter();
        let mut kept = Vec::new();
        while let Some(word) = words.next() {
            match word.as_str() {
                "-o" | "-c" | "-MT" | "-MF" => drop(words.next()),
                "-MD" => {}
                lto if lto.starts_with("-flto") => {
                    return Err(format!("llama.cpp was built with {lto}, which inlines the stock code").into());
                }
                _ => kept.push(word),
            }
        }
        Ok(kept)
    }
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}
