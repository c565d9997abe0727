//! CUDA's driver, which is loaded at run time so that a build needs no toolkit. Layouts and values are those of `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use libloading::Library;

use super::mapped::{Driver, Lane};
use super::stock::BufferType;
use crate::error::{PagerError, Result};
use crate::layout::{Extent, FRAME};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

const ERROR_OUT_OF_MEMORY: c_int = 2;
const POINTER_IS_MANAGED: c_int = 8;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const DEVICE_HAS_VIRTUAL_MEMORY: c_int = 102;
const STREAM_NON_BLOCKING: c_uint = 1;
const ALLOCATION_PINNED: c_int = 1;
const LOCATION_DEVICE: c_int = 1;
const ACCESS_READ: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;
const MEMORY_HOST: c_int = 1;
const MEMORY_DEVICE: c_int = 2;

/// A context or a stream.
type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: c_int,
    id: c_int,
}

#[repr(C)]
struct AllocationProperties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    win32_metadata: usize,
    flags: [u8; 8],
}

#[repr(C)]
struct Access {
    location: Location,
    flags: c_int,
}

/// Either end of a copy of strips.
#[repr(C)]
#[derive(Default)]
struct CopyEnd {
    x: usize,
    y: usize,
    memory: c_int,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2d {
    from: CopyEnd,
    to: CopyEnd,
    width: usize,
    height: usize,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "system" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the back end has loaded the library already, and each type is that of the function's declaration.
                unsafe {
                    let library = Library::new(LIBRARY)?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* _library: library })
                }
            }
        }
    };
}

api! {
    cuGetErrorString(c_int, *mut *const c_char);
    cuPointerGetAttribute(*mut c_int, c_int, u64);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, c_int);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemSetAccess(u64, usize, *const Access, usize);
    cuMemUnmap(u64, usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamSynchronize(Handle);
    cuStreamDestroy_v2(Handle);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemsetD2D8Async(u64, usize, u8, usize, usize, Handle);
}

impl Api {
    fn check(&self, name: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or null for a status that it does not know.
        let text = unsafe {
            (self.cuGetErrorString)(status, &raw mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(PagerError::Device(format!("{name}: {} ({status})", text.to_string_lossy())))
    }
}

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => { $api.check(stringify!($name), ($api.$name)($($argument),*)) };
}

/// One device's primary context, which is the one that the back end uses. It is kept for the life of the process.
#[derive(Clone)]
pub(super) struct Cuda {
    api: Arc<Api>,
    context: Handle,
    location: Location,
    granule: usize,
    /// For zeroing, which must not wait for a lane.
    stream: Handle,
}

impl Cuda {
    /// ggml numbers its devices in its own way, so the driver is asked which one holds a buffer.
    pub fn open(buffer_type: BufferType) -> Result<Self> {
        let unsupported = |why: &str| PagerError::Unsupported(why.into());
        let api = Arc::new(Api::load().map_err(|error| unsupported(&error.to_string()))?);
        let probe = buffer_type.stand_in()?;
        let (mut managed, mut ordinal, mut device, mut has_virtual_memory, mut context) = (0, 0, 0, 0, 0);
        // SAFETY: each result goes to a local of the type that the attribute has, and the probe is alive.
        unsafe {
            call!(api, cuPointerGetAttribute(&raw mut managed, POINTER_IS_MANAGED, probe.base() as u64))?;
            call!(api, cuPointerGetAttribute(&raw mut ordinal, POINTER_DEVICE_ORDINAL, probe.base() as u64))?;
            call!(api, cuDeviceGet(&raw mut device, ordinal))?;
            call!(api, cuDeviceGetAttribute(&raw mut has_virtual_memory, DEVICE_HAS_VIRTUAL_MEMORY, device))?;
            if managed != 0 || has_virtual_memory == 0 {
                return Err(unsupported("CUDA has no virtual memory calls here, or is set to use managed memory"));
            }
            call!(api, cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        }
        let cuda =
            Self { api, context, location: Location { kind: LOCATION_DEVICE, id: ordinal }, granule: 0, stream: 0 };
        let (mut granule, mut stream) = (0, 0);
        // SAFETY: the results go to locals.
        cuda.within(|api| unsafe {
            call!(api, cuMemGetAllocationGranularity(&raw mut granule, &cuda.properties(), 0))?;
            call!(api, cuStreamCreate(&raw mut stream, STREAM_NON_BLOCKING))
        })?;
        if !FRAME.is_multiple_of(granule) {
            return Err(unsupported(&format!("CUDA maps memory in steps of {granule} bytes")));
        }
        Ok(Self { granule, stream, ..cuda })
    }

    fn properties(&self) -> AllocationProperties {
        let (kind, location) = (ALLOCATION_PINNED, self.location);
        AllocationProperties { kind, handle_types: 0, location, win32_metadata: 0, flags: [0; 8] }
    }

    /// Makes the context this thread's for a while. The back end keeps its own choice of device in the same place.
    fn within(&self, work: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        let (api, mut popped) = (&*self.api, 0);
        // SAFETY: the context is retained, and is popped by the thread that pushed it.
        unsafe {
            call!(api, cuCtxPushCurrent_v2(self.context))?;
            work(api).and(call!(api, cuCtxPopCurrent_v2(&raw mut popped)))
        }
    }
}

impl Driver for Cuda {
    fn granule(&self) -> usize {
        self.granule
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: the result goes to a local.
        self.within(|api| unsafe { call!(api, cuMemAddressReserve(&raw mut start, len, FRAME, 0, 0)) })?;
        Ok(start as usize)
    }

