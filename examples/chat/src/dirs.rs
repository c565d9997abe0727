//! Where files go by default.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The path in an environment variable, unless it is unset or empty.
pub fn from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The user's folder for files that can be made again.
pub fn cache() -> Result<PathBuf> {
    xdg("XDG_CACHE_HOME", ".cache")
}

/// The user's folder for histories and the like.
pub fn state() -> Result<PathBuf> {
    xdg("XDG_STATE_HOME", ".local/state")
}

fn xdg(variable: &str, below_home: &str) -> Result<PathBuf> {
    from_env(variable)
        .or_else(|| Some(env::home_dir()?.join(below_home)))
        .with_context(|| format!("there is no home folder; set HOME or {variable}"))
}
