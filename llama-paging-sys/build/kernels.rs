//! Embeds the OpenCL sources, which the device's driver compiles at run time.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;

pub fn embed(files: &[PathBuf], out: &Path) -> Result<()> {
    let mut list = String::from("&[");
    for file in files {
        let name = file.file_name().ok_or("a kernel has no name")?;
        write!(list, "({name:?}, include_str!({file:?})),")?;
    }
    Ok(fs::write(out.join("kernels.rs"), list + "]")?)
}