    fn unreserve(&self, addresses: Range<usize>) -> Result<()> {
        // SAFETY: the driver checks that the range is a reservation.
        self.within(|api| unsafe { call!(api, cuMemAddressFree(addresses.start as u64, addresses.len())) })
    }

    fn create(&self, len: usize) -> Result<u64> {
        let mut memory = 0;
        // SAFETY: the result goes to a local.
        self.within(|api| match unsafe { (api.cuMemCreate)(&raw mut memory, len, &self.properties(), 0) } {
            ERROR_OUT_OF_MEMORY => {
                Err(PagerError::OutOfMemory { bytes: len as u64, cause: "the CUDA device has no room".into() })
            }
            status => api.check("cuMemCreate", status),
        })?;
        Ok(memory)
    }

    fn release(&self, memory: u64) -> Result<()> {
        // SAFETY: the handle is one from `create`, and is released once.
        self.within(|api| unsafe { call!(api, cuMemRelease(memory)) })
    }

    fn map(&self, addresses: Range<usize>, memory: u64) -> Result<()> {
        // SAFETY: the driver checks that the range is reserved and has no memory.
        self.within(|api| unsafe { call!(api, cuMemMap(addresses.start as u64, addresses.len(), 0, memory, 0)) })
    }

    fn allow(&self, addresses: Range<usize>, write: bool) -> Result<()> {
        let access = Access { location: self.location, flags: if write { ACCESS_READ_WRITE } else { ACCESS_READ } };
        // SAFETY: the driver checks that the range is mapped, and reads one description.
        self.within(|api| unsafe { call!(api, cuMemSetAccess(addresses.start as u64, addresses.len(), &access, 1)) })
    }

    fn unmap(&self, addresses: Range<usize>) -> Result<()> {
        // SAFETY: the caller has waited for the kernels that use the range.
        self.within(|api| unsafe { call!(api, cuMemUnmap(addresses.start as u64, addresses.len())) })
    }

    fn zero(&self, addresses: &[Extent]) -> Result<()> {
        // SAFETY: the addresses are mapped, and stay so until the stream has finished.
        self.within(|api| unsafe {
            let queued = addresses.iter().try_for_each(|&Extent { offset, len, strips, stride }| match strips {
                1 => call!(api, cuMemsetD8Async(offset as u64, 0, len, self.stream)),
                _ => call!(api, cuMemsetD2D8Async(offset as u64, stride, 0, len, strips, self.stream)),
            });
            queued.and(call!(api, cuStreamSynchronize(self.stream)))
        })
    }

    fn new_lane(&self) -> Result<Box<dyn Lane>> {
        let mut lane = Box::new(CudaLane { cuda: self.clone(), pinned: ptr::null_mut(), stream: 0 });
        // SAFETY: the results go to the lane, which frees those that it gets.
        self.within(|api| unsafe {
            call!(api, cuMemHostAlloc(&raw mut lane.pinned, self.granule, 0))?;
            call!(api, cuStreamCreate(&raw mut lane.stream, STREAM_NON_BLOCKING))
        })?;
        Ok(lane)
    }
}

struct CudaLane {
    cuda: Cuda,
    pinned: *mut c_void,
    stream: Handle,
}

// SAFETY: pinned memory and streams belong to the context, and not to a thread.
unsafe impl Send for CudaLane {}

impl CudaLane {
    fn copy(&mut self, extent: Extent, upload: bool) -> Result<()> {
        assert!(extent.bytes() <= self.cuda.granule);
        let (address, width, height) = (extent.offset as u64, extent.len, extent.strips);
        let host =
            CopyEnd { memory: MEMORY_HOST, host: self.pinned.expose_provenance(), pitch: width, ..CopyEnd::default() };
        let device = CopyEnd { memory: MEMORY_DEVICE, device: address, pitch: extent.stride, ..CopyEnd::default() };
        let (from, to) = if upload { (host, device) } else { (device, host) };
        // SAFETY: the lane has room for the extent, whose addresses are mapped until the stream has finished.
        self.cuda.within(|api| unsafe {
            match (height, upload) {
                (1, true) => call!(api, cuMemcpyHtoDAsync_v2(address, self.pinned, width, self.stream)),
                (1, false) => call!(api, cuMemcpyDtoHAsync_v2(self.pinned, address, width, self.stream)),
                _ => call!(api, cuMemcpy2DAsync_v2(&Copy2d { from, to, width, height }, self.stream)),
            }?;
            call!(api, cuStreamSynchronize(self.stream))
        })
    }
}

impl Lane for CudaLane {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the lane owns a granule of memory there, and no transfer is running.
        unsafe { std::slice::from_raw_parts_mut(self.pinned.cast(), self.cuda.granule) }
    }

    fn upload(&mut self, to: Extent) -> Result<()> {
        self.copy(to, true)
    }

    fn download(&mut self, from: Extent) -> Result<()> {
        self.copy(from, false)
    }
}

impl Drop for CudaLane {
    fn drop(&mut self) {
        // SAFETY: each is the lane's own or null, and no transfer is running.
        let freed = self.cuda.within(|api| unsafe {
            let stream = if self.stream == 0 { Ok(()) } else { call!(api, cuStreamDestroy_v2(self.stream)) };
            stream.and(if self.pinned.is_null() { Ok(()) } else { call!(api, cuMemFreeHost(self.pinned)) })
        });
        if let Err(error) = freed {
            tracing::error!(%error, "cannot free pinned memory");
        }
    }
}
