//! ggml's reads and writes of paged tensors outside a graph. Each returns `false` for any other tensor.

use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t};

use super::buffers::PagedBuffer;
use super::tensor::Tensor;
use super::{Runtime, call};
use crate::error::{PagerError, Result};
use crate::layout::{Extent, UnitId, Units};
use crate::os::Buffer;
use crate::residency::Need;

/// How much is moved at a time, where it has to pass through memory of its own.
const CHUNK: usize = 256 << 10;
/// The system's reserve covers less than this without a look.
const NOTABLE_BYTES: usize = 4 << 20;

/// Evicts if the system could not otherwise hold `bytes` more that are not paged.
pub(super) fn make_way(runtime: &Runtime, bytes: usize) -> Result<()> {
    if bytes < NOTABLE_BYTES { Ok(()) } else { runtime.engine.make_way(bytes as u64) }
}

/// Bytes of a paged buffer.
struct Place<'a> {
    runtime: &'a Runtime,
    buffer: Arc<PagedBuffer>,
    bytes: Range<usize>,
}

impl<'a> Place<'a> {
    /// `None` if the tensor is not paged.
    fn of(runtime: &'a Runtime, tensor: Tensor, bytes: Range<usize>) -> Result<Option<Self>> {
        if tensor.is_in_compute_buffer() {
            return Ok(None);
        }
        let buffer = runtime.registry().buffer(tensor.root().buffer)?.cloned();
        Ok(buffer.map(|buffer| {
            let start = buffer.offset_of(tensor);
            Self { runtime, buffer, bytes: start + bytes.start..start + bytes.end }
        }))
    }

    fn access(&self, bytes: Range<usize>, write: bool, work: impl FnOnce(Extent) -> Result<()>) -> Result<()> {
        if write && self.buffer.region.runs.first().is_some_and(|run| run.is_repacked()) {
            return Err(PagerError::Internal("repacked weights cannot be overwritten".into()));
        }
        let units: Vec<_> = self.buffer.units_in(bytes.clone()).collect();
        if !prepare(if write { &units } else { &[] })? {
            return Ok(());
        }
        let needs: Vec<_> = units.into_iter().map(|units| Need { write, ..Need::read(0, units) }).collect();
        self.runtime.engine.with_units(&needs, || work(Extent::contiguous(bytes.start, bytes.len())))
    }

    fn write(&self, bytes: Range<usize>, data: &[u8]) -> Result<()> {
        self.access(bytes, true, |extent| self.buffer.region.memory.write(extent, data))
    }

    /// Its blocks, if it is whole streams of a KV tensor.
    fn whole_streams(&self) -> Option<Vec<Units>> {
        let kv = self.buffer.kv_tensor_at(self.bytes.start)?;
        let is_edge = |offset: usize| (offset - kv.offset).is_multiple_of(kv.stream_bytes());
        (is_edge(self.bytes.start) && is_edge(self.bytes.end))
            .then(|| self.buffer.units_in(self.bytes.clone()).collect())
    }
}

/// Preserves the blocks that are about to be written, if the call in hand has to be able to put them back.
/// Returns `false` if that call has failed already, and will be taken back whatever is moved now.
fn prepare(written: &[Units]) -> Result<bool> {
    call::with_current(|call| match call {
        Some(call) if call.has_failed() => Ok(false),
        Some(call) if call.rewrites.get() => call.preserve(written).map(|()| true),
        _ => Ok(true),
    })
}

/// Makes KV blocks all zeros. Only those that hold something are preserved: a later write preserves the others.
fn clear_blocks(runtime: &Runtime, blocks: &[Units]) -> Result<()> {
    let in_use: Vec<_> = blocks.iter().flat_map(|blocks| runtime.engine.in_use(blocks)).map(UnitId::alone).collect();
    if prepare(&in_use)? {
        runtime.engine.clear(&in_use);
    }
    Ok(())
}

fn chunks(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(CHUNK).map(move |start| start..(start + CHUNK).min(bytes.end))
}

/// # Safety
/// `out` has room for `len` bytes.
pub(super) unsafe fn get(runtime: &Runtime, tensor: Tensor, offset: usize, out: *mut u8, len: usize) -> Result<bool> {
    let Some(place) = Place::of(runtime, tensor, offset..offset + len)? else { return Ok(false) };
    // SAFETY: `out` has room for `len` bytes, which are only written.
    let out = unsafe { std::slice::from_raw_parts_mut(out, len) };
    place.access(place.bytes.clone(), false, |extent| place.buffer.region.memory.read(extent, out)).map(|()| true)
}

