//! Whole reads and writes, built from aligned ones that may stop short.

use std::io::{self, IoSlice, IoSliceMut, Read};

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

/// Reads any range in one request, into `before`, `out` and `after` in turn. `offset` is that of `out`, which must lie
/// as far into a page. Its whole pages are read straight into place.
pub(crate) fn read_unaligned(file: &dyn File, [before, out, after]: [&mut [u8]; 3], offset: u64) -> io::Result<()> {
    let (page, start) = (io_alignment(), offset - before.len() as u64);
    debug_assert_eq!(out.as_ptr().addr() % page, offset as usize % page);
    let skip = start as usize % page;
    let needed = skip + before.len() + out.len() + after.len();
    let ragged = (offset as usize).wrapping_neg() % page;
    // Without a whole page, it all goes through the first of the two buffers.
    let (head, rest) = out.split_at_mut(if ragged + page <= out.len() { ragged } else { out.len() });
    let (middle, tail) = rest.split_at_mut(rest.len() - rest.len() % page);

    let (split, len) = (skip + before.len() + head.len(), (needed - middle.len()).next_multiple_of(page));
    let mut ends = vec![0; len + page];
    let aligned = ends.as_ptr().addr().wrapping_neg() % page;
    let ends = &mut ends[aligned..][..len];
    let (first, last) = ends.split_at_mut(if middle.is_empty() { len } else { split });
    let mut parts: Vec<_> =
        [first, middle, last].into_iter().filter(|part| !part.is_empty()).map(IoSliceMut::new).collect();
    read_all(file, &mut parts, start - skip as u64, needed)?;

    let mut ends = &ends[skip..];
    [before, head, tail, after].into_iter().try_for_each(|part| ends.read_exact(part))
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
            for margin in [0, 7, page + 9] {
                let (mut before, mut after) = (vec![0; margin.min(start)], vec![0; margin.min(data.len() - end)]);
                buffer.fill(0xff);
                read_unaligned(&*file, [&mut before, &mut buffer[start..end], &mut after], start as u64).unwrap();
                let expected = &data[start - before.len()..end + after.len()];
                assert!([&before, &buffer[start..end], &after].concat() == expected, "{start}..{end} and {margin}");
                assert!(buffer[..start].iter().chain(&buffer[end..]).all(|&byte| byte == 0xff), "{start}..{end}");
            }
        }
        let past_the_end = read_unaligned(&*file, [&mut [], &mut buffer[..data.len() + 1], &mut []], 0).unwrap_err();
        assert_eq!(past_the_end.kind(), io::ErrorKind::UnexpectedEof);
    }
}
