//! Files with direct I/O where it is to be had, and that leave nothing in the page cache.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use rustix::fs::{FlockOperation, flock};

use super::{Process, process};

pub(crate) use std::fs::{remove_file, rename};

/// Every offset, address and length in a read or write is a multiple of this, as direct I/O needs.
pub const ALIGNMENT: usize = 4096;

pub(crate) fn create_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub(crate) fn list_folder(folder: &Path) -> io::Result<Vec<std::ffi::OsString>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    fs::File::open(folder)?.sync_all()
}

pub(crate) struct UncachedFile {
    file: ManuallyDrop<fs::File>,
    locked_by: OnceLock<Process>,
}

impl UncachedFile {
    /// Opens a file a second time, for reading. Also gives its path, if the system tells.
    pub fn reopen(file: BorrowedFd<'_>) -> io::Result<(Self, Option<PathBuf>)> {
        // A duplicate would share its flags with llama.cpp's descriptor, so it has to stay buffered.
        let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let reopened = match fs::File::open(&link) {
            Ok(reopened) => Self::direct(reopened),
            Err(_) => Self::buffered(file.try_clone_to_owned()?.into()),
        };
        Ok((reopened, fs::read_link(&link).ok()))
    }

    pub fn create_unnamed(folder: &Path) -> io::Result<Self> {
        Ok(Self::direct(tempfile::tempfile_in(folder)?))
    }

    pub fn open(path: &Path, create: bool) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        Ok(Self::direct(options.open(path)?))
    }

    fn buffered(file: fs::File) -> Self {
        Self { file: ManuallyDrop::new(file), locked_by: OnceLock::new() }
    }

    fn direct(file: fs::File) -> Self {
        system::set_direct(&file, true);
        Self::buffered(file)
    }

    /// Some file systems accept direct I/O when a file is opened, and refuse it at the first transfer.
    fn transfer(&self, mut call: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
        match rustix::io::retry_on_intr(&mut call) {
            Err(rustix::io::Errno::INVAL) => {
                system::set_direct(&self.file, false);
                Ok(rustix::io::retry_on_intr(call)?)
            }
            result => Ok(result?),
        }
    }

    // Other file systems silently ignore the request, so the cache is emptied after every transfer. That costs
    // next to nothing when the transfer was direct.
    pub fn read_at(&self, parts: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        let len = self.transfer(|| rustix::io::preadv(&*self.file, parts, offset))?;
        system::drop_cache(&self.file, offset, len as u64);
        Ok(len)
    }

    pub fn write_at(&self, parts: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        let len = self.transfer(|| rustix::io::pwritev(&*self.file, parts, offset))?;
        system::write_back(&self.file, offset, len as u64)?;
        system::drop_cache(&self.file, offset, len as u64);
        Ok(len)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        system::punch_hole(&self.file, offset, len)
    }

    pub fn drop_cache(&self) {
        system::drop_cache(&self.file, 0, 0);
    }

    pub fn stamp(&self) -> io::Result<(u64, SystemTime)> {
        let metadata = self.file.metadata()?;
        Ok((metadata.len(), metadata.modified()?))
    }

    pub fn try_lock(&self) -> io::Result<bool> {
        match flock(&*self.file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {
                if self.locked_by.set(Process::current()).is_ok() {
                    process::close_in_children(self.file.as_raw_fd());
                }
                Ok(true)
            }
            Err(rustix::io::Errno::WOULDBLOCK) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn is_in_memory(&self) -> bool {
        system::is_in_memory(&self.file)
    }
}

impl Drop for UncachedFile {
    fn drop(&mut self) {
        match self.locked_by.get() {
            // The descriptor was closed as this process was forked.
            Some(owner) if owner.is_ancestor() => return,
            Some(_) => {
                // Closing is not enough while a child that is about to `exec` still has a copy.
                let _ = flock(&*self.file, FlockOperation::Unlock);
                process::keep_in_children(self.file.as_raw_fd());
            }
            None => {}
        }
        // SAFETY: the file is not used again.
        unsafe { ManuallyDrop::drop(&mut self.file) };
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
