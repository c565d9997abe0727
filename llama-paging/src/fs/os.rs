//! The operating system's files, with direct I/O where it is to be had.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{File, FileSystem};

/// The real file system.
#[derive(Clone, Copy, Debug, Default)]
pub struct Os;

impl FileSystem for Os {
    fn open_model(&self, file: BorrowedFd<'_>) -> io::Result<(Box<dyn File>, PathBuf)> {
        // A duplicate would share its flags with llama.cpp's descriptor, so it has to stay buffered.
        let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let reopened = match fs::File::open(&link) {
            Ok(reopened) => OsFile::direct(reopened),
            Err(_) => Box::new(OsFile(file.try_clone_to_owned()?.into())),
        };
        Ok((reopened, fs::read_link(&link).unwrap_or_else(|_| "the model file".into())))
    }

    fn create_scratch(&self, folder: &Path) -> io::Result<Box<dyn File>> {
        Ok(OsFile::direct(tempfile::tempfile_in(folder)?))
    }

    fn open(&self, path: &Path, create: bool) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        Ok(OsFile::direct(options.open(path)?))
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        fs::File::open(folder)?.sync_all()
    }
}

struct OsFile(fs::File);

impl OsFile {
    fn direct(file: fs::File) -> Box<dyn File> {
        system::set_direct(&file, true);
        Box::new(Self(file))
    }

    /// Some file systems accept direct I/O when a file is opened, and refuse it at the first transfer.
    fn transfer(&self, mut call: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
        match rustix::io::retry_on_intr(&mut call) {
            Err(rustix::io::Errno::INVAL) => {
                system::set_direct(&self.0, false);
                Ok(rustix::io::retry_on_intr(call)?)
            }
            result => Ok(result?),
        }
    }
}

// Others silently ignore the request, so the cache is emptied after every transfer. That costs
// next to nothing when the transfer was direct.
impl File for OsFile {
    fn read_at(&self, parts: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        let len = self.transfer(|| rustix::io::preadv(&self.0, parts, offset))?;
        system::drop_cache(&self.0, offset, len as u64);
        Ok(len)
    }

    fn write_at(&self, parts: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        let len = self.transfer(|| rustix::io::pwritev(&self.0, parts, offset))?;
        system::write_back(&self.0, offset, len as u64)?;
        system::drop_cache(&self.0, offset, len as u64);
        Ok(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        system::punch_hole(&self.0, offset, len)
    }

    fn drop_cache(&self) {
        system::drop_cache(&self.0, 0, 0);
    }

    fn stamp(&self) -> io::Result<(u64, SystemTime)> {
        let metadata = self.0.metadata()?;
        Ok((metadata.len(), metadata.modified()?))
    }

    fn try_lock(&self) -> io::Result<bool> {
        match rustix::fs::flock(&self.0, rustix::fs::FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(true),
            Err(rustix::io::Errno::WOULDBLOCK) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn is_in_memory(&self) -> bool {
        system::is_in_memory(&self.0)
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod system {
    use std::fs::File;
    use std::io;
    use std::num::NonZeroU64;

    use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_setfl, fstatfs};

    /// A refusal leaves the file buffered, which works too. Read-ahead would only fill the cache.
    pub fn set_direct(file: &File, on: bool) {
        let _ = fcntl_setfl(file, if on { OFlags::DIRECT } else { OFlags::empty() });
        let _ = fadvise(file, 0, None, Advice::Random);
    }

    /// A length of zero means the rest of the file.
    pub fn drop_cache(file: &File, offset: u64, len: u64) {
        let _ = fadvise(file, offset, NonZeroU64::new(len), Advice::DontNeed);
    }

    /// Waits until a buffered write has left the cache's dirty list, so that it can be dropped.
    #[cfg(target_os = "linux")]
    pub fn write_back(file: &File, offset: u64, len: u64) -> io::Result<()> {
        use std::os::fd::AsRawFd;
        let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        match unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, len as _, flags) } {
            0 => Ok(()),
            _ => file.sync_data(),
        }
    }

    #[cfg(target_os = "android")]
    pub fn write_back(file: &File, _offset: u64, _len: u64) -> io::Result<()> {
        file.sync_data()
    }

    pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
        Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
    }

    pub fn is_in_memory(file: &File) -> bool {
        const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
        fstatfs(file).is_ok_and(|found| TMPFS_AND_RAMFS.contains(&(found.f_type as u32)))
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod system {
    use std::fs::File;
    use std::io;

    pub fn set_direct(_file: &File, _on: bool) {
        #[cfg(target_vendor = "apple")]
        let _ = rustix::fs::fcntl_nocache(_file, _on);
    }

    pub fn drop_cache(_file: &File, _offset: u64, _len: u64) {}

    pub fn write_back(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }

    pub fn punch_hole(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_in_memory(_file: &File) -> bool {
        false
    }
}
