//! Seeded llama-cpp-2 calls, and a program that makes them with no patch linked in.
//!
//! The tests run [`script::run`] under a pager. The `stock-reference` program runs the same code on llama-cpp-2 alone,
//! and the two must print the same lines.

pub mod script;
mod setup;

use std::hash::{DefaultHasher, Hasher};

use llama_cpp_2::token::LlamaToken;
use llama_paging_models::Shape;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

pub use setup::{FAMILIES, Setup};

/// Seeded tokens that every test model has.
pub fn tokens(seed: u64, count: usize) -> Vec<LlamaToken> {
    /// A generated vocabulary starts with `<unk>` and four control tokens.
    const SPECIAL: i32 = 5;
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..count).map(|_| LlamaToken(rng.random_range(SPECIAL..Shape::TINY.vocabulary as i32))).collect()
}

/// One of `choices`, at random.
pub fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there are choices")
}

/// A hash of the bits of logits or embeddings, by which two processes compare them. It allocates nothing.
///
/// # Panics
///
/// If the values are not finite or are all alike, since agreement on those would prove nothing.
#[track_caller]
pub fn digest(values: &[f32]) -> u64 {
    assert!(values.iter().all(|value| value.is_finite()), "the values are not finite");
    assert!(values.iter().any(|value| *value != values[0]), "the values are empty or all alike");
    let mut hasher = DefaultHasher::new();
    values.iter().for_each(|value| hasher.write_u32(value.to_bits()));
    hasher.finish()
}
