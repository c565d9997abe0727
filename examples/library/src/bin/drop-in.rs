//! An ordinary llama-cpp-2 program, with two lines added: one makes a pager, the other gives all memory back.
//!
//! Usage: `drop-in MODEL.gguf CACHE_FOLDER`

use anyhow::{Result, bail};
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::{Pager, PagerConfig};

fn main() -> Result<()> {
    let [_, path, cache] = &std::env::args_os().collect::<Vec<_>>()[..] else {
        bail!("usage: drop-in MODEL.gguf CACHE_FOLDER");
    };
    let mut backend = LlamaBackend::init()?;
    backend.void_logs();

    let pager = Pager::new(PagerConfig::new(cache))?; // Added, before the model loads.

    let model = LlamaModel::load_from_file(&backend, path, &LlamaModelParams::default())?;
    let mut context = model.new_context(&backend, LlamaContextParams::default())?;
    let mut text = b"The capital of France is".to_vec();
    context.decode(&mut LlamaBatch::get_one(&model.vocab().tokenize(&text, true, false))?)?;

    let report = pager.evict_to(0)?; // Added. The next decode restores what it needs while it computes.
    println!("Resident: {} MiB, then {} MiB", report.resident_before >> 20, report.resident_after >> 20);

    let mut sampler = LlamaSampler::greedy();
    for _ in 0..8 {
        let token = sampler.sample(&context, -1);
        text.extend(model.vocab().token_to_piece(token, false, None));
        context.decode(&mut LlamaBatch::get_one(&[token])?)?;
    }
    println!("{}", String::from_utf8_lossy(&text));
    Ok(())
}
