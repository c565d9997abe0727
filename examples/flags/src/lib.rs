//! What `llama-paging chat` and `bench` both take on the command line: a device, and sizes.

mod args;
mod device;
mod plugin;
mod size;

pub use args::{DeviceArgs, Kind, long_flag};
pub use device::{Device, gpus};
pub use size::Size;
