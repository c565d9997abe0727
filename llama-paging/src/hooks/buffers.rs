//! The ggml buffers that are paged, and which units lie behind an address in one.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t, ggml_backend_buffer_type_t};
use llama_paging_sys as sys;

use super::identity::Samples;
use super::kv::KvTensor;
use super::tensor::Tensor;
use crate::error::{PagerError, Result};
use crate::memory::{self, Contents, HostMemory, Memory, Provider, Span};
use crate::residency::{Engine, Region, Units};
use crate::stats::Unpaged;

pub(crate) struct PagedBuffer {
    /// Of the ggml buffer itself, and of its first byte.
    address: usize,
    base: usize,
    /// The address of its model or KV cache.
    pub owner: usize,
    pub region: Arc<Region>,
    /// Sorted by offset. Empty for weights.
    pub kv: Vec<KvTensor>,
    /// Of weights, if the pager keeps conversations.
    pub(super) samples: Samples,
}

static BUFFERS: RwLock<Vec<Arc<PagedBuffer>>> = RwLock::new(Vec::new());

pub(super) fn all() -> Vec<Arc<PagedBuffer>> {
    BUFFERS.read().unwrap_or_else(PoisonError::into_inner).clone()
}

pub(super) fn find(buffer: ggml_backend_buffer_t) -> Option<Arc<PagedBuffer>> {
    BUFFERS.read().unwrap_or_else(PoisonError::into_inner).iter().find(|paged| paged.is(buffer)).cloned()
}

pub(super) fn unregister(buffer: ggml_backend_buffer_t) {
    if let Some(paged) = find(buffer) {
        BUFFERS.write().unwrap_or_else(PoisonError::into_inner).retain(|paged| !paged.is(buffer));
        Engine::global().remove_region(paged.region.id);
    }
}

impl PagedBuffer {
    pub fn is(&self, buffer: ggml_backend_buffer_t) -> bool {
        self.address == buffer.addr()
    }

    pub(super) fn offset_of(&self, tensor: Tensor) -> usize {
        tensor.data.addr() - self.base
    }

    pub fn kv_tensor_at(&self, offset: usize) -> Option<&KvTensor> {
        self.kv[..self.kv.partition_point(|tensor| tensor.offset <= offset)].last()
    }

    /// The units that hold any of these bytes of one tensor.
    pub fn units_in(&self, bytes: Range<usize>) -> Vec<Units> {
        let len = bytes.len();
        self.units_reached(bytes, |_| len)
    }

    /// The units that a view touches.
    pub(super) fn units_of(&self, view: Tensor) -> Vec<Units> {
        let start = self.offset_of(view);
        self.units_reached(start..start + view.bytes(), |period| {
            let keeps_step = (0..4).all(|index| view.nb[index] < period || view.nb[index].is_multiple_of(period));
            if keeps_step { view.reach_below(period) } else { period }
        })
    }

    /// `reach` tells how far the bytes go within one run of a KV tensor's cells, given the run's length.
    fn units_reached(&self, bytes: Range<usize>, reach: impl Fn(usize) -> usize) -> Vec<Units> {
        let ranges = match self.kv_tensor_at(bytes.start) {
            _ if bytes.is_empty() => Vec::new(),
            Some(tensor) => tensor.units(&bytes, reach(tensor.period)),
            None => {
                let parts = &self.region.parts;
                let first = parts.partition_point(|part| part.extent.offset + part.extent.len <= bytes.start);
                std::iter::once(first..parts.partition_point(|part| part.extent.offset < bytes.end)).collect()
            }
        };
        ranges.into_iter().filter(|range| !range.is_empty()).map(|range| self.region.units(range)).collect()
    }
}

/// The buffer types that can be paged.
pub(super) enum Target {
    Cpu,
    /// The CPU back end's, with rows interleaved for its fastest kernels.
    Repacked,
    Device(Arc<dyn Provider>),
}

impl Target {
    pub fn of(buffer_type: ggml_backend_buffer_type_t) -> Option<Self> {
        match name_of(buffer_type).as_str() {
            "CPU" => Some(Self::Cpu),
            "CPU_REPACK" => Some(Self::Repacked),
            _ => memory::providers().into_iter().find(|provider| provider.owns(buffer_type)).map(Self::Device),
        }
    }
}

