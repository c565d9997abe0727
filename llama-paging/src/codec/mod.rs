//! Compression of KV blocks.

mod block;

pub use block::{BLOCK_TOKENS, BlockShape, Format, Role};
