//! A llama.cpp context, and the parts of its compute buffers that its graph uses.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t};
use llama_paging_sys as sys;

use super::buffers::describe_unpaged;
use super::tensor::Tensor;
use super::{Runtime, items};
use crate::error::{PagerError, Result};
use crate::layout::merged;
use crate::memory::{self, Scratch};
use crate::residency::{Call, ContextId, ContextLimits, ScratchUse};
use crate::sync::lock;

pub(super) struct Context {
    /// Of the context, of its memory, and of the C++ side's record of it.
    addresses: [usize; 2],
    record: usize,
    /// `None` in a forked child.
    id: Option<ContextId>,
    /// Settled at its first decode, so that its answers do not change when a pager comes or goes.
    block_attention: OnceLock<bool>,
    scratch: Mutex<ComputeBuffers>,
}

/// A compute buffer, and its full size.
type SizedScratch = (Arc<dyn Scratch>, u64);

#[derive(Default)]
struct ComputeBuffers {
    /// By address. `None` for one that cannot be paged.
    known: BTreeMap<usize, Option<SizedScratch>>,
    /// What the graph that was allocated last uses of them.
    uses: Vec<ScratchUse>,
}

/// llama.cpp sizes compute buffers for a few graphs that it takes for the largest, and others can be a little larger.
fn with_margin(bytes: u64) -> u64 {
    bytes + bytes / 8
}

impl Context {
    /// # Safety
    /// The description's context and lists are valid.
    pub unsafe fn new(runtime: &Runtime, described: &sys::llama_paging_context) -> Self {
        // SAFETY: the context has been made, and the lists have the lengths that are given.
        let (compute, caches, model, ubatch_tokens) = unsafe {
            (
                items(described.compute_buffers, described.n_compute_buffers),
                items(described.caches, described.n_caches),
                ggml::llama_get_model(described.ctx),
                ggml::llama_n_ubatch(described.ctx),
            )
        };
        let registry = runtime.registry();
        let pageable = compute.iter().filter(|buffer| memory::provider_of(buffer.buft).is_some());
        let of_caches = caches.iter().flat_map(|cache| registry.buffers_of(cache.addr()));
        let shift: u64 = of_caches.map(|buffer| buffer.shift_scratch()).sum();
        let limits = ContextLimits {
            scratch: with_margin(pageable.map(|buffer| buffer.size as u64).sum::<u64>().max(shift)),
            lookup: registry
                .buffers_of(model.addr())
                .map(|buffer| buffer.lookup_bytes(ubatch_tokens.into()))
                .max()
                .unwrap_or(0),
        };
        Self {
            addresses: [described.ctx.addr(), described.memory.addr()],
            record: described.record.expose_provenance(),
            id: Some(runtime.engine.add_context(limits)),
            block_attention: OnceLock::new(),
            scratch: Mutex::default(),
        }
    }

    /// The same context, as a forked child knows it.
    pub fn inherited(&self) -> Self {
        Self { id: None, block_attention: OnceLock::new(), scratch: Mutex::default(), ..*self }
    }

    pub fn id(&self) -> Result<ContextId> {
        self.id.ok_or(PagerError::Forked)
    }

    pub fn is_known_by(&self, address: usize) -> bool {
        self.addresses.contains(&address)
    }

    pub fn record(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.record)
    }

    pub fn has_computed(&self) -> bool {
        self.block_attention.get().is_some()
    }

    pub fn uses_block_attention(&self, runtime: &Runtime) -> bool {
        let setting = || runtime.engine.settings().is_some_and(|settings| settings.config.block_attention);
        *self.block_attention.get_or_init(setting)
    }

    /// Notes where the tensors of a graph that has just been allocated lie in compute buffers.
    pub fn plan_scratch(
        &self,
        runtime: &Runtime,
        nodes: impl Iterator<Item = Tensor> + Clone,
        leafs: impl Iterator<Item = Tensor>,
    ) {
        // A graph has branches that it does not compute. The host's memory behind them is never charged for.
        let computed = nodes.clone().filter(|node| node.has_flag(ggml::GGML_TENSOR_FLAG_COMPUTE));
        let touched = computed.flat_map(|node| node.sources().chain([node])).map(Tensor::root);
        let on_devices = nodes.chain(leafs).filter(|tensor| tensor.view_src.is_null() && !tensor.is_on_host());

        let mut places: BTreeMap<ggml_backend_buffer_t, Vec<Range<usize>>> = BTreeMap::new();
        for tensor in touched.chain(on_devices).filter(|tensor| tensor.is_in_compute_buffer()) {
            places.entry(tensor.buffer).or_default().push(tensor.data.addr()..tensor.data.addr() + tensor.bytes());
        }
        let ComputeBuffers { known, uses } = &mut *lock(&self.scratch);
        uses.clear();
        for (buffer, addresses) in places {
            let found = known.entry(buffer.addr()).or_insert_with(|| find_scratch(runtime, buffer));
            uses.extend(found.clone().map(|(buffer, _)| ScratchUse { buffer, addresses: merged(addresses) }));
        }
    }

    /// Waits until the budget holds the compute buffers of the graph that was allocated last.
    pub fn admit_scratch(&self, call: &mut Call) -> Result<()> {
        let scratch = lock(&self.scratch);
        let (uses, capacity) = (scratch.uses.clone(), scratch.known.values().flatten().map(|(_, size)| size).sum());
        drop(scratch);
        call.admit(&uses, with_margin(capacity))
    }

    /// `address` may be that of any buffer that is about to be freed.
    pub fn forget_buffer(&self, runtime: &Runtime, address: usize) {
        let mut scratch = lock(&self.scratch);
        if let (Some(Some((buffer, _))), Some(id)) = (scratch.known.remove(&address), self.id) {
            scratch.uses.clear();
            drop(scratch);
            runtime.engine.remove_buffer(id, &buffer);
        }
    }
}

fn find_scratch(runtime: &Runtime, buffer: ggml_backend_buffer_t) -> Option<SizedScratch> {
    // SAFETY: a graph's buffers are alive while it is allocated.
    let &sys::ggml_backend_buffer { buft, size, .. } = unsafe { &*buffer.cast() };
    let provider = memory::provider_of(buft);
    provider
        .as_ref()
        .and_then(|provider| provider.staging())
        .into_iter()
        .for_each(|staging| runtime.engine.add_staging(staging));
    let scratch = provider.and_then(|provider| provider.scratch(buffer));
    if scratch.is_none() {
        runtime.note_unpaged(buffer.addr(), describe_unpaged(buft, size, sys::LLAMA_PAGING_UNPAGED_BUFFER_TYPE));
    }
    Some((scratch?, size as u64))
}
