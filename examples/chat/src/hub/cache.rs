//! One repository's place in the cache that all Hugging Face clients share.
//!
//! `blobs/` holds files by checksum, `snapshots/COMMIT/` has links to them by name, and `refs/main` names the latest
//! commit. A file gets its final name only when it is whole, so whatever is found here can be used.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::Role;
use crate::{dirs, ui};

pub struct Cache {
    root: PathBuf,
    lock: PathBuf,
    converted: PathBuf,
}

impl Cache {
    pub fn new(repo: &str) -> Result<Self> {
        let folder = |variable, name| {
            dirs::from_env(variable).map_or_else(|| dirs::hugging_face().map(|home| home.join(name)), Ok)
        };
        let (hub, assets) = (folder("HF_HUB_CACHE", "hub")?, folder("HF_ASSETS_CACHE", "assets")?);
        let flat = repo.replace('/', "--");
        let name = repo.rsplit('/').next().unwrap_or(repo);
        Ok(Self {
            root: hub.join(format!("models--{flat}")),
            lock: hub.join(".locks").join(format!("models--{flat}")),
            converted: assets.join("llama-paging").join(&flat).join("gguf").join(format!("{name}-F16.gguf")),
        })
    }

    /// Where a GGUF made from this repository's safetensors goes.
    pub fn converted(&self, role: Role) -> PathBuf {
        match role {
            Role::Model => self.converted.clone(),
            Role::Projector => self.converted.with_file_name("mmproj-F16.gguf"),
        }
    }

    /// Makes an empty folder for the converted file, without what an interrupted conversion left there.
    pub fn clear_converted(&self) -> io::Result<()> {
        create_parent(&self.converted)?;
        entries(&self.converted.with_file_name("")).iter().try_for_each(fs::remove_file)
    }

    pub fn blob(&self, checksum: &str) -> PathBuf {
        self.root.join("blobs").join(checksum)
    }

    /// The cached snapshots, that of `refs/main` first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = fs::read_to_string(self.root.join("refs/main")).unwrap_or_default();
        let mut snapshots = entries(&self.root.join("snapshots"));
        snapshots.sort_by_key(|snapshot| !snapshot.ends_with(main.trim()));
        snapshots
    }

    /// Gives a blob its name in a snapshot, makes that the latest, and returns the link.
    pub fn link(&self, commit: &str, file: &str, checksum: &str) -> io::Result<PathBuf> {
        let link = self.root.join("snapshots").join(commit).join(file);
        create_parent(&link)?;
        if !link.exists() {
            // What is there without existing is a link whose blob was deleted.
            let _ = fs::remove_file(&link);
            #[cfg(unix)]
            std::os::unix::fs::symlink(
                format!("{}blobs/{checksum}", "../".repeat(file.split('/').count() + 1)),
                &link,
            )?;
            // There a symbolic link takes a privilege.
            #[cfg(windows)]
            fs::hard_link(self.blob(checksum), &link)?;
        }
        let main = self.root.join("refs/main");
        create_parent(&main)?;
        fs::write(main, commit)?;
        Ok(link)
    }

    /// Waits until no other process works on `name`. The lock lasts as long as the file is open.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.lock.join(format!("{name}.lock"));
        let acquire = || {
            create_parent(&path)?;
            let file = File::options().create(true).write(true).truncate(false).open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    ui::note("waiting for another process that is fetching the same model");
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            Ok(file)
        };
        acquire().with_context(|| format!("cannot write to the cache at {}", self.lock.display()))
    }
}

/// The names of the files in a snapshot whose blobs are there.
pub fn files_in(snapshot: &Path) -> Vec<String> {
    let files = WalkDir::new(snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
    files
        .filter_map(|file| Some(file.path().strip_prefix(snapshot).ok()?.to_str()?.replace(MAIN_SEPARATOR, "/")))
        .collect()
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
