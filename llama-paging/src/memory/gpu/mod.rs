//! The memory of llama.cpp's own GPU back ends, whose kernels run on it as they are.
//!
//! There are two routes. `mapped` puts physical memory under addresses that are reserved once, which is CUDA's.
//! `swapped` puts the back end's own buffers behind permanent shells, which is Vulkan's and Metal's.

mod cuda;
mod ledger;
pub(super) mod mapped;
mod paged;
mod scratch;
mod shell;
mod stock;
mod swapped;
mod vulkan;

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t, ggml_backend_buffer_type_t};

use mapped::{Driver, Lanes, Mapped};
use paged::{Backing, GpuMemory};
use scratch::GpuScratch;
pub(crate) use shell::{buffer_freed, keep_scratch, scratch_of};
use stock::BufferType;
use swapped::{Source, Swapped};

use super::{BufferRequest, Capabilities, Contents, Cuts, DeviceStaging, Memory, Provider, Scratch, name_of, place_of};
use crate::error::Result;
use crate::layout::{FRAME, Place, Span};

/// Stock's allocations start at a multiple of this, and some kernels choose their code by an address's alignment.
const ALLOCATION_ALIGNMENT: usize = 256;

#[derive(Clone)]
enum Route {
    Mapped(Arc<Lanes>),
    Swapped(Source),
}

/// One device of such a back end.
#[derive(Clone)]
pub(super) struct Gpu {
    buffer_type: BufferType,
    route: Route,
    cuts: Cuts,
    /// Vulkan's alignment for the sums that it passes from an addition to the norm after it.
    norm_sum_alignment: Option<usize>,
}

/// The provider for a GPU's own buffer type. With `unified`, one that shares the system's RAM imports the pager's pages.
pub(super) fn provider_of(buffer_type: ggml_backend_buffer_type_t, unified: bool) -> Option<Arc<dyn Provider>> {
    /// A refusal is not kept, since a card that is full gives one too.
    static OPENED: ArcSwapOption<Vec<(bool, Arc<Gpu>)>> = ArcSwapOption::const_empty();

    let opened = OPENED.load();
    let known = opened.iter().flat_map(|all| all.iter()).find(|known| known.0 == unified && known.1.owns(buffer_type));
    if let Some((_, gpu)) = known {
        return Some(gpu.clone());
    }
    let gpu = Gpu::open(buffer_type, unified).inspect_err(|error| tracing::warn!(%error, "a GPU is not paged"));
    let entry = (unified, Arc::new(gpu.ok()??));
    OPENED.rcu(|all| Some(Arc::new(all.iter().flat_map(|all| all.iter()).chain([&entry]).cloned().collect())));
    Some(entry.1)
}

impl Gpu {
    /// A device with virtual memory.
    pub fn mapped(buffer_type: ggml_backend_buffer_type_t, driver: Arc<dyn Driver>, cuts: Cuts) -> Self {
        let route = Route::Mapped(Arc::new(Lanes::new(driver)));
        Self { buffer_type: BufferType(buffer_type), route, cuts, norm_sum_alignment: None }
    }

    /// `None` for a back end or a buffer type that has no route.
    fn open(raw: ggml_backend_buffer_type_t, unified: bool) -> Result<Option<Self>> {
        let buffer_type = BufferType(raw);
        let device = buffer_type.device();
        // SAFETY: devices, their registries and their strings last as long as the process.
        let (backend, description, alignment) = unsafe {
            if device.is_null() || ggml::ggml_backend_dev_buffer_type(device) != raw {
                return Ok(None);
            }
            let (registry, text) =
                (ggml::ggml_backend_dev_backend_reg(device), |text: *const c_char| CStr::from_ptr(text));
            (
                if registry.is_null() { c"" } else { text(ggml::ggml_backend_reg_name(registry)) },
                text(ggml::ggml_backend_dev_description(device)),
                ggml::ggml_backend_buft_get_alignment(raw),
            )
        };
        let swapped = |source, cuts, norm_sum_alignment| Self {
            buffer_type,
            route: Route::Swapped(source),
            cuts,
            norm_sum_alignment,
        };
        Ok(match backend.to_bytes() {
            b"CUDA" => {
                // This option forks streams within a layer, and a cut could come before they are joined.
                let forks = std::env::var_os("GGML_CUDA_GRAPH_OPT").is_some_and(|value| value != "0");
                let cuts = if forks { Cuts::Nowhere } else { Cuts::BetweenLayers };
                Some(Self::mapped(raw, Arc::new(cuda::Cuda::open(buffer_type)?), cuts))
            }
            b"Vulkan" => {
                // ggml lists Mesa's software device as a discrete card.
                let shares_ram =
                    place_of(raw) == Place::SharedDevice || description.to_bytes().starts_with(b"llvmpipe");
                let imported = (unified && shares_ram).then(|| Source::imported(buffer_type)).and_then(Result::ok);
                Some(swapped(imported.unwrap_or(Source::Device), Cuts::BetweenLayers, Some(alignment)))
            }
            // Metal shares a graph out among encoders by its number of nodes, so any cut may change what it fuses.
            b"MTL" if unified && !name_of(raw).ends_with("_Private") => {
                Some(swapped(Source::imported(buffer_type)?, Cuts::Nowhere, None))
            }
            _ => None,
        })
    }

