//! Works out which units each step of a graph touches.

use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t};
use llama_paging_sys::{self as sys, llama_paging_split};

use super::buffers::{self, PagedBuffer, Target};
use super::tensor::Tensor;
use super::{Call, items};
use crate::error::{PagerError, Result};
use crate::memory::{self, HostScratch, Scratch, merged};
use crate::residency::{Engine, Gate, Kind, Need, Pass, Purpose, Units};

/// From this many tokens, a layer takes long enough that a cut after it costs nothing.
const PREFILL_TOKENS: usize = 32;

/// A step that touches only the rows of a tensor that a list of indices names.
struct Selection {
    step: usize,
    buffer: Arc<PagedBuffer>,
    /// The tensor, and the bytes from one row or expert to the next.
    table: Tensor,
    stride: usize,
    indices: Tensor,
    write: bool,
}

impl Selection {
    /// The units behind `rows`, counting from the table's first for KV.
    fn find(&self, rows: &[usize]) -> Vec<Range<usize>> {
        let (start, count) = (self.buffer.offset_of(self.table), self.table.bytes().div_ceil(self.stride));
        let offsets = rows.iter().filter(|&&row| row < count).map(|row| start + row * self.stride);
        match self.buffer.kv_tensor_at(start) {
            Some(kv) => {
                let mut hit = vec![false; kv.streams * kv.blocks_per_stream()];
                offsets.for_each(|offset| hit[kv.position_of(offset)] = true);
                merged((0..hit.len()).filter(|&position| hit[position]).map(|position| position..position + 1))
            }
            None => merged(
                offsets.flat_map(|offset| self.buffer.units_in(offset..offset + self.stride)).map(|units| units.range),
            ),
        }
    }

    fn needs(&self, found: &[Range<usize>]) -> Vec<Need> {
        let first = self.buffer.kv_tensor_at(self.buffer.offset_of(self.table)).map_or(0, |kv| kv.first_unit);
        let units = found.iter().map(|range| self.buffer.region.units(first + range.start..first + range.end));
        units.map(|units| Need { step: self.step, units, write: self.write, undecided: false }).collect()
    }

    /// Equal for the writes to each layer's KV, whose blocks are then found only once.
    fn kv_key(&self) -> Option<[usize; 5]> {
        let start = self.buffer.offset_of(self.table);
        let kv = self.buffer.kv_tensor_at(start)?;
        let in_cells = |bytes| bytes / kv.cell_bytes;
        Some([
            self.indices.as_ptr().addr(),
            in_cells(start - kv.offset),
            in_cells(self.stride),
            in_cells(kv.period),
            kv.strips,
        ])
    }
}

/// One run of a graph, behind the gate.
pub(super) struct GraphPass {
    pass: Pass,
    /// Selections whose indices an earlier step computes.
    undecided: Vec<Selection>,
}

/// Walks a graph once, and lists what its steps need.
#[derive(Default)]
struct NeedFinder {
    paged: Vec<Arc<PagedBuffer>>,
    /// The scheduler's copies of tensors for other back ends, and their originals.
    copies: Vec<(Tensor, Tensor)>,
    needs: Vec<Need>,
    undecided: Vec<Selection>,
    /// The blocks that writes to KV reach, by [`Selection::kv_key`].
    found: Vec<([usize; 5], Vec<Range<usize>>)>,
    /// The size of the batch, as the widest matrix product shows it.
    tokens: usize,
    context: usize,
    /// The buffers seen so far, each with its handle if it is a compute buffer.
    scratch: Vec<(ggml_backend_buffer_t, Option<Arc<dyn Scratch>>)>,
}

