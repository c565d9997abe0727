//! Reads weights back from the model file, repacking them if the CPU back end wants that.

use std::ops::Range;
use std::sync::Arc;

use super::{Job, ModelFile, Origin, Workspace, address_of};
use crate::error::Result;
use crate::layout::{Extent, Repack, Run};
use crate::memory::Memory;
use crate::os::io_alignment;
use crate::store::checksum;

impl Repack {
    /// Repacks `source`, and puts the part that starts `skip` bytes in into `out`.
    fn apply_part(&self, mut source: &[u8], mut skip: usize, mut out: &mut [u8]) {
        while !out.is_empty() {
            let whole = if out.len() == source.len() { out.len() } else { out.len() - out.len() % self.group_bytes };
            let (used, made) = if skip == 0 && whole > 0 {
                (self.apply)(&source[..whole], &mut out[..whole]);
                (whole, whole)
            } else {
                // A group that lies across the edge of the unit.
                let mut group = vec![0; self.group_bytes.min(source.len())];
                (self.apply)(&source[..group.len()], &mut group);
                let made = out.len().min(group.len() - skip);
                out[..made].copy_from_slice(&group[skip..skip + made]);
                (group.len(), made)
            };
            (source, skip, out) = (&source[used..], 0, &mut out[made..]);
        }
    }
}

/// Fills `range` of a committed buffer from `runs`. `inspect` sees the bytes before they are handed over.
pub(crate) fn fill_weights(
    memory: &dyn Memory,
    (runs, files): (&[Run], &[Arc<ModelFile>]),
    range: Range<usize>,
    workspace: &mut Workspace,
    on_read: &mut dyn FnMut(u64),
    inspect: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let extent = Extent::contiguous(range.start, range.len());
    let in_place = address_of(memory, extent);
    let image = match in_place {
        // SAFETY: the extent is committed, and nothing else touches it until this job ends.
        Some(bytes) => unsafe { &mut *bytes },
        None => &mut workspace.made.get(range.len() + io_alignment())?[range.start % io_alignment()..][..range.len()],
    };

    let runs = &runs[runs.partition_point(|run| run.range.end <= range.start)..];
    let runs = &runs[..runs.partition_point(|run| run.range.start < range.end)];
    let pieces = runs.iter().map(|run| (run, run.range.start.max(range.start)..run.range.end.min(range.end)));
    let in_image = |piece: &Range<usize>| piece.start - range.start..piece.end - range.start;
    let image_start = image.as_ptr().addr();
    let (direct, staged): (Vec<_>, Vec<_>) = pieces.clone().partition(|(run, piece)| {
        let address = image_start + in_image(piece).start;
        !run.is_repacked() && address % io_alignment() == run.file_offset_of(piece.start) as usize % io_alignment()
    });

    for (run, piece) in &direct {
        files[run.file].read(&mut image[in_image(piece)], run.file_offset_of(piece.start))?;
    }
    let padded =
        |run: &Run, piece: &Range<usize>| run.source_of(piece).len().next_multiple_of(io_alignment()) + io_alignment();
    let mut sources = Vec::new();
    if !staged.is_empty() {
        let mut room = workspace.read.get(staged.iter().map(|(run, piece)| padded(run, piece)).sum())?;
        for (run, piece) in &staged {
            let (pages, source) = (room.split_off_mut(..padded(run, piece)).unwrap_or_default(), run.source_of(piece));
            sources.push(files[run.file].read_padded(pages, run.file_offset_of(source.start), source.len())?);
        }
    }
    on_read(pieces.clone().map(|(run, piece)| run.source_of(&piece).len() as u64).sum());

    for ((run, piece), source) in staged.iter().zip(sources) {
        match &run.repack {
            Some(repack) => {
                repack.apply_part(source, piece.start - run.source_of(piece).start, &mut image[in_image(piece)])
            }
            None => image[in_image(piece)].copy_from_slice(source),
        }
    }
    // The padding between tensors is part of the checksum.
    let mut end = 0;
    for piece in pieces.map(|(_, piece)| in_image(&piece)).chain(std::iter::once(range.len()..range.len())) {
        image[end..piece.start].fill(0);
        end = piece.end;
    }
    inspect(image)?;
    if in_place.is_none() { memory.write(extent, image) } else { Ok(()) }
}

pub(super) fn restore(job: &Job, workspace: &mut Workspace, on_read: &mut dyn FnMut(u64)) -> Result<Vec<u64>> {
    let (parts, runs, files) = (job.parts(), &job.region.runs, &job.region.files);
    let start = parts[0].extent.offset;
    let range = start..start + parts.iter().map(|part| part.extent.len).sum::<usize>();
    let mut checksums = Vec::new();
    let mut verify = |image: &[u8]| {
        for (part, origin) in parts.iter().zip(&job.origins) {
            let Extent { offset, len, .. } = part.extent;
            let found = checksum(&image[offset - start..][..len]);
            let after = &runs[runs.partition_point(|run| run.range.end <= offset)..];
            let mut sources = after.iter().take_while(|run| run.range.start < offset + len).map(|run| &files[run.file]);
            match origin {
                Origin::ModelFile(Some(expected)) if *expected == found => {}
                Origin::ModelFile(None) => sources.try_for_each(|file| file.check_unchanged())?,
                _ => return Err(sources.next().unwrap_or(&files[0]).changed()),
            }
            checksums.push(found);
        }
        Ok(())
    };
    fill_weights(&*job.region.memory, (runs, files), range, workspace, on_read, &mut verify)?;
    Ok(checksums)
}
