//! Applies one patch to a copy of the file that it names.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::Result;

pub struct Patched {
    pub original: PathBuf,
    pub copy: PathBuf,
}

/// A patch changes one file, and gives that file's hash in a `Base-SHA256:` line before the diff.
pub fn apply(patch_file: &Path, source_tree: &Path, out: &Path) -> Result<Patched> {
    let fail = |why: String| format!("{}: {why}", patch_file.display());
    let text = fs::read_to_string(patch_file)?;
    let patch = diffy::Patch::from_str(&text).map_err(|error| fail(error.to_string()))?;
    let target = patch.modified().and_then(|name| name.strip_prefix("b/")).ok_or(fail("names no file".into()))?;
    let original = source_tree.join(target);
    let stock = fs::read_to_string(&original).map_err(|error| fail(format!("cannot read {target}: {error}")))?;

    let found = format!("{:x}", Sha256::digest(&stock));
    if text.lines().find_map(|line| line.strip_prefix("Base-SHA256: ")) != Some(&found) {
        return Err(fail(format!("was made for another version of {target}, whose SHA-256 is now {found}")).into());
    }

    let copy = out.join(original.file_name().ok_or(fail("names a folder".into()))?);
    fs::write(&copy, diffy::apply(&stock, &patch).map_err(|error| fail(error.to_string()))?)?;
    Ok(Patched { original, copy })
}
