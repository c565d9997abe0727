//! The file that KV blocks are written to.
//!
//! A block is never changed in place: its slot is written once, and freed when the last reference
//! to it goes. The file holds nothing but blocks, so whoever holds a slot holds its checksum.

mod read_ahead;
mod space;

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

pub(crate) use read_ahead::ReadAhead;
use space::Space;

use crate::config::PagerConfig;
use crate::error::{PagerError, Result};
use crate::fs::{self, ALIGNMENT, File};
use crate::layout::{FRAME, Format, merged};
use crate::os::{Buffer, io_alignment};
use crate::sync::lock;

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

pub(crate) struct Store {
    /// `None` once the store has left its file with no block to keep.
    file: RwLock<Option<Box<dyn File>>>,
    path: PathBuf,
    quota: Option<u64>,
    in_memory: bool,
    space: Mutex<Space>,
    /// Ranges whose slots are gone. Punching is slow, so it is left to [`Store::reclaim`].
    dropped: Mutex<Vec<Range<u64>>>,
    dropped_bytes: AtomicU64,
    /// Whether the file has to stay as it is, whatever slots are dropped.
    frozen: AtomicBool,
    bytes: AtomicU64,
    pub read_ahead: ReadAhead,
}

/// Where a block is, and what should come back from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub offset: u64,
    pub len: u32,
    pub format: Format,
    pub checksum: u64,
}

impl Address {
    /// The range of the file that the format gives it, which is the same under any size of page.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len).next_multiple_of(ALIGNMENT as u64)
    }

    /// What this system reads and writes for it.
    pub fn padded_len(&self) -> usize {
        (self.len as usize).next_multiple_of(io_alignment())
    }
}

/// One block in the store.
pub(crate) struct Slot {
    pub store: Arc<Store>,
    pub address: Address,
    /// The part of the file that it keeps from others. A block that this process wrote keeps its padding too.
    range: Range<u64>,
}

/// A block on its way into the store.
pub(crate) struct Block<'a> {
    /// Aligned, with `len` bytes of data and then padding.
    pub padded: &'a [u8],
    pub len: usize,
    pub format: Format,
}

impl Store {
    pub fn new(file: Box<dyn File>, path: &Path, quota: Option<u64>) -> Arc<Self> {
        let in_memory = file.is_in_memory();
        if in_memory {
            tracing::warn!(path = %path.display(), "the store is in RAM, so evicting KV to it frees nothing");
        }
        Arc::new(Self {
            file: RwLock::new(Some(file)),
            path: path.to_owned(),
            quota,
            in_memory,
            space: Mutex::default(),
            dropped: Mutex::default(),
            dropped_bytes: AtomicU64::new(0),
            frozen: AtomicBool::new(false),
            bytes: AtomicU64::new(0),
            read_ahead: ReadAhead::default(),
        })
    }

    /// A store with no name, which vanishes with the process.
    pub fn scratch(config: &PagerConfig) -> Result<Arc<Self>> {
        Ok(Self::new(scratch_file(config)?, &config.cache_dir, config.disk_quota))
    }

