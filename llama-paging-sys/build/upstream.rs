//! How llama-cpp-sys-2 configured llama.cpp, read from its CMake cache.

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
    /// CMake's build folder.
    pub build: PathBuf,
    cache: String,
}

impl Upstream {
    pub fn find() -> Result<Self> {
        let root = env::var_os("DEP_LLAMA_ROOT").ok_or("llama-cpp-sys-2 did not say where it built llama.cpp")?;
        Self::at(Path::new(&root).join("build"))
    }

    pub fn at(build: PathBuf) -> Result<Self> {
        let upstream = Self { source: PathBuf::new(), cache: read(&build.join("CMakeCache.txt"))?, build };
        let source = upstream.setting("CMAKE_HOME_DIRECTORY").ok_or("CMakeCache.txt names no source tree")?.into();
        Ok(Self { source, ..upstream })
    }

    /// `None` if it is missing or off.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let line = self.cache.lines().find(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(':')));
        let value = line?.split_once('=')?.1;
        let is_off = ["", "OFF", "0", "NO", "N", "FALSE"].contains(&value.to_uppercase().as_str());
        (!is_off && !value.ends_with("NOTFOUND")).then_some(value)
    }

    pub fn check_options(&self) -> Result<()> {
        match DEFEATING_OPTIONS.iter().find(|(name, _)| self.setting(name).is_some()) {
            Some((name, reason)) => Err(format!("{name} is on, and {reason}").into()),
            None => Ok(()),
        }
    }

    /// Whether the Cargo features take in this file of llama.cpp.
    pub fn builds(&self, file: &Path) -> bool {
        !file.starts_with(self.source.join("tools/mtmd")) || self.setting("LLAMA_BUILD_MTMD").is_some()
    }

    /// The compiler cache that CMake used, if any.
    pub fn launcher(&self) -> Option<&str> {
        self.setting("CMAKE_CXX_COMPILER_LAUNCHER").or(self.setting("GGML_CCACHE_FOUND"))
    }
}

pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}