pub(super) fn set(runtime: &Runtime, tensor: Tensor, offset: usize, data: &[u8]) -> Result<bool> {
    let Some(place) = Place::of(runtime, tensor, offset..offset + data.len())? else { return Ok(false) };
    place.write(place.bytes.clone(), data).map(|()| true)
}

pub(super) fn fill(runtime: &Runtime, tensor: Tensor, bytes: Range<usize>, value: u8) -> Result<bool> {
    let Some(place) = Place::of(runtime, tensor, bytes)? else { return Ok(false) };
    match place.whole_streams().filter(|_| value == 0) {
        Some(blocks) => clear_blocks(runtime, &blocks)?,
        None => {
            let values = vec![value; place.bytes.len().min(CHUNK)];
            chunks(place.bytes.clone()).try_for_each(|chunk| place.write(chunk.clone(), &values[..chunk.len()]))?;
        }
    }
    Ok(true)
}

pub(super) fn clear(runtime: &Runtime, buffer: ggml_backend_buffer_t, value: u8) -> Result<bool> {
    let Some(paged) = runtime.registry().buffer(buffer)?.cloned() else {
        // llama.cpp clears outputs and recurrent state as it allocates them, which is when the system is charged.
        // SAFETY: the buffer is alive.
        let on_host =
            unsafe { ggml::ggml_backend_buffer_is_host(buffer).then(|| ggml::ggml_backend_buffer_get_size(buffer)) };
        // An eviction fails only for a bug, and the buffer has to be cleared whatever became of it.
        super::failures::guard((), || make_way(runtime, on_host.unwrap_or(0)));
        return Ok(false);
    };
    if value != 0 || !paged.region.is_kv() {
        return Err(PagerError::Internal("only a KV cache can be cleared, and only to zeros".into()));
    }
    clear_blocks(runtime, &[paged.region.all_units()]).map(|()| true)
}

pub(super) fn copy(runtime: &Runtime, source: Tensor, target: Tensor) -> Result<bool> {
    let all = 0..source.bytes();
    match (Place::of(runtime, source, all.clone())?, Place::of(runtime, target, all.clone())?) {
        (None, None) => return Ok(false),
        (Some(from), Some(to)) if Arc::ptr_eq(&from.buffer, &to.buffer) => {
            let same_tensor = from.buffer.kv_tensor_at(from.bytes.start) == to.buffer.kv_tensor_at(to.bytes.start);
            if let (true, Some(sources), Some(targets)) = (same_tensor, from.whole_streams(), to.whole_streams()) {
                sources.iter().zip(&targets).try_for_each(|(source, target)| copy_stream(&from, source, target))?;
                return Ok(true);
            }
        }
        // A long batch sends the host's weights to a GPU, where each transfer has a fixed cost.
        (Some(from), None) if source.is_on_host() && source.root().is_weight() && target.is_in_compute_buffer() => {
            let send = |_| {
                // SAFETY: the tensor is in the host's memory, and is pinned while this runs.
                target.write(0, unsafe { std::slice::from_raw_parts(source.data.cast(), all.len()) });
                Ok(())
            };
            return from.access(from.bytes.clone(), false, send).map(|()| true);
        }
        _ => {}
    }
    let mut passing = vec![0; all.len().min(CHUNK)];
    for chunk in chunks(all) {
        source.read(chunk.start, &mut passing[..chunk.len()]);
        target.write(chunk.start, &passing[..chunk.len()]);
    }
    Ok(true)
}

/// Copies only the blocks that hold something.
fn copy_stream(place: &Place<'_>, source: &Units, target: &Units) -> Result<()> {
    let (engine, region) = (&place.runtime.engine, &place.buffer.region);
    clear_blocks(place.runtime, std::slice::from_ref(target))?;
    let mut passing = Buffer::new(region.parts[source.range.start].extent.bytes())?;
    for from in engine.in_use(source) {
        let to = UnitId { index: target.range.start + from.index - source.range.start, ..from };
        if !prepare(&[to.alone()])? {
            break;
        }
        engine.with_units(&[Need::read(0, from.alone()), Need::write(0, to.alone())], || {
            region.memory.read(region.parts[from.index].extent, &mut passing)?;
            region.memory.write(region.parts[to.index].extent, &passing)
        })?;
        engine.inherit_loss(from, to);
    }
    Ok(())
}
