//! Where units are restored from.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::Format;
use crate::os::Buffer;

/// A KV block in the compressed tier, or a card's unit in RAM.
pub(crate) struct Blob {
    pub format: Format,
    pub bytes: Buffer,
}

/// Where a unit can be restored from. `Slot` is the store's handle on a block.
#[derive(Clone)]
pub(crate) enum Origin<Slot> {
    /// With the checksum that it had when it was first read.
    ModelFile(Option<u64>),
    Slot(Slot),
    Blob(Arc<Blob>),
}

/// Bytes of a buffer that are consecutive in a model file.
pub(crate) struct Run {
    /// The file's index among those of its region.
    pub file: usize,
    pub file_offset: u64,
    pub range: Range<usize>,
    pub repack: Option<LazyRepack>,
}

/// Rearranges a tensor's rows, in groups that are independent of each other.
pub(crate) struct Repack {
    pub group_bytes: usize,
    /// From whole groups, or the shorter last one, to the same number of bytes.
    pub apply: Box<Rearrange>,
}

/// It is worked out by the first restore, since that calls into ggml, and `exit` waits for restores but not for a load.
pub(crate) type LazyRepack = LazyLock<Repack, Box<dyn FnOnce() -> Repack + Send>>;

type Rearrange = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

impl Run {
    pub fn is_repacked(&self) -> bool {
        self.repack.is_some()
    }

    /// What has to be read to make `wanted`.
    pub fn source_of(&self, wanted: &Range<usize>) -> Range<usize> {
        let group = self.repack.as_ref().map_or(1, |repack| repack.group_bytes);
        let (start, end) = (wanted.start - self.range.start, wanted.end - self.range.start);
        self.range.start + start / group * group..(self.range.start + end.next_multiple_of(group)).min(self.range.end)
    }

    pub fn file_offset_of(&self, offset: usize) -> u64 {
        self.file_offset + (offset - self.range.start) as u64
    }
}