    /// Runs one operation on the file.
    fn with_file<T>(&self, action: &'static str, operation: impl FnOnce(&dyn File) -> io::Result<T>) -> Result<T> {
        let file = self.file.read().unwrap_or_else(PoisonError::into_inner);
        let file = file.as_deref().ok_or_else(|| io::Error::other("its pager has been dropped"));
        file.and_then(operation).map_err(PagerError::io(action, &self.path))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Its path, if it is not read and written with direct I/O.
    pub fn path_if_buffered(&self) -> Option<&Path> {
        matches!(self.with_file("examine", |file| Ok(file.is_direct())), Ok(false)).then_some(&self.path)
    }

    /// What the store itself costs in RAM.
    pub fn resident_bytes(&self) -> u64 {
        if self.in_memory { self.bytes() } else { 0 }
    }

    /// Writes consecutive blocks of one tensor, in as few requests as their places allow. `after`
    /// is the block before them.
    pub fn write(self: &Arc<Self>, blocks: &[Block<'_>], after: Option<&Slot>) -> Result<Vec<Arc<Slot>>> {
        let checksums: Vec<_> = blocks.iter().map(|block| checksum(&block.padded[..block.len])).collect();
        let mut after = after.filter(|slot| Arc::ptr_eq(&slot.store, self)).map(|slot| slot.range.end);
        after = after.map(|end| end.next_multiple_of(io_alignment() as u64));
        let mut space = lock(&self.space);
        let needed = self.bytes() + blocks.iter().map(|block| block.padded.len() as u64).sum::<u64>();
        if let Some(quota) = self.quota.filter(|&quota| needed > quota) {
            return Err(PagerError::QuotaExceeded { quota, needed });
        }
        let slots: Vec<_> = (blocks.iter().zip(checksums))
            .map(|(block, checksum)| {
                let offset = space.take(block.padded.len() as u64, after);
                let end = *after.insert(offset + block.padded.len() as u64);
                self.slot(Address { offset, len: block.len as u32, format: block.format, checksum }, offset..end)
            })
            .collect();
        drop(space);

        let mut parts: Vec<_> = blocks.iter().map(|block| IoSlice::new(block.padded)).collect();
        for run in adjacent_runs(&slots) {
            let offset = slots[run.start].address.offset;
            self.with_file("write to", |file| fs::write_all(file, &mut parts[run], offset))?;
        }
        Ok(slots)
    }

    /// Claims a block that an earlier process wrote. `None` if it overlaps another.
    pub fn adopt(self: &Arc<Self>, address: Address) -> Option<Arc<Slot>> {
        lock(&self.space).take_exactly(address.range()).then(|| self.slot(address, address.range()))
    }

    fn slot(self: &Arc<Self>, address: Address, range: Range<u64>) -> Arc<Slot> {
        self.bytes.fetch_add(range.end - range.start, Relaxed);
        Arc::new(Slot { store: self.clone(), address, range })
    }

    pub fn sync(&self) -> Result<()> {
        self.with_file("sync", |file| file.sync())
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.with_file("examine", |file| file.stamp())?.0)
    }

    /// Gives the space of dropped slots back to the file system.
    pub fn reclaim(&self) {
        // A hole also covers the unused space between dropped blocks, so nothing may be written there meanwhile.
        let mut space = lock(&self.space);
        let mut dropped = std::mem::take(&mut *lock(&self.dropped));
        self.dropped_bytes.fetch_sub(dropped.iter().map(|range| range.end - range.start).sum(), Relaxed);
        dropped.sort_unstable_by_key(|range| range.start);
        for run in dropped.chunk_by(|before, next| space.is_unused(before.end..next.start)) {
            self.punch(run[0].start..run[run.len() - 1].end);
        }
        dropped.into_iter().for_each(|range| space.give_back(range));
    }

    /// What [`Store::reclaim`] would give back.
    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes.load(Relaxed)
    }

    /// Gives back all that no slot claims, such as what a process left when it was killed.
    pub fn reclaim_unclaimed(&self) -> Result<()> {
        let len = self.len()?;
        lock(&self.space).gaps(len).into_iter().for_each(|gap| self.punch(gap));
        Ok(())
    }

    /// Writes only past the present end from now on, because something unreadable may have blocks here.
    pub fn keep_unclaimed(&self) -> Result<()> {
        let len = self.len()?;
        lock(&self.space).avoid_up_to(len);
        Ok(())
    }

    /// Leaves the file as it is from now on, whatever slots are dropped.
    pub fn freeze(&self) {
        self.reclaim();
        self.frozen.store(true, Relaxed);
    }

    /// Closes the file of a frozen store, which nothing writes any more. Blocks that are still in use first move to a
    /// file with no name, at the same offsets. If that fails, the store keeps the file that it has.
    pub fn leave_file(&self, config: &PagerConfig) -> Result<()> {
        self.reclaim();
        let align_start = |range: Range<u64>| range.start - range.start % io_alignment() as u64..range.end;
        let live = merged(lock(&self.space).taken().map(align_start));
        let copy = (!live.is_empty()).then(|| self.copy_to_scratch(&live, config)).transpose()?;
        *self.file.write().unwrap_or_else(PoisonError::into_inner) = copy;
        self.frozen.store(false, Relaxed);
        Ok(())
    }

