//! Host memory that keeps its addresses while its pages come and go.
//!
//! Extents need not be whole pages: quantised blocks, experts and strips of transposed values are
//! not. So each page counts its committed bytes, and is freed when none is left. Bytes that are not
//! committed are always zero, though on Windows a page with no committed byte cannot be read.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::Result;
use crate::layout::{Extent, FRAME, joined, merged};
use crate::memory::{Capabilities, Contents, Fill, Memory, Release};
use crate::os::{LooseFrame, Mapping, UNCOMMITTED_READS_AS_ZEROS, page_size};
use crate::sync::lock;

/// Each moved frame is an area in the process's memory map, of which Linux allows 65530.
const MAX_MOVED_FRAMES: usize = 4096;

pub(crate) struct HostMemory {
    mapping: Mapping,
    contents: Contents,
    trap: bool,
    page: usize,
    ledger: Mutex<Ledger>,
    resident: AtomicU64,
}

struct Ledger {
    /// For each page.
    committed_bytes: Vec<u32>,
    frames: Vec<Frame>,
    moved_frames: usize,
}

#[derive(Clone, Copy, Default)]
struct Frame {
    committed_pages: u32,
    /// Set when it is committed all at once. A huge page takes a third of the time to fault in.
    huge: bool,
    /// Its memory was another frame's.
    moved: bool,
}

impl HostMemory {
    /// With `trap`, touching an evicted page is a fault, as on Windows it always is.
    pub fn new(len: usize, contents: Contents, trap: bool) -> Result<Self> {
        let len = len.max(1).next_multiple_of(FRAME);
        let (mapping, trap) = (Mapping::reserve(len, FRAME)?, trap && UNCOMMITTED_READS_AS_ZEROS);
        mapping.pages.set_huge(0..len, false);
        if trap && contents == Contents::Weights {
            // SAFETY: nothing points into the mapping yet.
            unsafe { mapping.pages.set_trap(0..len, true) }?;
        }
        let page = page_size();
        let ledger = Ledger {
            committed_bytes: vec![0; len / page],
            frames: vec![Frame::default(); len / FRAME],
            moved_frames: 0,
        };
        Ok(Self { mapping, contents, trap, page, ledger: Mutex::new(ledger), resident: AtomicU64::new(0) })
    }

    pub fn base(&self) -> *mut u8 {
        self.mapping.pages.base
    }

    fn pages_of(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start / self.page..bytes.end.div_ceil(self.page)
    }

    /// The part of `bytes` that lies on `page`.
    fn on_page(&self, bytes: &Range<usize>, page: usize) -> Range<usize> {
        bytes.start.max(page * self.page)..bytes.end.min((page + 1) * self.page)
    }

    /// The pages that `ranges` touch, in bytes.
    fn page_runs(&self, ranges: &[Range<usize>]) -> Vec<Range<usize>> {
        merged(ranges.iter().map(|bytes| scale(self.pages_of(bytes), self.page)))
    }

    fn stop_trapping(&self, ranges: &[Range<usize>]) -> Result<()> {
        let runs = if self.trap { self.page_runs(ranges) } else { Vec::new() };
        // SAFETY: inside the mapping, and access is only being allowed.
        runs.into_iter().try_for_each(|run| unsafe { self.mapping.pages.set_trap(run, false) })
    }

    /// Has the system commit all the pages that `ranges` add, or none.
    fn commit_pages(&self, ledger: &Ledger, ranges: &[Range<usize>]) -> Result<()> {
        let fresh =
            ranges.iter().flat_map(|bytes| self.pages_of(bytes)).filter(|&page| ledger.committed_bytes[page] == 0);
        let (runs, pages) = (merged(fresh.map(|page| scale(page..page + 1, self.page))), &self.mapping.pages);
        runs.iter().try_for_each(|run| pages.commit(run.clone())).inspect_err(|_| {
            // SAFETY: no byte of these pages is committed.
            runs.iter().for_each(|run| unsafe { pages.discard(run.clone()) });
        })
    }

