//! A GGUF file that weights are read back from.

use std::io::IoSliceMut;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{PagerError, Result};
use crate::fs::{self, BorrowedFile, File, FileSystem};
use crate::os::io_alignment;

/// Held open, so that deleting or renaming the file changes nothing, and never mapped, so that
/// truncating it gives an error and not a signal.
pub(crate) struct ModelFile {
    file: Box<dyn File>,
    path: PathBuf,
    stamp: (u64, SystemTime),
}

impl ModelFile {
    pub fn open(file_system: &dyn FileSystem, fd: BorrowedFile<'_>) -> Result<Self> {
        let (file, path) = file_system.open_model(fd).map_err(PagerError::io("reopen", "the model file".as_ref()))?;
        Self::new(file, path)
    }

    pub fn new(file: Box<dyn File>, path: PathBuf) -> Result<Self> {
        let stamp = file.stamp().map_err(PagerError::io("examine", &path))?;
        // The weights are about to be held in the pager's own memory.
        file.drop_cache();
        Ok(Self { file, path, stamp })
    }

    pub fn len(&self) -> u64 {
        self.stamp.0
    }

    /// Its path, if it is not read with direct I/O.
    pub fn path_if_buffered(&self) -> Option<&Path> {
        (!self.file.is_direct()).then_some(&self.path)
    }

    pub fn drop_cache(&self) {
        self.file.drop_cache();
    }

    /// `out` lies as far into a page as `offset` does.
    pub fn read(&self, out: &mut [u8], offset: u64) -> Result<()> {
        self.read_around([&mut [], out, &mut []], offset)
    }

    /// The same for the middle one of `parts`, with the bytes just before and after it.
    pub fn read_around(&self, parts: [&mut [u8]; 3], offset: u64) -> Result<()> {
        fs::read_unaligned(&*self.file, parts, offset).map_err(PagerError::io("read", &self.path))
    }

    /// Reads a range into the start of `pages`, which is aligned and a page longer at each end.
    pub fn read_padded<'a>(&self, pages: &'a mut [u8], offset: u64, len: usize) -> Result<&'a [u8]> {
        let skip = offset as usize % io_alignment();
        let mut parts = [IoSliceMut::new(&mut pages[..(skip + len).next_multiple_of(io_alignment())])];
        fs::read_all(&*self.file, &mut parts, offset - skip as u64, skip + len)
            .map_err(PagerError::io("read", &self.path))?;
        Ok(&pages[skip..skip + len])
    }

    /// The check for weights that are read for the first time, and so have no checksum yet.
    pub fn check_unchanged(&self) -> Result<()> {
        let stamp = self.file.stamp().map_err(PagerError::io("examine", &self.path))?;
        if stamp == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> PagerError {
        PagerError::ModelChanged { path: self.path.clone() }
    }
}
