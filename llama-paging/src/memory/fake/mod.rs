//! A kind of memory for tests, in which any call can be made to fail.
//!
//! It is host memory underneath, so the CPU back end computes on it. But it tells the pager what a discrete card
//! would: that the CPU cannot reach it, and that it frees a layer at a time.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex, OnceLock};

use llama_cpp_sys_2::{self as ggml, ggml_backend_buffer_t, ggml_backend_buffer_type_t};
use llama_paging_sys as sys;

use super::host::{self, HostMemory};
use super::{BufferRequest, Capabilities, Fill, Memory, Provider, Release, Scratch};
use crate::error::{PagerError, Result};
use crate::layout::{Extent, FRAME};
use crate::sync::lock;

const NAME: &CStr = c"Fake";

const CAPABILITIES: Capabilities = Capabilities {
    on_device: true,
    takes_system_ram: true,
    computes_on_cpu: true,
    reads_in_place: false,
    uploads: true,
    frees_whole_spans: true,
    job_bytes: 4 * FRAME,
};

/// A call that the pager makes on a kind of memory, and that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Making a buffer.
    Allocate,
    /// Backing some of it with memory.
    Commit,
    /// Copying bytes out.
    Read,
    /// Copying bytes in.
    Write,
}

type Rule = Arc<dyn Fn(Call) -> bool + Send + Sync>;

static RULE: Mutex<Option<Rule>> = Mutex::new(None);

/// Has each call fail for which `fails` says so. It may also block the call, or panic.
pub fn set_rule(fails: impl Fn(Call) -> bool + Send + Sync + 'static) {
    *lock(&RULE) = Some(Arc::new(fails));
}

fn attempt(call: Call) -> Result<()> {
    let rule = lock(&RULE).clone();
    if rule.is_some_and(|fails| fails(call)) {
        Err(PagerError::Device(format!("{call:?} was made to fail")))
    } else {
        Ok(())
    }
}

/// The buffer type, which can be paged from the first call on. Give it to llama.cpp in a tensor override.
pub fn buffer_type() -> ggml_backend_buffer_type_t {
    extern "C" fn name(_: ggml_backend_buffer_type_t) -> *const c_char {
        NAME.as_ptr()
    }
    static ADDRESS: OnceLock<usize> = OnceLock::new();
    std::ptr::with_exposed_provenance_mut(*ADDRESS.get_or_init(|| {
        super::register(Arc::new(Fake));
        // SAFETY: the CPU's buffer type is a static of plain data.
        let mut copy = unsafe { ggml::ggml_backend_cpu_buffer_type().cast::<sys::ggml_backend_buffer_type>().read() };
        copy.iface.get_name = Some(name);
        Box::into_raw(Box::new(copy)).expose_provenance()
    }))
}

struct Fake;

impl Provider for Fake {
    fn owns(&self, buffer_type: ggml_backend_buffer_type_t) -> bool {
        super::name_of(buffer_type).as_bytes() == NAME.to_bytes()
    }

    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    fn allocate(&self, request: &BufferRequest<'_>) -> Result<(ggml_backend_buffer_t, Arc<dyn Memory>)> {
        attempt(Call::Allocate)?;
        let memory = HostMemory::new(request.len(), request.contents, request.trap)?;
        let starts = request.spans.iter().map(|span| span.range.start).collect();
        Ok((host::wrap(&memory, request)?, Arc::new(FakeMemory { memory, starts })))
    }

    fn scratch(&self, _: ggml_backend_buffer_t) -> Option<Arc<dyn Scratch>> {
        None
    }
}

struct FakeMemory {
    memory: HostMemory,
    /// Where each span starts.
    starts: Vec<usize>,
}

impl Memory for FakeMemory {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    fn resident_bytes(&self) -> u64 {
        self.memory.resident_bytes()
    }

    fn commit_cost(&self, extents: &[Extent]) -> u64 {
        self.memory.commit_cost(extents)
    }

    fn commit(&self, extents: &[Extent], fill: Fill) -> Result<()> {
        attempt(Call::Commit).and_then(|()| self.memory.commit(extents, fill))
    }

    fn release(&self, extents: &[Extent], why: Release) {
        self.memory.release(extents, why);
    }

    fn forget(&self, extents: &[Extent]) {
        self.memory.forget(extents);
    }

    fn allocation_of(&self, offset: usize) -> usize {
        self.starts.partition_point(|&start| start <= offset)
    }

    fn host_address(&self, _: usize) -> Option<*mut u8> {
        None
    }

    fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        attempt(Call::Read).and_then(|()| self.memory.read(extent, out))
    }

    fn write(&self, extent: Extent, data: &[u8]) -> Result<()> {
        attempt(Call::Write).and_then(|()| self.memory.write(extent, data))
    }
}
