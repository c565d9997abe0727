//! Programs, kernels and their arguments.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr;

use cl3::ext::*;

use super::query::text;
use super::{Buffer, Context, Handle};
use crate::opencl::error::{OpenClError, Result};

/// A built program.
pub(in crate::opencl) struct Program(Handle);

impl Program {
    pub fn from_source(context: &Context, name: &str, source: &str) -> Result<Self> {
        let (start, len) = (source.as_ptr().cast(), source.len());
        Self(create!(clCreateProgramWithSource(context.handle.0, 1, &raw const start, &raw const len))?)
            .build(context, name)
    }

    pub fn from_binary(context: &Context, name: &str, binary: &[u8]) -> Result<Self> {
        let (start, len, device) = (binary.as_ptr(), binary.len(), &raw const context.device.0);
        let (start, len) = (&raw const start, &raw const len);
        Self(create!(clCreateProgramWithBinary(context.handle.0, 1, device, len, start, ptr::null_mut()))?)
            .build(context, name)
    }

    fn build(self, context: &Context, name: &str) -> Result<Self> {
        // No fast-math option: masks hold infinities. `-w` keeps some drivers' warnings off stderr.
        let (device, options) = (context.device.0, c"-cl-std=CL1.2 -w".as_ptr());
        let Err(error) = check!(clBuildProgram(self.0.0, 1, &raw const device, options, None, ptr::null_mut())) else {
            return Ok(self);
        };
        let log = cl3::program::get_program_build_data(self.0.0, device, CL_PROGRAM_BUILD_LOG).unwrap_or_default();
        Err(OpenClError::Build { kernel: name.to_owned(), log: format!("{error}\n{}", text(log)) })
    }

    pub fn binary(&self) -> Option<Vec<u8>> {
        let binaries = cl3::program::get_program_info(self.0.0, CL_PROGRAM_BINARIES).ok()?;
        binaries.to_vec_vec_uchar().pop().filter(|binary| !binary.is_empty())
    }

    pub fn kernel(&self, context: &Context, name: &str) -> Result<Kernel> {
        let name = CString::new(name).unwrap_or_default();
        let mut kernel = Kernel { handle: create!(clCreateKernel(self.0.0, name.as_ptr()))?, group_items: 0 };
        let (handle, device, answer) = (kernel.handle.0, context.device.0, (&raw mut kernel.group_items).cast());
        let (question, len) = (CL_KERNEL_WORK_GROUP_SIZE, size_of::<usize>());
        check!(clGetKernelWorkGroupInfo(handle, device, question, len, answer, ptr::null_mut()))?;
        Ok(kernel)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        call!(clReleaseProgram(self.0.0));
    }
}

/// A value or a buffer to pass to a kernel.
pub(in crate::opencl) struct Argument<'a> {
    start: *const c_void,
    len: usize,
    value: PhantomData<&'a ()>,
}

impl<'a> Argument<'a> {
    /// `T` has the layout of the kernel's parameter.
    pub fn of<T: Copy>(value: &'a T) -> Self {
        Self { start: ptr::from_ref(value).cast(), len: size_of::<T>(), value: PhantomData }
    }

    pub fn buffer(buffer: &'a Buffer) -> Self {
        Self::of(&buffer.0.0)
    }
}

/// A kernel, which keeps its program alive.
pub(in crate::opencl) struct Kernel {
    pub(super) handle: Handle,
    /// The most items in a work-group. A kernel that needs many registers has fewer than its device.
    pub group_items: usize,
}

impl Kernel {
    pub fn set_arguments(&mut self, arguments: &[Argument]) -> Result<()> {
        let mut numbered = arguments.iter().zip(0..);
        numbered.try_for_each(|(argument, index)| {
            check!(clSetKernelArg(self.handle.0, index, argument.len, argument.start))
        })
    }

    /// Names the shared memory that the kernel reaches by address, and not through an argument.
    pub fn declare_shared(&mut self, addresses: &[u64]) -> Result<()> {
        self.declare(CL_KERNEL_EXEC_INFO_SVM_PTRS, &Vec::from_iter(addresses.iter().map(|&address| address as usize)))
    }

    /// The same for buffers at fixed addresses.
    pub fn declare_buffers(&mut self, addresses: &[u64]) -> Result<()> {
        self.declare(CL_KERNEL_EXEC_INFO_DEVICE_PTRS_EXT, addresses)
    }

    fn declare<T>(&mut self, kind: cl_kernel_exec_info, addresses: &[T]) -> Result<()> {
        check!(clSetKernelExecInfo(self.handle.0, kind, size_of_val(addresses), addresses.as_ptr().cast()))
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        call!(clReleaseKernel(self.handle.0));
    }
}
