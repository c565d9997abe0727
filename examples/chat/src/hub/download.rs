//! Brings one file into the cache: resumed where it broke off, and checked before it gets its name.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::{HumanBytes, ProgressBar};
use ring::digest;

use super::cache::{Cache, create_parent};
use super::client::{Client, Remote};
use crate::ui;

const CHUNK_BYTES: usize = 256 << 10;
/// How many connections in a row may bring nothing new.
const ATTEMPTS: u32 = 3;

/// Returns the file's path in the snapshot of `commit`.
pub fn download(client: &Client, cache: &Cache, commit: &str, name: &str) -> Result<PathBuf> {
    let remote = client.describe(commit, name)?;
    let blob = cache.blob(&remote.checksum);
    let _lock = cache.lock(&remote.checksum)?;
    if !blob.exists() {
        let partial = blob.with_extension("incomplete");
        let mut file = create_parent(&partial)
            .and_then(|()| File::options().create(true).read(true).write(true).truncate(false).open(&partial))
            .with_context(|| format!("cannot create {}", partial.display()))?;
        ui::note(format_args!("downloading {name} ({})", HumanBytes(remote.size)));
        complete(client, &remote, &mut file, &partial)?;
        if !checksum(&mut file, &remote)?.eq_ignore_ascii_case(&remote.checksum) {
            fs::remove_file(&partial)?;
            bail!("{name} arrived damaged (its checksum is wrong) and was discarded; try again");
        }
        file.sync_all()?;
        fs::rename(&partial, &blob)?;
    }
    cache.link(commit, name, &remote.checksum).with_context(|| format!("cannot link {name} in the cache"))
}

/// Appends to `file` until it has the remote's size.
fn complete(client: &Client, remote: &Remote, file: &mut File, path: &Path) -> Result<()> {
    if file.metadata()?.len() > remote.size {
        file.set_len(0)?;
    }
    let bar = ui::bytes_bar("download", remote.size);
    let (mut have, mut fruitless) = (file.metadata()?.len(), 0);
    let mut furthest = have;
    while have < remote.size {
        if fruitless == ATTEMPTS {
            let (name, have, size) = (&remote.name, HumanBytes(have), HumanBytes(remote.size));
            bail!("the connection broke off at {have} of {name}'s {size}; run the command again to resume");
        }
        let (start, body) = client.read(remote, have)?;
        file.set_len(start)?;
        file.seek(SeekFrom::End(0))?;
        bar.set_position(start);
        bar.reset_eta();
        append(body, file, &bar).with_context(|| format!("cannot write {}", path.display()))?;
        have = file.metadata()?.len();
        fruitless = if have > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(have);
    }
    Ok(())
}

/// Copies until the connection ends, in whatever way. Only a failed write is an error.
fn append(mut body: impl Read, file: &mut File, bar: &ProgressBar) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    while let Ok(length @ 1..) = body.read(&mut chunk) {
        file.write_all(&chunk[..length])?;
        bar.inc(length as u64);
    }
    Ok(())
}

fn checksum(file: &mut File, remote: &Remote) -> io::Result<String> {
    struct Hasher(digest::Context);
    impl Write for Hasher {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let is_git_blob = remote.checksum.len() == 2 * digest::SHA1_OUTPUT_LEN;
    let algorithm = if is_git_blob { &digest::SHA1_FOR_LEGACY_USE_ONLY } else { &digest::SHA256 };
    let mut hasher = Hasher(digest::Context::new(algorithm));
    if is_git_blob {
        write!(hasher, "blob {}\0", remote.size)?;
    }
    file.rewind()?;
    let reader = ui::bytes_bar("verify", remote.size).wrap_read(file);
    io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, reader), &mut hasher)?;
    Ok(hex::encode(hasher.0.finish()))
}
