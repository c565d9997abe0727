//! Shared helpers for the end-to-end tests.
//!
//! A process has one pager, so every test that loads a model starts with `let _turn = turn();`. It then computes
//! what stock llama.cpp gives while no pager is alive, does the same under a pager, and compares the two.

mod compare;
mod fixtures;
mod inference;
mod paging;
mod process;

pub use compare::{assert_identical, max_difference};
pub use fixtures::{Turn, backend, lora_path, model_path, real_model_path, scratch, turn};
pub use inference::{context, context_params, converse, decode, decode_seq, greedy, load, load_with, tokens};
pub use llama_paging_models::{Family, Shape, Spec, Weights};
pub use paging::{assert_like_stock, pager, pager_config};
pub use process::{anonymous_bytes, cached_bytes, entries, open_file_bytes};
