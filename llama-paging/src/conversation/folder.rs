//! The folder of conversations: one file for each, and the store that they share.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::format::{self, Cache, Flaw, HEADER_BYTES, Header, History, MAX_BYTES};
use crate::config::PagerConfig;
use crate::error::{PagerError, Result};
use crate::fs::{self, FileSystem};
use crate::os::Buffer;
use crate::os::files::{escape_name, unescape_name};
use crate::store::{Address, Slot, Store};
use crate::sync::lock;

const BLOCKS: &str = "blocks";
const PENDING: &str = "pending";
const SUFFIX: &str = ".conversation";
const LONGEST_NAME: usize = 200;

pub(super) type Slots = HashMap<Address, Arc<Slot>>;

pub(crate) struct Folder {
    path: PathBuf,
    config: PagerConfig,
    files: Arc<dyn FileSystem>,
    pub store: Arc<Store>,
    index: Mutex<Index>,
}

/// Its lock also puts saves, resumes and deletions in one order.
#[derive(Default)]
pub(super) struct Index {
    /// The blocks that each file on disk may name. Holding them keeps them from being freed.
    claims: HashMap<String, Slots>,
    /// Conversations that have the same start share its blocks.
    known: HashMap<Address, Weak<Slot>>,
}

impl Folder {
    pub fn open(config: &PagerConfig, path: &Path) -> Result<Self> {
        let (files, blocks) = (config.file_system.clone(), path.join(BLOCKS));
        files.create_folder(path).map_err(PagerError::io("create", path))?;
        let file = files.open(&blocks, true).map_err(PagerError::io("open", &blocks))?;
        if !file.try_lock().map_err(PagerError::io("lock", &blocks))? {
            return Err(PagerError::InUse { path: path.to_owned() });
        }
        let store = Store::new(file, &blocks, config.disk_quota);
        let folder = Self { path: path.to_owned(), config: config.clone(), files, store, index: Mutex::default() };

        folder.remove_pending()?;
        // The last process may have died before its rename was safe, and its old blocks are about to go.
        folder.sync()?;
        let _ = folder.files.sync_folder(&path.join(".."));
        let mut all_readable = true;
        for name in folder.list()? {
            if let Err(error) = folder.cache(&name).and_then(|cache| folder.claim(&mut folder.lock(), &name, &cache)) {
                tracing::warn!(%error, "a conversation's KV cannot be resumed");
                all_readable = false;
            }
        }
        if all_readable { folder.store.reclaim_unclaimed() } else { folder.store.keep_unclaimed() }?;
        Ok(folder)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        let why = match name {
            "" => "it is empty",
            _ if name.len() > LONGEST_NAME => "it is longer than 200 bytes",
            _ if name.starts_with('.') => "it starts with a dot",
            _ if name.contains(['/', '\\']) => "it has a slash",
            _ if name.contains(char::is_control) => "it has a control character",
            _ if unescape_name(&escape_name(name)) != name => "it has a private character that stands for another here",
            _ => return Ok(self.path.join(format!("{}{SUFFIX}", escape_name(name)))),
        };
        Err(PagerError::InvalidName { name: name.to_owned(), why })
    }

    pub(super) fn list(&self) -> Result<Vec<String>> {
        let entries = self.files.list(&self.path).map_err(PagerError::io("list", &self.path))?;
        let names = entries.iter().filter_map(|entry| entry.to_str()?.strip_suffix(SUFFIX)).map(unescape_name);
        let mut names: Vec<_> = names.filter(|name| self.path_of(name).is_ok()).map(String::from).collect();
        names.sort();
        Ok(names)
    }

    /// Fails unless a save can have this name.
    pub(super) fn check_name(&self, name: &str) -> Result<()> {
        if self.is_taken_by_another(name)? {
            let why = "it differs only in case from another, and this file system ignores case";
            return Err(PagerError::InvalidName { name: name.to_owned(), why });
        }
        Ok(())
    }

    /// Fails if the name would reach the file of another conversation.
    pub(super) fn check_own(&self, name: &str) -> Result<()> {
        if self.is_taken_by_another(name)? { Err(PagerError::NoSuchConversation(name.to_owned())) } else { Ok(()) }
    }

    fn is_taken_by_another(&self, name: &str) -> Result<bool> {
        let (path, names) = (self.path_of(name)?, self.list()?);
        // NTFS compares in upper case, and APFS in lower.
        let is_alike =
            |other: &String| other.to_uppercase() == name.to_uppercase() || other.to_lowercase() == name.to_lowercase();
        let is_free = || self.files.open(&path, false).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        Ok(names.iter().all(|other| other != name) && names.iter().any(is_alike) && !is_free())
    }

    pub(super) fn history(&self, name: &str) -> Result<History> {
        self.check_own(name)?;
        self.read(name, |header| header.history.end(), History::decode)
    }

    pub(super) fn cache(&self, name: &str) -> Result<Cache> {
        self.read(name, |header| header.cache.end(), Cache::decode)
    }

