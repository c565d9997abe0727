//! A streaming GGUF writer, and seeded models for tests and benchmarks.
//!
//! A [`Spec`] describes a model and [`Spec::write`] generates it. The weights are random, so the text is nonsense,
//! but memory, speed and the paths taken through llama.cpp are those of a trained model of that shape.

mod architecture;
mod generate;
mod gguf;
mod projector;
mod spec;
mod tensor;
mod vocabulary;

pub use gguf::{GgufWriter, Metadata, Value};
pub use projector::Projector;
pub use spec::{Family, Shape, Spec, Weights};
pub use tensor::{TensorInfo, TensorType};
