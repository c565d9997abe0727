//! One run of a graph, behind the gate.

use std::collections::BTreeMap;
use std::sync::{Mutex, atomic::AtomicBool};

use llama_paging_sys::{llama_paging_piece, llama_paging_split};

use super::Runtime;
use super::call::Call;
use super::needs::{GraphNeeds, Selection};
use crate::error::{PagerError, Result};
use crate::layout::Units;
use crate::residency::{Gate, Need, Pass, PassKind, Piece};
use crate::sync::lock;

/// From this many tokens, a layer takes long enough that a cut after it costs nothing.
const LONG_BATCH_TOKENS: usize = 32;
/// Up to this much is copied for each token rather than have a pass hold all its memory.
const CHEAP_COPY_BYTES: u64 = 1 << 20;

pub(super) struct GraphPass {
    pass: Pass,
    /// Selections whose indices an earlier step computes, by the address of the indices.
    undecided: BTreeMap<usize, Vec<Selection>>,
    /// That address, for each of their steps.
    indices_of_step: BTreeMap<usize, usize>,
    block_attention: bool,
    kernel_failure: Mutex<Option<PagerError>>,
}

impl GraphPass {
    /// `None` if the pager has no part in the graph.
    ///
    /// # Safety
    /// The splits' tensors stay valid until the pass is dropped.
    pub unsafe fn begin(runtime: &Runtime, call: Option<&Call>, splits: &[llama_paging_split]) -> Result<Option<Self>> {
        // SAFETY: the tensors outlive the selections, which the pass owns.
        let GraphNeeds { needs, undecided, tokens } = unsafe { GraphNeeds::find(&runtime.registry(), splits) }?;
        if needs.is_empty() && call.is_none() {
            return Ok(None);
        }
        runtime.check_usable()?;
        let kind = match tokens {
            _ if call.is_some_and(|call| call.rewrites.get()) => PassKind::Shift,
            LONG_BATCH_TOKENS.. => PassKind::LongBatch,
            _ => PassKind::ShortBatch,
        };
        let mut pass = runtime.engine.begin_pass(&needs, kind)?;
        if let Some(call) = call {
            call.check_threads_fit()?;
            protect(runtime, call, &mut pass, &needs, kind)?;
        }

        let address = |selection: &Selection| selection.indices.as_ptr().addr();
        let indices_of_step = undecided.iter().map(|selection| (selection.step, address(selection))).collect();
        let mut by_indices = BTreeMap::<_, Vec<_>>::new();
        undecided.into_iter().for_each(|selection| by_indices.entry(address(&selection)).or_default().push(selection));
        let block_attention = call.is_some_and(|call| call.context.uses_block_attention(runtime));
        Ok(Some(Self {
            pass,
            undecided: by_indices,
            indices_of_step,
            block_attention,
            kernel_failure: Mutex::default(),
        }))
    }

    pub fn is_held(&self) -> bool {
        self.pass.is_held()
    }

    /// The steps from `first` to `limit` that may run now.
    pub fn acquire(&mut self, runtime: &Runtime, first: usize, limit: usize) -> Result<llama_paging_piece> {
        runtime.check_usable()?;
        loop {
            if let Gate::Open(Piece { end, pinned, crowded, stop }) = self.pass.acquire(first, limit)? {
                let stop = stop.map_or(std::ptr::null_mut(), AtomicBool::as_ptr);
                return Ok(llama_paging_piece { end, pinned, crowded, block_attention: self.block_attention, stop });
            }
            self.decide(first)?;
        }
    }

    /// The steps before `end` have run. Fails if a kernel did.
    pub fn release(&mut self, end: usize) -> Result<()> {
        self.pass.release(end);
        lock(&self.kernel_failure).take().map_or(Ok(()), Err)
    }

    pub fn note_kernel_failure(&self, error: PagerError) {
        lock(&self.kernel_failure).get_or_insert(error);
    }

    /// Reads the indices that `step` uses. Later steps that use them too can then be read ahead.
    fn decide(&mut self, step: usize) -> Result<()> {
        let selections = self.indices_of_step.get(&step).and_then(|indices| self.undecided.remove(indices));
        let selections = selections.ok_or_else(|| PagerError::Internal("an undecided step has no indices".into()))?;
        let mut rows = Vec::new();
        selections[0].indices.for_each_index(|row| rows.push(row));
        let to_come = selections.iter().filter(|selection| selection.step >= step);
        self.pass.decide(to_come.map(|selection| (selection.step, selection.needs_for(&rows))).collect());
        Ok(())
    }
}

/// Makes sure that what a pass overwrites can be put back, or else that no restore can fail it.
fn protect(runtime: &Runtime, call: &Call, pass: &mut Pass, needs: &[Need], kind: PassKind) -> Result<()> {
    let (overwrites, registry) = (call.overwrites.borrow(), runtime.registry());
    let in_caches = overwrites.caches.iter().flat_map(|&cache| registry.buffers_of(cache));
    let regions: Vec<_> = in_caches.map(|buffer| buffer.region.id).collect();
    drop(registry);
    let at_risk =
        needs.iter().filter(|need| need.write && (kind == PassKind::Shift || regions.contains(&need.units.region)));
    let at_risk: Vec<Units> = at_risk.map(|need| need.units.clone()).collect();

    // Many tokens for each sequence make up for the copies, and would keep an eviction waiting for too long.
    let is_short = kind != PassKind::Shift && overwrites.tokens_per_sequence < LONG_BATCH_TOKENS;
    let may_hold = is_short && overwrites.is_last && !overwrites.has_callback;
    if may_hold && overwrites.recurrent_bytes + call.bytes_to_preserve(&at_risk) > CHEAP_COPY_BYTES && pass.hold()? {
        call.unprotected.set(!at_risk.is_empty());
        return Ok(());
    }
    call.preserve(&at_risk)
}