impl GraphPass {
    /// # Safety
    /// The splits' tensors stay valid until the pass is dropped.
    pub unsafe fn begin(splits: &[llama_paging_split], call: Call) -> Result<Option<Self>> {
        let mut finder = NeedFinder { paged: buffers::all(), context: call.context, ..NeedFinder::default() };
        if finder.paged.is_empty() {
            return Ok(None);
        }
        let (mut step, mut after_norm) = (0, false);
        for split in splits {
            // SAFETY: the caller's promise.
            unsafe {
                for input in items(split.inputs, split.n_inputs) {
                    finder.copy(step, Tensor::new(input.source), Tensor::new(input.copy));
                }
                step += 1;
                for node in items(split.nodes, split.n_nodes).iter().map(|&node| Tensor::new(node)) {
                    // The back end fuses a norm with its scaling, so no cut may come between them.
                    finder.node(step - usize::from(after_norm && node.op == ggml::GGML_OP_MUL), node);
                    (step, after_norm) = (step + 1, node.op == ggml::GGML_OP_RMS_NORM);
                }
            }
            after_norm = false;
        }
        if finder.needs.is_empty() {
            return Ok(None);
        }
        let purpose = match finder.tokens {
            _ if call.updating => Purpose::Update,
            PREFILL_TOKENS.. => Purpose::Prefill,
            _ => Purpose::Question,
        };
        Ok(Some(Self { pass: Engine::global().begin_pass(finder.needs, purpose)?, undecided: finder.undecided }))
    }

    /// Returns the end of the steps that may run, and whether [`GraphPass::release`] must follow them.
    pub fn acquire(&mut self, first: usize, limit: usize) -> Result<(usize, bool)> {
        loop {
            match self.pass.acquire(first, limit)? {
                Gate::Open { end, pinned } => return Ok((end, pinned)),
                Gate::Undecided => self.decide(first)?,
            }
        }
    }

    pub fn release(&mut self) {
        self.pass.release();
    }

    /// Reads the indices that `step` uses. Later steps that use them too can then be read ahead.
    fn decide(&mut self, step: usize) -> Result<()> {
        let selection = self.undecided.iter().find(|selection| selection.step == step);
        let indices = selection.ok_or_else(|| PagerError::Internal("an undecided step has no indices".into()))?.indices;
        let rows = indices.indices();
        let decided = self.undecided.extract_if(.., |selection| selection.indices.as_ptr() == indices.as_ptr());
        let mut decided: Vec<_> =
            decided.map(|selection| (selection.step, selection.needs(&selection.find(&rows)))).collect();
        self.pass.revise(|need| {
            let (_, needs) = decided.iter_mut().find(|(step, _)| need.undecided && *step == need.step)?;
            Some(std::mem::take(needs))
        });
        Ok(())
    }
}

impl NeedFinder {
    fn buffer_of(&self, tensor: Tensor) -> Option<&Arc<PagedBuffer>> {
        let buffer = tensor.root().buffer;
        self.paged.iter().find(|paged| paged.is(buffer))
    }

    fn touch(&mut self, step: usize, tensor: Tensor, write: bool, undecided: bool) {
        let units = self.buffer_of(tensor).map(|buffer| buffer.units_of(tensor));
        self.needs.extend(units.into_iter().flatten().map(|units: Units| Need { step, units, write, undecided }));
    }

    fn copy(&mut self, step: usize, source: Tensor, copy: Tensor) {
        if let Some(buffer) = self.buffer_of(source) {
            // A copy takes all the bytes between a view's first and last.
            let start = buffer.offset_of(source);
            let units = buffer.units_in(start..start + source.bytes());
            self.needs.extend(units.into_iter().map(|units| Need::read(step, units)));
        }
        self.copies.push((copy, source));
        self.use_scratch(source);
        self.use_scratch(copy);
    }

    fn node(&mut self, step: usize, node: Tensor) {
        use ggml::{GGML_OP_NONE, GGML_OP_PERMUTE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW};
        let is_view =
            matches!(node.op, GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE);
        if is_view || node.ne.contains(&0) || !node.has_flag(ggml::GGML_TENSOR_FLAG_COMPUTE) {
            return;
        }
        self.use_scratch(node);
        if node.op == ggml::GGML_OP_MUL_MAT {
            self.tokens = self.tokens.max(node.dimension(1) * usize::from(node.dimension(2) == 1));
        }

        let selected = self.selection(step, node);
        let table = selected.as_ref().map(|selection| selection.table.root().as_ptr());
        for source in (0..node.src.len()).filter_map(|index| node.source(index)) {
            if source.has_flag(ggml::GGML_TENSOR_FLAG_INPUT) {
                self.use_scratch(source);
            }
            if Some(source.root().as_ptr()) != table {
                self.touch(step, source, false, false);
            }
        }
        match selected {
            Some(selection) => self.select(selection),
            None => self.touch(step, node, true, false),
        }
    }