    /// `contents` is `None` for a compute buffer, which ggml takes to be `len` bytes long.
    fn new_buffer(
        &self,
        spans: &[Span],
        len: usize,
        contents: Option<Contents>,
    ) -> Result<(ggml_backend_buffer_t, Arc<dyn Memory>)> {
        self.buffer_type.watch()?;
        let (stand_in, is_kv) = (Arc::new(self.buffer_type.stand_in()?), contents == Some(Contents::Kv));
        let backing: Box<dyn Backing> = match &self.route {
            Route::Mapped(lanes) => Box::new(Mapped::new(stand_in.clone(), lanes.clone(), spans, is_kv)?),
            Route::Swapped(source) => Box::new(Swapped::new(stand_in.clone(), *source, spans, contents)?),
        };
        let buffer = backing.outer_buffer(len);
        Ok((buffer, Arc::new(GpuMemory::new(self, backing, spans, is_kv))))
    }

    fn scratch_spans(&self, size: usize) -> Vec<Span> {
        match &self.route {
            Route::Mapped(lanes) => mapped::scratch_spans(size, lanes.driver.granule()),
            Route::Swapped(source) => vec![source.scratch_span(size)],
        }
    }
}

impl Provider for Gpu {
    fn owns(&self, buffer_type: ggml_backend_buffer_type_t) -> bool {
        buffer_type == self.buffer_type.0
    }

    fn capabilities(&self) -> Capabilities {
        let imports = matches!(self.route, Route::Swapped(Source::Host { .. }));
        // SAFETY: the buffer type lasts as long as the process.
        let alignment = unsafe { ggml::ggml_backend_buft_get_alignment(self.buffer_type.0) };
        let alignment = alignment.max(if imports { super::FILE_ALIGNMENT } else { ALLOCATION_ALIGNMENT });
        Capabilities {
            place: if imports { Place::SharedDevice } else { place_of(self.buffer_type.0) },
            cuts: self.cuts,
            alignment,
            computes_on_cpu: false,
            reads_in_place: imports && alignment == super::FILE_ALIGNMENT,
            empty_blocks_fault: false,
            uploads: !imports,
            frees_whole_spans: true,
            job_bytes: 2 * FRAME,
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        (self.capabilities().place == Place::Card).then(|| {
            // SAFETY: the device lasts as long as the process.
            unsafe { ggml::ggml_backend_dev_memory(self.buffer_type.device(), &raw mut free, &raw mut total) };
            free as u64
        })
    }

    fn allocate(&self, request: &BufferRequest<'_>) -> Result<(ggml_backend_buffer_t, Arc<dyn Memory>)> {
        self.new_buffer(request.spans, request.len(), Some(request.contents))
    }

    fn allocate_scratch(&self, size: usize) -> Result<ggml_backend_buffer_t> {
        let spans = self.scratch_spans(size);
        let (buffer, memory) = self.new_buffer(&spans, size, None)?;
        shell::set_scratch(buffer, |base| GpuScratch::new(memory, base, &spans));
        Ok(buffer)
    }

    fn scratch_limit(&self, size: usize) -> u64 {
        self.scratch_spans(size).iter().map(|span| span.range.len() as u64).sum()
    }

    /// A compute buffer that stock allocated cannot be paged.
    fn scratch(&self, _: ggml_backend_buffer_t) -> Option<Arc<dyn Scratch>> {
        None
    }

    fn staging(&self) -> Option<Arc<dyn DeviceStaging>> {
        if let Route::Mapped(lanes) = &self.route { Some(lanes.clone()) } else { None }
    }
}