    fn release_into(&self, extents: &[Extent], why: Release, loose: Option<&mut Vec<LooseFrame>>) {
        let ranges = byte_ranges(extents);
        let mut ledger = lock(&self.ledger);
        let mut freed: Vec<Range<usize>> = Vec::new();
        for bytes in &ranges {
            for page in self.pages_of(bytes) {
                let part = self.on_page(bytes, page);
                ledger.committed_bytes[page] -= part.len() as u32;
                if ledger.committed_bytes[page] > 0 {
                    // SAFETY: these bytes were committed, and nothing is using them.
                    unsafe { self.base().add(part.start).write_bytes(0, part.len()) };
                    continue;
                }
                ledger.frames[page * self.page / FRAME].committed_pages -= 1;
                match freed.last_mut() {
                    Some(run) if run.end == page * self.page => run.end += self.page,
                    _ => freed.push(scale(page..page + 1, self.page)),
                }
            }
        }
        self.resident.fetch_sub(freed.iter().map(|run| run.len() as u64).sum(), Relaxed);
        self.free(&mut ledger, &freed, loose);

        if self.trap && why == Release::Evicted {
            // A page at the edge of a KV block may also hold an empty block, which can be read.
            let inner =
                ranges.iter().map(|bytes| scale(bytes.start.div_ceil(self.page)..bytes.end / self.page, self.page));
            let traps = if self.contents == Contents::Weights { freed } else { inner.collect() };
            for run in traps.into_iter().filter(|run| !run.is_empty()) {
                // SAFETY: the pages hold only evicted bytes. If the system refuses, they just do not trap.
                let _ = unsafe { self.mapping.pages.set_trap(run, true) };
            }
        }
    }

    /// Returns `freed` pages to the system, but for the huge ones that `loose` takes.
    fn free(&self, ledger: &mut Ledger, freed: &[Range<usize>], mut loose: Option<&mut Vec<LooseFrame>>) {
        let pages = &self.mapping.pages;
        let (mut renew, mut discard) = (Vec::new(), Vec::new());
        for run in freed {
            for index in run.start / FRAME..run.end.div_ceil(FRAME) {
                let (frame, whole) = (&mut ledger.frames[index], scale(index..index + 1, FRAME));
                if frame.committed_pages == 0 && (frame.moved || (frame.huge && loose.is_some())) {
                    // SAFETY: no byte of the frame is committed.
                    loose
                        .iter_mut()
                        .filter(|_| frame.huge)
                        .for_each(|loose| loose.extend(unsafe { LooseFrame::take(pages, whole.start) }));
                    ledger.moved_frames -= usize::from(std::mem::take(frame).moved);
                    renew.push(whole);
                    continue;
                }
                match (frame.committed_pages, frame.huge) {
                    (0, true) => discard.push(whole),
                    (0, false) if !self.trap => renew.push(whole),
                    (_, huge) => {
                        if huge {
                            frame.huge = false;
                            pages.set_huge(whole.clone(), false);
                            pages.split_huge(whole.start);
                        }
                        discard.push(run.start.max(whole.start)..run.end.min(whole.end));
                    }
                }
            }
        }
        // SAFETY: no byte of these pages is committed.
        unsafe {
            merged(renew).into_iter().for_each(|run| pages.renew(run));
            merged(discard).into_iter().for_each(|run| pages.discard(run));
        }
    }
}

impl Memory for HostMemory {
    fn capabilities(&self) -> Capabilities {
        super::CAPABILITIES
    }

