//! A safe view of a ggml tensor, with what a kernel needs to know of it.

use std::ffi::CStr;
use std::ops::Deref;

use llama_cpp_sys_2::*;

/// A tensor whose sources, parent and buffer are alive as well.
#[derive(Clone, Copy)]
pub(in crate::opencl) struct Node<'a>(&'a ggml_tensor);

impl<'a> Node<'a> {
    /// # Safety
    ///
    /// `tensor` is null, or it and all that it points to last unchanged for `'a`.
    pub(super) unsafe fn new(tensor: *const ggml_tensor) -> Option<Self> {
        // SAFETY: the tensor is null, or lasts unchanged for `'a`.
        unsafe { tensor.as_ref() }.map(Self)
    }

    pub fn source(self, index: usize) -> Option<Self> {
        // SAFETY: what a node points to lasts as long as the node.
        unsafe { Self::new(self.src[index]) }
    }

    /// The tensor that owns the memory.
    pub fn root(self) -> Self {
        // SAFETY: as in `source`.
        unsafe { Self::new(self.view_src) }.unwrap_or(self)
    }

    pub fn as_ptr(self) -> *mut ggml_tensor {
        std::ptr::from_ref(self.0).cast_mut()
    }

    pub fn shape(self) -> [usize; 4] {
        self.ne.map(|len| len as usize)
    }

    pub fn rows(self) -> usize {
        self.shape()[1..].iter().product()
    }

    /// From the first byte to the last.
    pub fn bytes(self) -> usize {
        // SAFETY: the tensor is alive.
        unsafe { ggml_nbytes(self.0) }
    }

    pub fn is_contiguous(self) -> bool {
        // SAFETY: the tensor is alive.
        unsafe { ggml_is_contiguous(self.0) }
    }

    /// Whether the elements of a row follow one another.
    pub fn has_dense_rows(self) -> bool {
        // SAFETY: the type is one of ggml's.
        self.nb[0] == unsafe { ggml_type_size(self.type_) }
    }

    /// Whether each row starts on a multiple of `bytes`, which is at most the buffers' alignment.
    pub fn is_aligned(self, bytes: usize) -> bool {
        self.view_offs.is_multiple_of(bytes)
            && (1..4).all(|dim| self.ne[dim] == 1 || self.nb[dim].is_multiple_of(bytes))
    }

    /// F32, with dense rows.
    pub fn has_float_rows(self) -> bool {
        self.type_ == GGML_TYPE_F32 && self.has_dense_rows()
    }

    pub fn is_float_or_half(self) -> bool {
        matches!(self.type_, GGML_TYPE_F32 | GGML_TYPE_F16)
    }

    /// Whether it only gives a new shape to its source, so that there is nothing to compute.
    pub fn is_view(self) -> bool {
        matches!(self.op, GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE)
    }

    pub fn float_parameter(self, index: usize) -> f32 {
        f32::from_bits(self.op_params[index] as u32)
    }

    pub fn overlaps(self, other: Self) -> bool {
        let (start, other_start) = (self.data.addr(), other.data.addr());
        self.root().buffer == other.root().buffer
            && start < other_start + other.bytes()
            && other_start < start + self.bytes()
    }

    /// Whether each element is at the same address in both.
    pub fn coincides(self, other: Self) -> bool {
        (self.root().buffer, self.data, self.ne, self.nb) == (other.root().buffer, other.data, other.ne, other.nb)
    }

    /// For messages.
    pub fn describe(self) -> String {
        // SAFETY: ggml returns static strings, and a tensor's name ends in a zero.
        let [operation, kind, name] = unsafe {
            [ggml_op_desc(self.0), ggml_type_name(self.type_), self.root().name.as_ptr()]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        format!("{operation} into the {kind} tensor {name}")
    }
}

impl Deref for Node<'_> {
    type Target = ggml_tensor;

    fn deref(&self) -> &ggml_tensor {
        self.0
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}
