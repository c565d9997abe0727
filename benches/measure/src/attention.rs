//! Decodes over a long context, in two layers of Qwen3-0.6B's shape: the block kernel beside both of ggml's ways.

use std::path::Path;

use anyhow::{Result, ensure};
use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging::context::LlamaContext;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::token::LlamaToken;
use llama_paging::{Pager, PagerConfig};
use llama_paging_harness::inference::{append, context_params, cores, decode, quiet_backend};
use llama_paging_harness::summary::median_seconds;
use llama_paging_harness::table::table;
use llama_paging_models::{Shape, Spec};

const PROMPT: usize = 8192;
const QUERIES: [usize; 7] = [1, 2, 4, 8, 32, 64, 512];

pub fn run(cache: &Path) -> Result<()> {
    let backend = quiet_backend()?;
    std::fs::create_dir_all(cache)?;
    let spec = Spec::qwen3_0_6b();
    let path = spec.with_shape(Shape { layers: 2, vocabulary: 512, ..spec.shape }).write(cache)?;
    let tokens: Vec<LlamaToken> = (0..PROMPT as i32).map(|index| LlamaToken(index * 7919 % 509)).collect();
    // The weights are stock's throughout, so that only attention differs.
    let model = LlamaModel::load_from_file(&backend, path, &LlamaModelParams::default())?;
    let context = |flash| -> Result<LlamaContext> {
        Ok(model
            .new_context(&backend, context_params(PROMPT as u32 + 512, cores()).with_flash_attention_policy(flash))?)
    };
    let prefilled = |flash| -> Result<LlamaContext> {
        let mut context = context(flash)?;
        append(&mut context, &tokens, 512)?;
        Ok(context)
    };

    let (plain, _) = time(prefilled(LLAMA_FLASH_ATTN_TYPE_DISABLED)?, &tokens)?;
    let pager = Pager::new(PagerConfig::new(cache).with_block_attention(true).with_write_behind(false))?;
    let (paged, state) = (prefilled(LLAMA_FLASH_ATTN_TYPE_ENABLED)?, cache.join("attention.state"));
    paged.state_seq_save_file(&state, 0, &[])?;
    let (ours, our_logits) = time(paged, &tokens)?;
    drop(pager);
    let mut stock = context(LLAMA_FLASH_ATTN_TYPE_ENABLED)?;
    stock.state_seq_load_file(&state, 0, 1)?;
    let (flash, stock_logits) = time(stock, &tokens)?;
    ensure!(our_logits != stock_logits, "the block kernel did not run");

    let rows = QUERIES.into_iter().enumerate().map(|(index, queries)| {
        let [flash, plain, ours] = [&flash, &plain, &ours].map(|milliseconds| format!("{:.1}", milliseconds[index]));
        [queries.to_string(), flash, plain, ours]
    });
    print!("{}", table(["tokens", "ggml, flash", "ggml, flash off", "block kernel"], rows));
    Ok(())
}

/// Milliseconds for each size of batch after the prompt, and the last logits.
fn time(mut context: LlamaContext, tokens: &[LlamaToken]) -> Result<(Vec<f64>, Vec<f32>)> {
    let (mut milliseconds, mut logits) = (Vec::new(), Vec::new());
    for queries in QUERIES {
        let seconds = median_seconds(if queries <= 8 { 9 } else { 3 }, || {
            context.clear_kv_cache_seq(Some(0), Some(PROMPT as u32), None)?;
            logits = decode(&mut context, &tokens[..queries], queries - 1..queries)?.concat();
            Ok(())
        })?;
        milliseconds.push(seconds * 1e3);
    }
    Ok((milliseconds, logits))
}