    fn resident_bytes(&self) -> u64 {
        self.resident.load(Relaxed)
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        let ledger = lock(&self.ledger);
        let runs = self.page_runs(&byte_ranges(extents));
        let pages = runs.iter().flat_map(|run| &ledger.committed_bytes[self.pages_of(run)]);
        (pages.filter(|&&bytes| bytes == 0).count() * self.page) as u64
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> Result<()> {
        let ranges = byte_ranges(extents);
        let mut ledger = lock(&self.ledger);
        self.stop_trapping(&ranges)?;
        if !UNCOMMITTED_READS_AS_ZEROS {
            self.commit_pages(&ledger, &ranges)?;
        }

        let mut fresh_frames = Vec::new();
        let mut fresh_pages = Vec::new();
        for bytes in &ranges {
            for page in self.pages_of(bytes) {
                if ledger.committed_bytes[page] == 0 {
                    let index = page * self.page / FRAME;
                    if ledger.frames[index].committed_pages == 0 {
                        fresh_frames.push(index);
                    }
                    ledger.frames[index].committed_pages += 1;
                    fresh_pages.push(scale(page..page + 1, self.page));
                }
                ledger.committed_bytes[page] += self.on_page(bytes, page).len() as u32;
            }
        }
        self.resident.fetch_add((fresh_pages.len() * self.page) as u64, Relaxed);

        for huge in [true, false] {
            let changed = fresh_frames.iter().filter(|&&index| {
                let frame = &mut ledger.frames[index];
                let is_full = frame.committed_pages as usize == FRAME / self.page;
                is_full == huge && std::mem::replace(&mut frame.huge, huge) != huge
            });
            for run in merged(changed.map(|&index| scale(index..index + 1, FRAME))) {
                self.mapping.pages.set_huge(run, huge);
            }
        }
        drop(ledger);
        // The system would otherwise report a block's unused cells as free, while they are also counted as resident.
        if fill == Fill::Zeros {
            // SAFETY: no byte of these pages was committed, and the extents are not in use until this returns.
            fresh_pages.into_iter().for_each(|page| unsafe { self.mapping.pages.populate(page) });
        }
        Ok(())
    }

    fn release(&self, extents: &[Extent], why: Release) {
        self.release_into(extents, why, None);
    }

    fn release_for_reuse(&self, extents: &[Extent], frames: &mut Vec<LooseFrame>) {
        self.release_into(extents, Release::Evicted, Some(frames));
    }

    /// Only a frame that the restore writes all of may hold another's bytes.
    fn commit_reusing(&self, extents: &[Extent], frames: &mut Vec<LooseFrame>) -> Result<()> {
        self.commit(extents, Fill::Restore)?;
        let mut ledger = lock(&self.ledger);
        for index in byte_ranges(extents).into_iter().flat_map(|bytes| bytes.start.div_ceil(FRAME)..bytes.end / FRAME) {
            let Some(frame) = frames.pop_if(|_| ledger.moved_frames < MAX_MOVED_FRAMES) else { break };
            // SAFETY: the frame has only now been committed, and its restore has yet to begin.
            unsafe { frame.put(&self.mapping.pages, index * FRAME) };
            ledger.moved_frames += usize::from(!std::mem::replace(&mut ledger.frames[index].moved, true));
        }
        Ok(())
    }

    fn forget(&self, extents: &[Extent]) {
        if let Err(error) = self.stop_trapping(&byte_ranges(extents)) {
            tracing::error!(%error, "emptied KV blocks still trap");
        }
    }

    /// Pages trap only once they have been released.
    fn note_evicted(&self, extents: &[Extent]) {
        if self.trap && self.commit(extents, Fill::Restore).is_ok() {
            self.release(extents, Release::Evicted);
        }
    }

    fn allocation_of(&self, offset: usize) -> usize {
        offset / FRAME
    }

    fn is_scattered(&self, extent: Extent) -> bool {
        let frames = extent.offset / FRAME..extent.end().div_ceil(FRAME);
        cfg!(any(target_os = "linux", target_os = "android"))
            && lock(&self.ledger).frames[frames].iter().any(|frame| !frame.huge)
    }

    fn host_address(&self, offset: usize) -> Option<*mut u8> {
        Some(self.base().wrapping_add(offset))
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        for (range, strip) in extent.ranges().zip(out.chunks_exact_mut(extent.len)) {
            assert!(range.end <= self.mapping.pages.len);
            // SAFETY: inside the mapping, and the pager keeps writers away from what is being read.
            unsafe { strip.as_mut_ptr().copy_from_nonoverlapping(self.base().add(range.start), strip.len()) };
        }
        Ok(())
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        for (range, strip) in extent.ranges().zip(data.chunks_exact(extent.len)) {
            assert!(range.end <= self.mapping.pages.len);
            // SAFETY: inside the mapping, and the pager keeps everyone else away from what is being written.
            unsafe { self.base().add(range.start).copy_from_nonoverlapping(strip.as_ptr(), strip.len()) };
        }
        Ok(())
    }
}

fn scale(range: Range<usize>, unit: usize) -> Range<usize> {
    range.start * unit..range.end * unit
}

/// The bytes of `extents`, sorted, with neighbours joined.
fn byte_ranges(extents: &[Extent]) -> Vec<Range<usize>> {
    // Joining neighbouring blocks of transposed values first saves sorting each of their strips.
    merged(joined(extents).into_iter().flat_map(Extent::ranges))
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Ragged and strided extents come and go at random, beside a plain model of what each holds.
    #[test]
    fn neighbours_on_a_page_keep_their_bytes_and_the_page_goes_with_the_last() {
        let ragged = (0..40).map(|i| Extent::contiguous(i * 130_560, 130_560));
        let strided = (0..12).map(|i| Extent { offset: 3 * FRAME + i * 512, len: 512, strips: 400, stride: 12 * 512 });
        let extents: Vec<_> = ragged.chain(strided).collect();
        for trap in [false, true] {
            let memory = HostMemory::new(5 * FRAME, Contents::Kv, trap).unwrap();
            let mut held = vec![None; extents.len()];
            let mut rng = SmallRng::seed_from_u64(1);
            for round in 0..60 {
                let first = rng.random_range(0..extents.len());
                let chosen = first..(first + rng.random_range(1..30)).min(extents.len());
                let commit = rng.random_bool(0.5);
                let chosen: Vec<_> = chosen.filter(|&i| held[i].is_none() == commit).collect();
                let batch: Vec<_> = chosen.iter().map(|&i| extents[i]).collect();
                if commit {
                    let expected = memory.resident_bytes() + memory.commit_cost(&batch);
                    memory.commit(&batch, Fill::Zeros).unwrap();
                    assert_eq!(memory.resident_bytes(), expected);
                } else {
                    memory.release(&batch, Release::Evicted);
                }
                chosen.iter().for_each(|&i| held[i] = commit.then_some(0));

                for (extent, value) in extents.iter().zip(&mut held) {
                    let Some(value) = value else { continue };
                    let mut bytes = vec![0xff; extent.bytes()];
                    memory.read(*extent, &mut bytes).unwrap();
                    assert!(bytes == vec![*value; extent.bytes()], "round {round}: {extent:?}");
                    *value = round + 1;
                    memory.write(*extent, &vec![*value; extent.bytes()]).unwrap();
                }
            }
            let rest: Vec<_> = extents.iter().zip(&held).filter(|pair| pair.1.is_some()).map(|pair| *pair.0).collect();
            memory.release(&rest, Release::Emptied);
            assert_eq!(memory.resident_bytes(), 0);
        }
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    #[test]
    fn evicted_frames_move_under_a_restore_that_covers_them_and_leave_zeros() {
        let [from, to] = [(); 2].map(|()| HostMemory::new(4 * FRAME, Contents::Kv, false).unwrap());
        let (all, ragged, mut frames) =
            (Extent::contiguous(0, 4 * FRAME), Extent::contiguous(1, 3 * FRAME), Vec::new());
        let first_bytes = |memory: &HostMemory| {
            let mut bytes = [0xff; 4];
            memory.read(Extent { offset: 0, len: 1, strips: 4, stride: FRAME }, &mut bytes).map(|()| bytes).unwrap()
        };
        from.commit(&[all], Fill::Restore).unwrap();
        from.write(all, &vec![7; all.len]).unwrap();
        from.release_for_reuse(&[all], &mut frames);
        // An old kernel or an emulator refuses, and then they are just freed.
        let moved = if frames.is_empty() { 0 } else { 7 };
        to.commit_reusing(&[ragged], &mut frames).unwrap();
        assert_eq!((first_bytes(&from), first_bytes(&to)), ([0; 4], [0, moved, moved, 0]));
        to.release(&[ragged], Release::Emptied);
        assert_eq!((first_bytes(&to), lock(&to.ledger).moved_frames, from.resident_bytes()), ([0; 4], 0, 0));
    }
}
