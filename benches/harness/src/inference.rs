//! Starting llama.cpp and feeding it tokens.

use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;

use anyhow::Result;
use llama_paging::context::LlamaContext;
use llama_paging::context::params::LlamaContextParams;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::token::LlamaToken;

/// Starts the back end with its log off, since printing would disturb what is timed.
pub fn quiet_backend() -> Result<LlamaBackend> {
    llama_paging::send_logs_to_tracing(llama_paging::LogOptions::default().with_logs_enabled(false));
    Ok(LlamaBackend::init()?)
}

/// The number of cores that this process may use.
pub fn cores() -> u16 {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get).try_into().unwrap_or(u16::MAX)
}

/// A context of `cells` tokens that computes every batch on `threads` threads.
pub fn context_params(cells: u32, threads: u16) -> LlamaContextParams {
    let params = LlamaContextParams::default().with_n_ctx(NonZeroU32::new(cells));
    params.with_n_threads(threads.into()).with_n_threads_batch(threads.into())
}

/// Appends one batch to sequence 0, and returns the logits that follow each of the tokens at `outputs`.
pub fn decode<'a>(
    context: &'a mut LlamaContext,
    tokens: &[LlamaToken],
    outputs: Range<usize>,
) -> Result<Vec<&'a [f32]>> {
    let start = context.kv_cache_seq_pos_max(0) + 1;
    let mut batch = LlamaBatch::new(tokens.len(), 1);
    for (index, token) in tokens.iter().enumerate() {
        batch.add(*token, start + index as i32, &[0], outputs.contains(&index))?;
    }
    context.decode(&mut batch)?;
    // A device may still be computing until the logits are asked for.
    Ok(outputs.map(|index| context.get_logits_ith(index as i32)).collect())
}

/// Appends `tokens` to sequence 0, `batch` at a time, and waits for the last logits of each batch.
pub fn append(context: &mut LlamaContext, tokens: &[LlamaToken], batch: usize) -> Result<()> {
    tokens.chunks(batch).try_for_each(|chunk| decode(context, chunk, chunk.len() - 1..chunk.len()).map(drop))
}
