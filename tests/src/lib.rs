//! Shared helpers for the end-to-end tests.
//!
//! A process has one pager, so every test that loads a model starts with `let _exclusive = exclusive();`. It then computes
//! what stock llama.cpp gives while no pager is alive, does the same under a pager, and compares the two.

mod child;
mod compare;
mod fixtures;
mod inference;
mod paging;
mod process;
mod waiting;

pub use child::{assert_passes, test_in_child};
pub use compare::{assert_identical, max_difference, relative_difference};
pub use fixtures::{Exclusive, backend, exclusive, lora_path, model_path, real_model_path, scratch};
pub use inference::{
    context, context_params, converse, decode, decode_seq, flash_params, greedy, load, load_with, tokens,
};
pub use llama_paging_models::{Family, Shape, Spec, Weights};
pub use paging::{assert_like_stock, pager, pager_config};
pub use process::{anonymous_bytes, cached_bytes, entries, open_file_bytes};
pub use waiting::eventually;