    /// Reads a file up to `end`, if it is that long, and decodes that.
    fn read<T>(
        &self,
        name: &str,
        end: fn(&Header) -> usize,
        decode: fn(&Header, &[u8]) -> Result<T, Flaw>,
    ) -> Result<T> {
        let path = self.path_of(name)?;
        let file = self.files.open(&path, false).map_err(|error| missing(name, &path, "open", error))?;
        let (file_len, _) = file.stamp().map_err(PagerError::io("examine", &path))?;
        let explain = |flaw| match flaw {
            Flaw::Newer(version) => PagerError::NewerVersion { path: path.clone(), version },
            Flaw::Damaged(what) => PagerError::Damaged { path: path.clone(), what: what.into() },
        };
        let start_of_file = |len: usize| {
            if len as u64 > file_len {
                return Err(explain(Flaw::Damaged("it ends too soon")));
            }
            let mut bytes = Buffer::new(len)?;
            fs::read_all(&*file, &mut [IoSliceMut::new(bytes.padded_mut())], 0, len)
                .map_err(PagerError::io("read", &path))?;
            Ok(bytes)
        };
        let header = Header::decode(&start_of_file(HEADER_BYTES)?).map_err(explain)?;
        decode(&header, &start_of_file(end(&header))?).map_err(explain)
    }

    /// The slots of a conversation that is on disk, which are held from now on.
    pub(super) fn claim(&self, index: &mut Index, name: &str, cache: &Cache) -> Result<Slots> {
        let store_len = self.store.len()?;
        let damaged =
            |what: &str| PagerError::Damaged { path: self.path.join(BLOCKS), what: format!("{what} of {name:?}") };
        let mut slots = Slots::new();
        let outcome = cache.addresses().try_for_each(|address| {
            if address.range().end > store_len {
                return Err(damaged("it ends before a KV block"));
            }
            let known = index.known.get(&address).and_then(Weak::upgrade);
            let slot =
                known.or_else(|| self.store.adopt(address)).ok_or_else(|| damaged("another KV block overlaps one"))?;
            index.known.insert(address, Arc::downgrade(&slot));
            slots.insert(address, slot);
            Ok(())
        });
        index.claims.entry(name.to_owned()).or_default().extend(slots.clone());
        outcome.map(|()| slots)
    }

    /// Replaces a conversation's file, all or nothing. Returns the bytes written.
    pub(super) fn commit(
        &self,
        index: &mut Index,
        name: &str,
        history: &History,
        cache: &Cache,
        slots: Slots,
    ) -> Result<u64> {
        let (path, pending) = (self.path_of(name)?, self.path.join(PENDING));
        let bytes = format::encode(history, cache);
        if bytes.len() > MAX_BYTES {
            return Err(PagerError::Unsupported("the tokens, metadata and recurrent state are over 1 GiB".into()));
        }
        let bytes = Buffer::copy_of(&bytes)?;
        self.store.sync()?;
        self.remove_pending()?;
        let written = self.files.open(&pending, true).and_then(|file| {
            fs::write_all(&*file, &mut [IoSlice::new(bytes.padded())], 0)?;
            file.sync()
        });
        if let Err(error) = written {
            let _ = self.remove_pending();
            return Err(PagerError::io("write", &pending)(error));
        }

        // Until the rename is known to be safe, a crash may leave either file.
        index.known.extend(slots.iter().map(|(address, slot)| (*address, Arc::downgrade(slot))));
        index.claims.entry(name.to_owned()).or_default().extend(slots.clone());
        self.files.rename(&pending, &path).map_err(PagerError::io("replace", &path))?;
        self.sync()?;
        index.claims.insert(name.to_owned(), slots);
        self.reclaim(index);
        Ok(bytes.padded().len() as u64)
    }

    pub(super) fn delete(&self, index: &mut Index, name: &str) -> Result<()> {
        self.check_own(name)?;
        let path = self.path_of(name)?;
        self.files.remove(&path).map_err(|error| missing(name, &path, "remove", error))?;
        self.sync()?;
        index.claims.remove(name);
        self.reclaim(index);
        Ok(())
    }

    fn reclaim(&self, index: &mut Index) {
        index.known.retain(|_, slot| slot.strong_count() > 0);
        self.store.reclaim();
    }

    fn sync(&self) -> Result<()> {
        self.files.sync_folder(&self.path).map_err(PagerError::io("sync", &self.path))
    }

    fn remove_pending(&self) -> Result<()> {
        let pending = self.path.join(PENDING);
        match self.files.remove(&pending) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(PagerError::io("remove", &pending)(error)),
            _ => Ok(()),
        }
    }
}

impl Index {
    pub fn slots_of(&self, name: &str) -> impl Iterator<Item = &Arc<Slot>> {
        self.claims.get(name).into_iter().flat_map(Slots::values)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The claims are about to be dropped, and their blocks must stay.
        self.store.freeze();
        *self.lock() = Index::default();
        if let Err(error) = self.store.leave_file(&self.config) {
            tracing::warn!(%error, "the folder stays locked until the contexts that have KV in it are dropped");
        }
    }
}

fn missing(name: &str, path: &Path, action: &'static str, error: io::Error) -> PagerError {
    match error.kind() {
        io::ErrorKind::NotFound => PagerError::NoSuchConversation(name.to_owned()),
        _ => PagerError::io(action, path)(error),
    }
}
