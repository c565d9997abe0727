//! `llama-cpp-2`, plus a pager that gives weights and KV cache back to the system.

pub use llama_cpp_2::*;

mod attention;
pub mod codec;
mod error;
mod memory;
pub mod opencl;
pub mod planner;
pub mod pressure;

pub use error::PagerError;
