//! Restores KV blocks from the store or the compressed tier.

use super::{Job, Origin, ReusedBuffer, Workspace, address_of, is_aligned};
use crate::codec::{self, Format};
use crate::error::{PagerError, Result};
use crate::layout::Part;
use crate::memory::Memory;
use crate::store::Slot;

/// A block as it was held, checked, and still to be put in place.
struct Held<'a> {
    part: &'a Part,
    origin: &'a Origin,
    bytes: &'a [u8],
}

pub(super) fn restore(job: &Job, workspace: &mut Workspace, on_read: &mut dyn FnMut(u64)) -> Result<()> {
    let memory = &*job.region.memory;
    let (mut held, mut slots, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (part, origin)) in job.parts().iter().zip(&job.origins).enumerate() {
        let len = job.region.contents(job.first + index, job.is_compact).bytes();
        match origin {
            Origin::Blob(blob) => held.push(Held { part, origin, bytes: &blob.bytes }),
            Origin::Slot(slot) => {
                let fits = (job.is_compact || slot.address.format == Format::Raw) && slot.address.len as usize == len;
                if job.is_compact && !fits {
                    return Err(slot.damaged("has the wrong length"));
                }
                let fits = fits && !(job.bounces && memory.is_scattered(part.extent));
                places.push((part, origin, address_of(memory, part.extent).filter(|&bytes| fits && is_aligned(bytes))));
                slots.push(slot.clone());
            }
            Origin::ModelFile(_) => unreachable!("a job has one kind of origin"),
        }
    }

    if !slots.is_empty() {
        let staged = slots.iter().zip(&places).filter(|(_, place)| place.2.is_none());
        let mut room = match staged.map(|(slot, _)| slot.address.padded_len()).sum() {
            0 => &mut [],
            len => workspace.read.get(len)?,
        };
        let mut outs: Vec<&mut [u8]> = (slots.iter().zip(&places))
            .map(|(slot, place)| match place.2 {
                // SAFETY: the extent is committed, and nothing else touches it until this job ends.
                Some(bytes) => unsafe { &mut *bytes },
                None => room.split_off_mut(..slot.address.padded_len()).unwrap_or_default(),
            })
            .collect();
        on_read(Slot::read_many(&slots, &mut outs)?);
        for ((slot, out), (part, origin, in_place)) in slots.iter().zip(outs).zip(places) {
            let bytes = slot.verify(out)?;
            held.extend(in_place.is_none().then_some(Held { part, origin, bytes }));
        }
    }

    if job.is_compact {
        return memory.write_compact(&held.iter().map(|block| (block.part.extent, block.bytes)).collect::<Vec<_>>());
    }
    for same in held.chunk_by(|a, b| a.origin.format() == b.origin.format()) {
        let blocks: Vec<_> = same.iter().map(|block| (block.part.extent, block.bytes)).collect();
        let format = same[0].origin.format();
        let shape = same[0].part.kv().map(|block| block.shape).filter(|_| format != Format::Raw);
        if !shape.map_or(Ok(false), |shape| memory.write_encoded(&blocks, format, shape))? {
            same.iter().try_for_each(|block| place(memory, block, &mut workspace.made))?;
        }
    }
    Ok(())
}

fn place(memory: &dyn Memory, &Held { part, origin, bytes }: &Held<'_>, room: &mut ReusedBuffer) -> Result<()> {
    let (extent, format) = (part.extent, origin.format());
    if format == Format::Raw && bytes.len() == extent.bytes() {
        return memory.write(extent, bytes);
    }
    let damaged = |why: String| match origin {
        Origin::Slot(slot) => slot.damaged(format!("does not decode: {why}")),
        _ => PagerError::Internal(why),
    };
    let shape = part.kv().ok_or_else(|| damaged("it is not KV".into()))?.shape;
    let decode = |out: &mut [u8]| codec::decode(format, shape, bytes, out).map_err(|error| damaged(error.to_string()));
    match address_of(memory, extent) {
        // SAFETY: the extent is committed, and nothing else touches it until this job ends.
        Some(out) => decode(unsafe { &mut *out }),
        None => {
            let out = room.get(extent.bytes())?;
            decode(out)?;
            memory.write(extent, out)
        }
    }
}
