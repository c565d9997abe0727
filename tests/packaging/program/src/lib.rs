//! A user's program. It is built outside the checkout, as a binary and as a cdylib.

use std::error::Error;

#[cfg(not(feature = "beside"))]
use llama_cpp_2 as llama_paging;
use llama_paging::{Pager, PagerConfig, PagerError, load_from_open_file};

use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Returns 0 if the model in `MODEL` pages through the folder in `CACHE` and gives stock's logits. With `UNPATCHED`,
/// the pager has to refuse for that reason instead.
#[unsafe(no_mangle)]
pub extern "C" fn pages() -> i32 {
    i32::from(compare().inspect_err(|error| eprintln!("{error}")).is_err())
}

fn compare() -> Result<()> {
    let mut backend = LlamaBackend::init()?;
    backend.void_logs();
    #[cfg(feature = "dynamic-backends")]
    llama_cpp_2::llama_backend::load_backends();
    let stock = answer(&backend, || Ok(()))?;

    let pager = match (Pager::new(PagerConfig::new(std::env::var("CACHE")?).with_trap(true)), std::env::var("UNPATCHED")) {
        (Err(PagerError::Unpatched(reason)), Ok(expected)) if reason.contains(&expected) => {
            let is_stock = llama_paging::opencl::enable().is_err() && stock == answer(&backend, || Ok(()))?;
            return if is_stock { Ok(()) } else { Err("llama.cpp is not stock".into()) };
        }
        (Ok(_), Ok(_)) => return Err("a pager has started".into()),
        (pager, _) => pager?,
    };
    let paged = answer(&backend, || {
        let before = resident_kib()?;
        let written = pager.evict_to(0)?.written_bytes;
        let after = resident_kib()?;
        println!("resident {before} KiB, then {after} KiB; {written} bytes of KV written");
        if after < before / 5 && written > 0 { Ok(()) } else { Err("the memory was not given back".into()) }
    })?;
    if stock == paged { Ok(()) } else { Err("the logits differ from stock's".into()) }
}

/// The bits of the logits after two decodes.
fn answer(backend: &LlamaBackend, between: impl Fn() -> Result<()>) -> Result<Vec<u32>> {
    let file = std::fs::File::open(std::env::var("MODEL")?)?;
    let model: LlamaModel = load_from_open_file(backend, &file, 0, None, &LlamaModelParams::default())?;
    let mut context = model.new_context(backend, LlamaContextParams::default().with_n_threads_batch(2))?;
    let tokens = model.vocab().tokenize(b"The key is under the mat. The key is under the", true, false);
    let (early, late) = tokens.split_at(tokens.len() / 2);
    context.decode(&mut LlamaBatch::get_one(early)?)?;
    between()?;
    context.decode(&mut LlamaBatch::get_one(late)?)?;
    Ok(context.get_logits_ith(-1).iter().map(|logit| logit.to_bits()).collect())
}

fn resident_kib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}