    fn selection(&self, step: usize, node: Tensor) -> Option<Selection> {
        let (table, dimension, indices) = match node.op {
            ggml::GGML_OP_GET_ROWS => (node.source(0)?, 1, node.source(1)?),
            ggml::GGML_OP_MUL_MAT_ID => (node.source(0)?, 2, node.source(2)?),
            ggml::GGML_OP_SET_ROWS => (node, 1, node.source(1)?),
            _ => return None,
        };
        let (buffer, write) = (self.buffer_of(table)?.clone(), node.op == ggml::GGML_OP_SET_ROWS);
        let (start, stride) = (buffer.offset_of(table), table.nb[dimension]);
        let worthwhile = match buffer.kv_tensor_at(start) {
            Some(kv) => write && stride == kv.cell_bytes,
            // Waiting for indices takes a cut, which a dense tensor is not worth.
            None => {
                let first = buffer.units_of(table).first()?.range.start;
                !write && (buffer.region.parts[first].kind != Kind::Dense || self.known(indices).is_some())
            }
        };
        let is_table = table.ne[dimension + 1..].iter().all(|&count| count == 1) && table.reach_below(stride) <= stride;
        (worthwhile && is_table).then_some(Selection { step, buffer, table, stride, indices, write })
    }

    /// The input of the graph that holds these indices, if they are not computed.
    fn known(&self, indices: Tensor) -> Option<Tensor> {
        let original =
            self.copies.iter().find(|(copy, _)| copy.as_ptr() == indices.as_ptr()).map_or(indices, |pair| pair.1);
        let is_leaf = matches!(original.op, ggml::GGML_OP_NONE | ggml::GGML_OP_VIEW | ggml::GGML_OP_RESHAPE);
        (is_leaf && original.root().has_flag(ggml::GGML_TENSOR_FLAG_INPUT) && original.is_on_host()).then_some(original)
    }

    fn select(&mut self, selection: Selection) {
        let Some(indices) = self.known(selection.indices) else {
            self.touch(selection.step, selection.table, selection.write, true);
            return self.undecided.push(selection);
        };
        let key = selection.kv_key();
        match self.found.iter().find(|known| Some(known.0) == key) {
            Some((_, found)) => self.needs.extend(selection.needs(found)),
            None => {
                let found = selection.find(&indices.indices());
                self.needs.extend(selection.needs(&found));
                self.found.extend(key.map(|key| (key, found)));
            }
        }
    }

    /// Notes a tensor's place, if that is in a compute buffer.
    fn use_scratch(&mut self, tensor: Tensor) {
        let buffer = tensor.root().buffer;
        let index = self.scratch.iter().position(|known| known.0 == buffer).unwrap_or_else(|| {
            // SAFETY: a graph's buffers are alive while it runs.
            let raw = unsafe { buffer.cast::<sys::ggml_backend_buffer>().as_ref() };
            let compute = raw.filter(|raw| raw.usage == ggml::GGML_BACKEND_BUFFER_USAGE_COMPUTE);
            let scratch = compute
                .and_then(|raw| Engine::global().scratch(self.context, buffer.addr(), || scratch_of(buffer, raw)));
            self.scratch.push((buffer, scratch));
            self.scratch.len() - 1
        });
        if let Some(scratch) = &self.scratch[index].1 {
            scratch.touch(tensor.data.addr()..tensor.data.addr() + tensor.bytes());
        }
    }
}

fn scratch_of(buffer: ggml_backend_buffer_t, raw: &sys::ggml_backend_buffer) -> Option<Arc<dyn Scratch>> {
    let scratch = match Target::of(raw.buft) {
        // SAFETY: the CPU back end's buffers are from the C allocator, and the engine forgets this
        // one before it is freed.
        Some(Target::Cpu) => Some(Arc::new(unsafe { HostScratch::new(raw.context.cast(), raw.size) }) as _),
        _ => memory::providers().iter().find_map(|provider| provider.scratch(buffer)),
    };
    if scratch.is_none() {
        let note = buffers::describe_unpaged(raw.buft, raw.size, sys::LLAMA_PAGING_UNPAGED_BUFFER_TYPE);
        Engine::global().note_unpaged(buffer.addr(), note);
    }
    scratch
}
