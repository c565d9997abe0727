//! A safe view of a ggml tensor, for the length of a hook.

use std::ffi::CStr;
use std::ops::Deref;

use llama_cpp_sys_2 as ggml;

#[derive(Clone, Copy)]
pub(crate) struct Tensor(*const ggml::ggml_tensor);

impl Deref for Tensor {
    type Target = ggml::ggml_tensor;

    fn deref(&self) -> &Self::Target {
        // SAFETY: the tensor stays valid for as long as this value is used, as `new` requires.
        unsafe { &*self.0 }
    }
}

impl Tensor {
    /// # Safety
    /// The tensor, its sources and their buffers stay valid for as long as this value is used.
    pub unsafe fn new(tensor: *const ggml::ggml_tensor) -> Self {
        Self(tensor)
    }

    pub fn as_ptr(self) -> *mut ggml::ggml_tensor {
        self.0.cast_mut()
    }

    fn linked(tensor: *const ggml::ggml_tensor) -> Option<Self> {
        (!tensor.is_null()).then_some(Self(tensor))
    }

    pub fn source(self, index: usize) -> Option<Self> {
        Self::linked(self.src[index])
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        self.src.into_iter().filter_map(|source| Self::linked(source))
    }

    /// The tensor that owns the memory.
    pub fn root(self) -> Self {
        Self::linked(self.view_src).unwrap_or(self)
    }

    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        // SAFETY: ggml always terminates the name.
        unsafe { CStr::from_ptr(self.name.as_ptr()) }.to_string_lossy()
    }

    pub fn has_flag(self, flag: ggml::ggml_tensor_flag) -> bool {
        self.flags & flag as i32 != 0
    }

    pub fn dimension(self, index: usize) -> usize {
        self.ne[index] as usize
    }

    pub fn bytes(self) -> usize {
        // SAFETY: the tensor is valid.
        unsafe { ggml::ggml_nbytes(self.0) }
    }

    /// The bytes from the first element to the last, counting only dimensions whose stride is below `limit`.
    pub fn reach_below(self, limit: usize) -> usize {
        // SAFETY: the type is a valid tensor's.
        let (size, block) = unsafe { (ggml::ggml_type_size(self.type_), ggml::ggml_blck_size(self.type_) as usize) };
        let count = |index| self.dimension(index) / if index == 0 { block } else { 1 };
        let near = (0..4).filter(|&index| self.nb[index] < limit);
        size + near.map(|index| count(index).saturating_sub(1) * self.nb[index]).sum::<usize>()
    }

    fn buffer_is_for(self, usage: ggml::ggml_backend_buffer_usage) -> bool {
        // SAFETY: the buffer is valid or null.
        let buffer = unsafe { self.root().buffer.cast::<llama_paging_sys::ggml_backend_buffer>().as_ref() };
        buffer.is_some_and(|buffer| buffer.usage == usage)
    }

    pub fn is_in_compute_buffer(self) -> bool {
        self.buffer_is_for(ggml::GGML_BACKEND_BUFFER_USAGE_COMPUTE)
    }

    pub fn is_weight(self) -> bool {
        self.buffer_is_for(ggml::GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    }

    /// Its bytes, and those after them that a back end's kernels use too.
    pub fn bytes_in(self, buffer_type: ggml::ggml_backend_buffer_type_t) -> usize {
        // SAFETY: the tensor is valid, and buffer types last as long as the process.
        unsafe { ggml::ggml_backend_buft_get_alloc_size(buffer_type, self.0) }
    }

    /// `None` until it is allocated.
    pub fn buffer_type(self) -> Option<ggml::ggml_backend_buffer_type_t> {
        // SAFETY: the buffer is valid or null.
        unsafe { self.root().buffer.cast::<llama_paging_sys::ggml_backend_buffer>().as_ref() }.map(|buffer| buffer.buft)
    }

    pub fn is_on_host(self) -> bool {
        let buffer = self.root().buffer;
        // SAFETY: the buffer is valid.
        !buffer.is_null() && unsafe { ggml::ggml_backend_buffer_is_host(buffer) }
    }

    /// Copies out bytes through ggml, so from any back end.
    pub fn read(self, offset: usize, out: &mut [u8]) {
        // SAFETY: the tensor is allocated, `out` is as long as is said, and ggml checks the range.
        unsafe { ggml::ggml_backend_tensor_get(self.0, out.as_mut_ptr().cast(), offset, out.len()) };
    }

    pub fn write(self, offset: usize, data: &[u8]) {
        // SAFETY: the tensor is allocated, and ggml checks the range.
        unsafe { ggml::ggml_backend_tensor_set(self.as_ptr(), data.as_ptr().cast(), offset, data.len()) };
    }

    /// Visits the values of a tensor of 32-bit or 64-bit indices, but for negative ones.
    pub fn for_each_index(self, mut visit: impl FnMut(usize)) {
        let mut copy = Vec::new();
        let bytes = if self.is_on_host() && self.is_in_compute_buffer() {
            // SAFETY: the tensor is allocated in host memory that is not paged, and no graph is running on it.
            unsafe { super::items(self.data.cast::<u8>(), self.bytes()) }
        } else {
            copy.resize(self.bytes(), 0);
            self.read(0, &mut copy);
            &copy
        };
        for row in 0..self.dimension(1) * self.dimension(2) * self.dimension(3) {
            let (above, i1) = (row / self.dimension(1), row % self.dimension(1));
            let start =
                i1 * self.nb[1] + above % self.dimension(2) * self.nb[2] + above / self.dimension(2) * self.nb[3];
            let values = (0..self.dimension(0)).map(|i0| &bytes[start + i0 * self.nb[0]..]);
            let indices = values.filter_map(|value| match self.type_ {
                ggml::GGML_TYPE_I64 => usize::try_from(i64::from_ne_bytes(*value.first_chunk()?)).ok(),
                _ => usize::try_from(i32::from_ne_bytes(*value.first_chunk()?)).ok(),
            });
            indices.for_each(&mut visit);
        }
    }
}
