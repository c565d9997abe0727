//! The pager itself: eviction, overlap, budgets, faults and durable conversations.

mod address_space;
mod budget;
mod conversations;
mod costs;
mod crashes;
mod disk;
mod eviction;
mod exits;
mod fake_memory;
mod faults;
mod folders;
mod forks;
mod least_budget;
mod overlap;
mod random_faults;
mod rollback;
mod upkeep;

use llama_paging::context::LlamaContext;
use llama_paging::token::LlamaToken;
use llama_paging::{Pager, PagerError};

/// Appends one batch to sequence 0. Gives the last token's logits, or the pager's reason for failing.
fn try_decode(pager: &Pager, context: &mut LlamaContext, tokens: &[LlamaToken]) -> Result<Vec<f32>, PagerError> {
    let mut batch = llama_paging_tests::batch(context, &[(0, tokens)]);
    match context.decode(&mut batch) {
        Ok(()) => Ok(context.get_logits_ith(tokens.len() as i32 - 1).to_vec()),
        Err(error) => Err(pager.take_error().unwrap_or_else(|| panic!("{error}, and the pager does not say why"))),
    }
}
