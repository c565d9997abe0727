//! Page-aligned bytes that go straight back to the system when dropped.

use std::ops::{Deref, DerefMut};

use super::{HUGE_PAGE, Mapping, io_alignment, page_size};
use crate::error::Result;

/// Zeroed bytes, fit for direct I/O. A `Vec` would leave freed memory with the allocator.
pub(crate) struct Buffer {
    mapping: Mapping,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        let mapping = Mapping::reserve(len, if len >= HUGE_PAGE { HUGE_PAGE } else { page_size() })?;
        mapping.pages.commit(0..mapping.pages.len)?;
        if len >= HUGE_PAGE {
            mapping.pages.set_huge(0..len - len % HUGE_PAGE, true);
        }
        Ok(Self { mapping, len })
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// What the system is charged once it is all written.
    pub fn footprint(&self) -> u64 {
        self.mapping.pages.len as u64
    }

    /// The bytes, and what follows them up to a whole number of I/O blocks.
    pub fn padded(&self) -> &[u8] {
        // SAFETY: the mapping is whole pages, which are whole I/O blocks, and it lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.mapping.pages.base, self.len.next_multiple_of(io_alignment())) }
    }

    pub fn padded_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `padded`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.pages.base, self.len.next_multiple_of(io_alignment())) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded()[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.padded_mut()[..len]
    }
}
