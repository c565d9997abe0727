//! Loading and decoding, with a panic on any error.

use std::num::NonZeroU32;
use std::path::Path;

use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging::context::LlamaContext;
use llama_paging::context::params::LlamaContextParams;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::token::LlamaToken;
use llama_paging::{Pager, PagerError};
use llama_paging_models::Spec;
use llama_paging_stock::tokens;

use crate::{backend, model_path};

/// Loads a seeded model on the CPU.
#[track_caller]
pub fn load(spec: Spec) -> LlamaModel {
    load_with(model_path(spec), &LlamaModelParams::default().with_n_gpu_layers(0))
}

/// Loads any model.
#[track_caller]
pub fn load_with(path: impl AsRef<Path>, params: &LlamaModelParams) -> LlamaModel {
    LlamaModel::load_from_file(backend(), path, params).expect("the model loads")
}

/// A context of `cells` tokens on one thread, which is the fastest for tiny models on a busy machine.
pub fn context_params(cells: u32) -> LlamaContextParams {
    LlamaContextParams::default().with_n_ctx(NonZeroU32::new(cells)).with_n_threads(1).with_n_threads_batch(1)
}

/// [`context_params`] with flash attention on or off. With it off, V is stored transposed.
pub fn flash_params(cells: u32, flash_attention: bool) -> LlamaContextParams {
    let policy = if flash_attention { LLAMA_FLASH_ATTN_TYPE_ENABLED } else { LLAMA_FLASH_ATTN_TYPE_DISABLED };
    context_params(cells).with_flash_attention_policy(policy)
}

/// Makes a context.
#[track_caller]
pub fn context(model: &LlamaModel, params: LlamaContextParams) -> LlamaContext<'_> {
    model.new_context(backend(), params).expect("the context is made")
}

/// A batch that appends tokens to each of the named sequences in turn, and asks for the logits of each one's last.
pub fn batch(context: &LlamaContext, parts: &[(i32, &[LlamaToken])]) -> LlamaBatch<'static> {
    let mut batch = LlamaBatch::new(parts.iter().map(|(_, tokens)| tokens.len()).sum(), 1);
    for &(sequence, tokens) in parts {
        let start = context.kv_cache_seq_pos_max(sequence) + 1;
        for (index, &token) in tokens.iter().enumerate() {
            batch.add(token, start + index as i32, &[sequence], index + 1 == tokens.len()).expect("the batch has room");
        }
    }
    batch
}

/// Appends tokens to sequence 0 and returns the last one's logits.
#[track_caller]
pub fn decode(context: &mut LlamaContext, tokens: &[LlamaToken]) -> Vec<f32> {
    decode_seq(context, 0, tokens)
}

/// Appends tokens to a sequence, in as many batches as it takes, and returns the last one's logits.
#[track_caller]
pub fn decode_seq(context: &mut LlamaContext, sequence: i32, tokens: &[LlamaToken]) -> Vec<f32> {
    let mut logits = Vec::new();
    for chunk in tokens.chunks(context.n_batch() as usize) {
        let mut batch = batch(context, &[(sequence, chunk)]);
        context.decode(&mut batch).expect("the batch decodes");
        logits = context.get_logits_ith(batch.n_tokens() - 1).to_vec();
    }
    logits
}

/// Appends one batch to sequence 0. Gives the last token's logits, or the pager's reason for failing.
pub fn try_decode(pager: &Pager, context: &mut LlamaContext, tokens: &[LlamaToken]) -> Result<Vec<f32>, PagerError> {
    let mut batch = batch(context, &[(0, tokens)]);
    match context.decode(&mut batch) {
        Ok(()) => Ok(context.get_logits_ith(tokens.len() as i32 - 1).to_vec()),
        Err(error) => Err(pager.take_error().unwrap_or_else(|| panic!("{error}, and the pager does not say why"))),
    }
}

/// The token with the highest logit.
pub fn greedy(logits: &[f32]) -> LlamaToken {
    let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    LlamaToken(best.expect("there are logits") as i32)
}

/// Prefills `prompt` seeded tokens, then a question of 8, then generates 3. Calls `between` after every step but the
/// last, and returns the logits of all steps.
#[track_caller]
pub fn converse(context: &mut LlamaContext, prompt: usize, mut between: impl FnMut()) -> Vec<f32> {
    let mut all = decode(context, &tokens(1, prompt));
    let mut next = tokens(2, 8);
    for _ in 0..4 {
        between();
        let logits = decode(context, &next);
        next = vec![greedy(&logits)];
        all.extend(logits);
    }
    all
}

/// The whole state of a context.
#[track_caller]
pub fn state_bytes(context: &LlamaContext) -> Vec<u8> {
    let mut bytes = vec![0; context.get_state_size()];
    // SAFETY: the buffer has the size that the context asks for.
    assert_eq!(unsafe { context.copy_state_data(bytes.as_mut_ptr()) }, bytes.len(), "the state was not saved");
    bytes
}
