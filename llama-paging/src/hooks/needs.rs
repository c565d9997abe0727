//! Works out which units each step of a graph touches.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2 as ggml;
use llama_paging_sys::llama_paging_split;

use super::buffers::PagedBuffer;
use super::items;
use super::runtime::Registry;
use super::tensor::Tensor;
use crate::error::Result;
use crate::layout::{Kind, merged};
use crate::residency::Need;

pub(super) struct GraphNeeds {
    /// Sorted by step.
    pub needs: Vec<Need>,
    /// Selections whose indices an earlier step computes. Each has an undecided need.
    pub undecided: Vec<Selection>,
    /// The size of the batch, as the widest matrix product shows it.
    pub tokens: usize,
}

/// A step that touches only the rows of a tensor that a list of indices names.
pub(super) struct Selection {
    pub step: usize,
    buffer: Arc<PagedBuffer>,
    /// The tensor, and the bytes from one row or expert to the next.
    table: Tensor,
    stride: usize,
    pub indices: Tensor,
    write: bool,
}

impl Selection {
    pub fn needs_for(&self, rows: &[usize]) -> Vec<Need> {
        self.needs(&self.find(|visit| rows.iter().copied().for_each(visit)))
    }

    /// The units behind the rows that `for_each_row` visits, counting from the table's first for KV.
    fn find(&self, for_each_row: impl FnOnce(&mut dyn FnMut(usize))) -> Vec<Range<usize>> {
        let (start, count) = (self.buffer.offset_of(self.table), self.table.bytes().div_ceil(self.stride));
        let (kv, mut found, mut last) = (self.buffer.kv_tensor_at(start), BTreeSet::new(), None);
        for_each_row(&mut |row| {
            // Transposed values have a row for each element, and most lie in the same block as the one before.
            let key = (row < count).then(|| kv.map_or(row, |kv| kv.position_of(start + row * self.stride)));
            found.extend(key.filter(|&key| last.replace(key) != Some(key)));
        });
        let of_row = |row: usize| self.buffer.units_in(start + row * self.stride..start + (row + 1) * self.stride);
        match kv {
            Some(_) => merged(found.into_iter().map(|position| position..position + 1)),
            None => merged(found.into_iter().flat_map(of_row).map(|units| units.range)),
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

/// Walks a graph once, and lists what its steps need.
struct NeedFinder<'a> {
    registry: &'a Registry,
    /// The scheduler's copies of tensors for other back ends, and their originals.
    copies: Vec<(Tensor, Tensor)>,
    /// The blocks that writes to KV reach, by [`Selection::kv_key`].
    found: Vec<([usize; 5], Vec<Range<usize>>)>,
    graph: GraphNeeds,
}

impl GraphNeeds {
    /// # Safety
    /// The splits' tensors stay valid for as long as the selections are used.
    pub unsafe fn find(registry: &Registry, splits: &[llama_paging_split]) -> Result<Self> {
        let graph = Self { needs: Vec::new(), undecided: Vec::new(), tokens: 0 };
        let (mut finder, mut step) = (NeedFinder { registry, copies: Vec::new(), found: Vec::new(), graph }, 0);
        for split in splits {
            // SAFETY: a split's lists have the lengths that it gives, and their tensors outlive the selections.
            unsafe {
                for input in items(split.inputs, split.n_inputs) {
                    finder.copy(step, Tensor::new(input.source), Tensor::new(input.copy))?;
                }
                step += 1;
                let mut after_norm = false;
                for node in items(split.nodes, split.n_nodes).iter().map(|&node| Tensor::new(node)) {
                    // The back end fuses a norm with its scaling, so no cut may come between them.
                    finder.node(step - usize::from(after_norm && node.op == ggml::GGML_OP_MUL), node)?;
                    (step, after_norm) = (step + 1, node.op == ggml::GGML_OP_RMS_NORM);
                }
            }
        }
        Ok(finder.graph)
    }
}

impl<'a> NeedFinder<'a> {
    fn buffer_of(&self, tensor: Tensor) -> Result<Option<&'a Arc<PagedBuffer>>> {
        if tensor.is_in_compute_buffer() { Ok(None) } else { self.registry.buffer(tensor.root().buffer) }
    }

    fn touch(&mut self, step: usize, tensor: Tensor, write: bool, undecided: bool) -> Result<()> {
        let units = self.buffer_of(tensor)?.into_iter().flat_map(|buffer| buffer.units_of(tensor));
        self.graph.needs.extend(units.map(|units| Need { step, units, write, undecided }));
        Ok(())
    }

    fn copy(&mut self, step: usize, source: Tensor, copy: Tensor) -> Result<()> {
        if let Some(buffer) = self.buffer_of(source)? {
            // A copy takes all the bytes between a view's first and last.
            let start = buffer.offset_of(source);
            self.graph
                .needs
                .extend(buffer.units_in(start..start + source.bytes()).map(|units| Need::read(step, units)));
        }
        self.copies.push((copy, source));
        Ok(())
    }

    fn node(&mut self, step: usize, node: Tensor) -> Result<()> {
        use ggml::{GGML_OP_NONE, GGML_OP_PERMUTE, GGML_OP_RESHAPE, GGML_OP_TRANSPOSE, GGML_OP_VIEW};
        let is_view =
            matches!(node.op, GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE);
        if is_view || node.ne.contains(&0) || !node.has_flag(ggml::GGML_TENSOR_FLAG_COMPUTE) {
            return Ok(());
        }
        if node.op == ggml::GGML_OP_MUL_MAT {
            self.graph.tokens = self.graph.tokens.max(node.dimension(1) * usize::from(node.dimension(2) == 1));
        }

        let selected = self.selection(step, node);
        let table = selected.as_ref().map(|selection| selection.table.root().as_ptr());
        for source in node.sources() {
            if Some(source.root().as_ptr()) != table {
                self.touch(step, source, false, false)?;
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
        let (buffer, write) = (self.buffer_of(table).ok()??.clone(), node.op == ggml::GGML_OP_SET_ROWS);
        let (start, stride) = (buffer.offset_of(table), table.nb[dimension]);
        let worthwhile = match buffer.kv_tensor_at(start) {
            Some(kv) => write && stride == kv.cell_bytes,
            // Waiting for indices takes a cut, which a dense tensor is not worth.
            None => {
                let first = buffer.units_of(table).next()?.range.start;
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

    fn select(&mut self, selection: Selection) -> Result<()> {
        let Some(indices) = self.known(selection.indices) else {
            self.touch(selection.step, selection.table, selection.write, true)?;
            self.graph.undecided.push(selection);
            return Ok(());
        };
        let key = selection.kv_key();
        match self.found.iter().find(|known| Some(known.0) == key) {
            Some((_, found)) => self.graph.needs.extend(selection.needs(found)),
            None => {
                let found = selection.find(|visit| indices.for_each_index(visit));
                self.graph.needs.extend(selection.needs(&found));
                self.found.extend(key.map(|key| (key, found)));
            }
        }
        Ok(())
    }
}