fn name_of(buffer_type: ggml_backend_buffer_type_t) -> String {
    // SAFETY: buffer types and their names last as long as the process.
    unsafe { CStr::from_ptr(ggml::ggml_backend_buft_name(buffer_type)) }.to_string_lossy().into_owned()
}

pub(super) fn describe_unpaged(
    buffer_type: ggml_backend_buffer_type_t,
    bytes: usize,
    why: sys::llama_paging_unpaged,
) -> Unpaged {
    let reason = match why {
        sys::LLAMA_PAGING_UNPAGED_MLOCK => "the model was loaded with mlock, which keeps its weights in RAM".into(),
        sys::LLAMA_PAGING_UNPAGED_CHECK_TENSORS => "the model was loaded with check_tensors, which reads it all".into(),
        sys::LLAMA_PAGING_UNPAGED_NO_FILE => "the model has no file to restore its weights from".into(),
        sys::LLAMA_PAGING_UNPAGED_RECURRENT => "recurrent state changes with every token".into(),
        _ => format!("it is in {} memory, which another back end manages", name_of(buffer_type)),
    };
    Unpaged { bytes: bytes as u64, reason }
}

/// A buffer that is being set up. It is freed unless it is registered.
pub(super) struct NewBuffer {
    pub raw: ggml_backend_buffer_t,
    pub memory: Arc<dyn Memory>,
}

impl NewBuffer {
    pub fn new(
        target: &Target,
        buffer_type: ggml_backend_buffer_type_t,
        spans: &[Span],
        contents: Contents,
        trap: bool,
    ) -> Result<Self> {
        if let Target::Device(provider) = target {
            return provider.allocate(spans).map(|(raw, memory)| Self { raw, memory });
        }
        let len = spans.last().map_or(0, |span| span.range.end);
        let memory = HostMemory::new(len, contents, trap)?;
        // SAFETY: a buffer of stock's lends its functions, which take their context for the memory's
        // address. The one that would free it is taken out.
        let raw = unsafe {
            let stock = ggml::ggml_backend_buft_alloc_buffer(buffer_type, 64);
            let Some(functions) = stock.cast::<sys::ggml_backend_buffer>().as_ref().map(|stock| stock.iface) else {
                return Err(PagerError::out_of_memory(64));
            };
            ggml::ggml_backend_buffer_free(stock);
            let functions = sys::ggml_backend_buffer_i { free_buffer: None, ..functions };
            sys::ggml_backend_buffer_init(buffer_type, functions, memory.base().cast(), len)
        };
        Ok(Self { raw, memory: Arc::new(memory) })
    }

    fn base(&self) -> *mut std::ffi::c_void {
        // SAFETY: the buffer is alive.
        unsafe { ggml::ggml_backend_buffer_get_base(self.raw) }
    }

    pub fn place(&self, tensor: Tensor, offset: usize) -> Result<()> {
        // SAFETY: the tensor is not yet allocated, and the spans have room for it at `offset`.
        match unsafe {
            ggml::ggml_backend_tensor_alloc(self.raw, tensor.as_ptr(), self.base().wrapping_byte_add(offset))
        } {
            ggml::GGML_STATUS_SUCCESS => Ok(()),
            _ => Err(PagerError::Device(format!("it has no place for {}", tensor.name()))),
        }
    }

    pub fn register(
        mut self,
        owner: usize,
        region: Region,
        kv: Vec<KvTensor>,
        samples: Samples,
    ) -> ggml_backend_buffer_t {
        let paged = PagedBuffer {
            address: self.raw.addr(),
            base: self.base().addr(),
            owner,
            region: Arc::new(region),
            kv,
            samples,
        };
        Engine::global().add_region(paged.region.clone());
        BUFFERS.write().unwrap_or_else(PoisonError::into_inner).push(Arc::new(paged));
        std::mem::take(&mut self.raw)
    }
}

impl Drop for NewBuffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours or null.
        unsafe { ggml::ggml_backend_buffer_free(self.raw) };
    }
}
