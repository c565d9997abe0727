//! Whole reads and writes, built from aligned ones that may stop short.

use std::io::{self, IoSlice, IoSliceMut};

use super::{ALIGNMENT, File};
use crate::os::files::io_alignment;

/// Reads at least `needed` bytes into `parts`. The file may end anywhere after that.
pub(crate) fn read_all(
    file: &dyn File,
    mut parts: &mut [IoSliceMut<'_>],
    offset: u64,
    needed: usize,
) -> io::Result<()> {
    let mut done = 0;
    loop {
        let len = file.read_at(parts, offset + done as u64)?;
        if done + len >= needed {
            return Ok(());
        }
        let whole = len - len % ALIGNMENT;
        if whole == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file is shorter than it should be"));
        }
        IoSliceMut::advance_slices(&mut parts, whole);
        done += whole;
    }
}

pub(crate) fn write_all(file: &dyn File, mut parts: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
    while !parts.is_empty() {
        let len = file.write_at(parts, offset)?;
        let whole = len - len % ALIGNMENT;
        if whole == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        IoSlice::advance_slices(&mut parts, whole);
        offset += whole as u64;
    }
    Ok(())
}

/// Reads any range in one request, straight into `out` but for its ragged ends. `out` must lie as
/// far into a page as `offset` does.
pub(crate) fn read_unaligned(file: &dyn File, out: &mut [u8], offset: u64) -> io::Result<()> {
    let (page, skip) = (io_alignment(), offset as usize % io_alignment());
    debug_assert_eq!(out.as_ptr().addr() % page, skip);
    let needed = skip + out.len();
    let (head, rest) = out.split_at_mut(((page - skip) % page).min(out.len()));
    let (middle, tail) = rest.split_at_mut(rest.len() - rest.len() % page);

    let mut ends = vec![0; 3 * page];
    let start = ends.as_ptr().addr().wrapping_neg() % page;
    let (first, last) = ends[start..][..2 * page].split_at_mut(page);
    let wanted = [(!head.is_empty(), &mut *first), (!middle.is_empty(), middle), (!tail.is_empty(), &mut *last)];
    let mut parts: Vec<_> = wanted.into_iter().filter(|part| part.0).map(|part| IoSliceMut::new(part.1)).collect();
    read_all(file, &mut parts, offset - skip as u64, needed)?;

    head.copy_from_slice(&first[skip..skip + head.len()]);
    tail.copy_from_slice(&last[..tail.len()]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::{FileSystem, Os};
    use crate::os::Buffer;

    #[test]
    fn any_range_reads_right_up_to_a_ragged_end_of_file() {
        let folder = tempfile::tempdir().unwrap();
        let (path, page) = (folder.path().join("data"), io_alignment());
        let data: Vec<u8> = (0..5 * page + 100).map(|i| (i % 251) as u8).collect();
        std::fs::write(&path, &data).unwrap();
        let file = Os.open(&path, false).unwrap();
        let mut buffer = Buffer::new(8 * page).unwrap();

        let edges = [0, 1, page - 1, page, page + 1, 2 * page, 3 * page + 32, data.len()];
        for (start, end) in edges.iter().flat_map(|&start| edges.map(|end| (start, end))).filter(|(a, b)| a < b) {
            buffer.fill(0xff);
            read_unaligned(&*file, &mut buffer[start..end], start as u64).unwrap();
            assert_eq!(buffer[start..end], data[start..end]);
            assert!(buffer[..start].iter().chain(&buffer[end..]).all(|&byte| byte == 0xff), "{start}..{end}");
        }
        let past_the_end = read_unaligned(&*file, &mut buffer[..data.len() + 1], 0).unwrap_err();
        assert_eq!(past_the_end.kind(), io::ErrorKind::UnexpectedEof);
    }
}
