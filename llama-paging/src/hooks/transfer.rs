//! ggml's reads and writes of paged tensors outside a graph. Each returns `false` for any other tensor.

use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2::ggml_backend_buffer_t;

use super::buffers::{self, PagedBuffer};
use super::tensor::Tensor;
use crate::error::{PagerError, Result};
use crate::memory::{Buffer, Extent};
use crate::residency::{Engine, Need, Units};

/// How much is moved at a time, where it has to pass through memory of its own.
const CHUNK: usize = 256 << 10;

/// A tensor's buffer, and where `bytes` of it are in there.
fn locate(tensor: Tensor, bytes: Range<usize>) -> Option<(Arc<PagedBuffer>, Range<usize>)> {
    let buffer = buffers::find(tensor.root().buffer)?;
    let start = buffer.offset_of(tensor);
    Some((buffer, start + bytes.start..start + bytes.end))
}

fn chunks(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(CHUNK).map(move |start| start..(start + CHUNK).min(bytes.end))
}

impl PagedBuffer {
    fn with_bytes(&self, bytes: &Range<usize>, write: bool, work: impl FnOnce(Extent) -> Result<()>) -> Result<()> {
        if write && self.region.runs.first().is_some_and(|run| run.is_repacked()) {
            return Err(PagerError::Internal("repacked weights cannot be overwritten".into()));
        }
        let needs =
            self.units_in(bytes.clone()).into_iter().map(|units| Need { step: 0, units, write, undecided: false });
        Engine::global().with_units(needs.collect(), || work(Extent::contiguous(bytes.start, bytes.len())))
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.with_bytes(&(offset..offset + out.len()), false, |extent| self.region.memory.read(extent, out))
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.with_bytes(&(offset..offset + data.len()), true, |extent| self.region.memory.write(extent, data))
    }

    /// The blocks of `bytes`, if those are whole streams of a KV tensor.
    fn whole_streams(&self, bytes: &Range<usize>) -> Option<Vec<Units>> {
        let kv = self.kv_tensor_at(bytes.start)?;
        let is_edge = |offset: usize| (offset - kv.offset).is_multiple_of(kv.stream_bytes());
        (is_edge(bytes.start) && is_edge(bytes.end)).then(|| self.units_in(bytes.clone()))
    }
}

/// # Safety
/// `out` has room for `len` bytes.
pub(super) unsafe fn get(tensor: Tensor, offset: usize, out: *mut u8, len: usize) -> Result<bool> {
    let Some((buffer, bytes)) = locate(tensor, offset..offset + len) else { return Ok(false) };
    // SAFETY: the caller's promise. The bytes are only written.
    buffer.read(bytes.start, unsafe { std::slice::from_raw_parts_mut(out, len) }).map(|()| true)
}

pub(super) fn set(tensor: Tensor, offset: usize, data: &[u8]) -> Result<bool> {
    let Some((buffer, bytes)) = locate(tensor, offset..offset + data.len()) else { return Ok(false) };
    buffer.write(bytes.start, data).map(|()| true)
}

pub(super) fn fill(tensor: Tensor, bytes: Range<usize>, value: u8) -> Result<bool> {
    let Some((buffer, bytes)) = locate(tensor, bytes) else { return Ok(false) };
    match buffer.whole_streams(&bytes).filter(|_| value == 0) {
        Some(blocks) => Engine::global().clear(&blocks),
        None => {
            let values = vec![value; bytes.len().min(CHUNK)];
            chunks(bytes).try_for_each(|chunk| buffer.write(chunk.start, &values[..chunk.len()]))?;
        }
    }
    Ok(true)
}

pub(super) fn clear(buffer: ggml_backend_buffer_t, value: u8) -> Result<bool> {
    let Some(buffer) = buffers::find(buffer) else { return Ok(false) };
    if value != 0 || !buffer.region.is_kv() {
        return Err(PagerError::Internal("only a KV cache can be cleared, and only to zeros".into()));
    }
    Engine::global().clear(&[buffer.region.units(0..buffer.region.parts.len())]);
    Ok(true)
}

pub(super) fn copy(source: Tensor, target: Tensor) -> Result<bool> {
    let all = 0..source.bytes();
    match (locate(source, all.clone()), locate(target, all.clone())) {
        (None, None) => return Ok(false),
        (Some((from, from_bytes)), Some((to, to_bytes))) if Arc::ptr_eq(&from, &to) => {
            let same_tensor = from.kv_tensor_at(from_bytes.start) == to.kv_tensor_at(to_bytes.start);
            if let (true, Some(sources), Some(targets)) =
                (same_tensor, from.whole_streams(&from_bytes), to.whole_streams(&to_bytes))
            {
                sources.iter().zip(&targets).try_for_each(|(source, target)| copy_stream(&from, source, target))?;
                return Ok(true);
            }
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
fn copy_stream(buffer: &PagedBuffer, source: &Units, target: &Units) -> Result<()> {
    let (engine, region) = (Engine::global(), &buffer.region);
    engine.clear(std::slice::from_ref(target));
    let mut passing = Buffer::new(region.parts[source.range.start].extent.bytes())?;
    let pairs = source.range.clone().zip(target.range.clone()).zip(engine.in_use(source));
    for ((from, to), _) in pairs.filter(|(_, in_use)| *in_use) {
        let needs = vec![Need::read(0, region.units(from..from + 1)), Need::write(0, region.units(to..to + 1))];
        engine.with_units(needs, || {
            region.memory.read(region.parts[from].extent, &mut passing)?;
            region.memory.write(region.parts[to].extent, &passing)
        })?;
        engine.inherit_loss(region.id, from, to);
    }
    Ok(())
}