    fn copy_to_scratch(&self, ranges: &[Range<u64>], config: &PagerConfig) -> Result<Box<dyn File>> {
        let (copy, mut passing) = (scratch_file(config)?, Buffer::new(FRAME)?);
        for range in ranges {
            for offset in range.clone().step_by(FRAME) {
                let len = (range.end - offset).min(FRAME as u64) as usize;
                let bytes = &mut passing[..len.next_multiple_of(io_alignment())];
                self.with_file("read", |file| fs::read_all(file, &mut [IoSliceMut::new(bytes)], offset, len))?;
                fs::write_all(&*copy, &mut [IoSlice::new(bytes)], offset)
                    .map_err(PagerError::io("write to", &config.cache_dir))?;
            }
        }
        Ok(copy)
    }

    /// Where holes cannot be made, the space is still used again.
    fn punch(&self, range: Range<u64>) {
        let punch = |file: &dyn File| file.punch_hole(range.start, range.end - range.start);
        if !self.frozen.load(Relaxed)
            && let Err(error) = self.with_file("make a hole in", punch)
        {
            tracing::debug!(%error, "cannot return the store's space to the file system");
        }
    }
}

fn scratch_file(config: &PagerConfig) -> Result<Box<dyn File>> {
    let (files, folder) = (&config.file_system, &config.cache_dir);
    files.create_folder(folder).map_err(PagerError::io("create", folder))?;
    files.create_scratch(folder).map_err(PagerError::io("create a file in", folder))
}

impl Slot {
    /// Reads slots into `outs`, each aligned and of its slot's padded length, without checking them.
    /// Returns how much came from flash.
    pub fn read_many(slots: &[Arc<Slot>], outs: &mut [&mut [u8]]) -> Result<u64> {
        let pairs = slots.iter().zip(outs);
        let left = pairs
            .filter_map(|(slot, out)| (!slot.store.read_ahead.take(slot.address.offset, out)).then_some((slot, out)));
        let (slots, mut parts): (Vec<_>, Vec<_>) = left.map(|(slot, out)| (slot.clone(), IoSliceMut::new(out))).unzip();
        for run in adjacent_runs(&slots) {
            let Slot { store, address, .. } = &*slots[run.start];
            let len = (slots[run.end - 1].address.range().end - address.offset) as usize;
            store.with_file("read", |file| fs::read_all(file, &mut parts[run], address.offset, len))?;
        }
        Ok(slots.iter().map(|slot| slot.address.padded_len() as u64).sum())
    }

    /// The block's bytes out of what was read for it, if they are right.
    pub fn verify<'a>(&self, padded: &'a [u8]) -> Result<&'a [u8]> {
        let bytes = &padded[..self.address.len as usize];
        if checksum(bytes) == self.address.checksum { Ok(bytes) } else { Err(self.damaged("fails its checksum")) }
    }

    pub fn read(self: &Arc<Self>) -> Result<Buffer> {
        let mut buffer = Buffer::new(self.address.len as usize)?;
        Self::read_many(std::slice::from_ref(self), &mut [buffer.padded_mut()])?;
        self.verify(&buffer)?;
        Ok(buffer)
    }

    pub fn damaged(&self, what: impl std::fmt::Display) -> PagerError {
        let what = format!("the KV block at offset {} {what}", self.address.offset);
        PagerError::Damaged { path: self.store.path.clone(), what }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.store.read_ahead.forget(self.address.offset);
        self.store.bytes.fetch_sub(self.range.end - self.range.start, Relaxed);
        self.store.dropped_bytes.fetch_add(self.range.end - self.range.start, Relaxed);
        lock(&self.store.dropped).push(self.range.clone());
    }
}

/// Splits `slots` into the runs that one request can cover.
fn adjacent_runs(slots: &[Arc<Slot>]) -> impl Iterator<Item = Range<usize>> {
    let runs = slots.chunk_by(|before, next| {
        Arc::ptr_eq(&before.store, &next.store)
            && before.address.offset + before.address.padded_len() as u64 == next.address.offset
    });
    runs.scan(0, |start, run| Some(std::mem::replace(start, *start + run.len())..*start))
}
