//! Starts the pager and loads the model.

use std::fs::{self, File};
use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::HumanBytes;
use llama_paging::context::LlamaContext;
use llama_paging::context::params::LlamaContextParams;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{KvCodec, Pager, PagerConfig, PagerError};
use llama_paging_flags::{Device, DeviceArgs};

use super::saved;
use crate::args::{Codec, MemoryArgs, ModelArgs};
use crate::{dirs, hub, logs, ui};

const DEFAULT_CONTEXT: u32 = 32768;
const DEFAULT_THREADS: usize = 8;

/// The fields are in the order in which they must be dropped.
pub struct Engine {
    pub model: LlamaModel,
    pub pager: Pager,
    pub device: Device,
    backend: LlamaBackend,
    /// The model's GGUF, or every part of it.
    pub files: Vec<PathBuf>,
    /// The size of those files, of which a budget in percent is a share.
    pub file_bytes: u64,
    /// The model and the device, for people.
    pub description: String,
}

impl Engine {
    pub fn load(args: &ModelArgs, placement: &DeviceArgs, memory: &MemoryArgs) -> Result<Self> {
        let backend = LlamaBackend::init()?;
        let device = Device::open(placement)?;
        let params = device.model_params(LlamaModelParams::default())?;
        let path = args.path.clone().map_or_else(|| hub::fetch(&args.hf, hub::Role::Model), Ok)?;
        let unloadable = || format!("cannot load {}", path.display());
        check_file(&path).with_context(unloadable)?;
        let files: Vec<_> = hub::parts_of(&path.to_string_lossy()).into_iter().map(PathBuf::from).collect();
        let file_bytes = files.iter().filter_map(|file| Some(fs::metadata(file).ok()?.len())).sum();

        let config = placement.pager_config(pager_config(memory, file_bytes)?, file_bytes);
        let pager = Pager::new(config).map_err(|error| match error {
            PagerError::InUse { path } => anyhow!("{} is in use by another chat", path.display()),
            error => error.into(),
        })?;
        // Resuming reports whatever is wrong with the conversation.
        _ = pager.conversations().and_then(|store| store.prefetch(saved::NAME));
        let model = LlamaModel::load_from_file(&backend, &path, &params);
        let model = model.map_err(|error| explain(&pager, &device, error)).with_context(unloadable)?;
        let is_encoder = setting(&model, "attention.causal").is_some_and(|causal| causal == "false")
            || architecture(&model).starts_with("t5");
        ensure!(!is_encoder, "{} is a {} model, which cannot chat", path.display(), architecture(&model));

        let name = path.file_name().unwrap_or_default().display();
        let mut description = format!("{name} ({}) on {}", HumanBytes(model.size()), device.name());
        // llama.cpp counts the output as a layer.
        let layers = model.n_layer() + 1;
        if !device.is_cpu() && device.layers() < layers {
            description += &format!(" with {} of {layers} layers", device.layers());
        }
        Ok(Self { model, pager, device, backend, files, file_bytes, description })
    }

    pub fn new_context(&self, args: &ModelArgs) -> Result<LlamaContext<'_>> {
        let trained = self.model.n_ctx_train();
        let size = match args.ctx_size {
            None => trained.min(DEFAULT_CONTEXT),
            Some(0) => trained,
            Some(size) => size,
        };
        if size > trained {
            ui::note(format_args!("this model was trained on {trained} tokens, and answers poorly past them"));
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = args.threads.map_or(cores.min(DEFAULT_THREADS) as i32, i32::from);
        // A batch cannot be interrupted, and on the CPU a larger one is hardly faster.
        let batch = if self.device.is_cpu() { 256 } else { 512 };
        let params = LlamaContextParams::default()
            .with_n_ctx(NonZeroU32::new(size))
            .with_n_batch(batch)
            .with_n_ubatch(batch)
            .with_n_threads(threads)
            .with_n_threads_batch(threads)
            .with_swa_full(sliding_window(&self.model).is_none());
        let context = self.model.new_context(&self.backend, params).map_err(|error| self.explain(error));
        context.with_context(|| format!("cannot make a context of {size} tokens"))
    }

    /// Shows the weights arriving. A decode would wait for just those that it needs.
    pub fn wait_for_weights(&self) -> Result<()> {
        let bar = ui::bytes_bar("load", self.model.size().min(self.pager.budget().unwrap_or(u64::MAX)));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| self.pager.wait_until_restored());
            while !waiter.is_finished() {
                bar.set_position(self.pager.stats().weight_bytes);
                thread::sleep(Duration::from_millis(20));
            }
            Ok(waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }

    /// Why a call into llama.cpp failed. Its own `error` says little more than that it did.
    pub fn explain(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        explain(&self.pager, &self.device, error)
    }
}

fn explain(pager: &Pager, device: &Device, error: impl Into<anyhow::Error>) -> anyhow::Error {
    const DAMAGE: [&str; 3] = ["not within the file bounds", "failed to read", "exceeds remaining"];
    let of_device = device.opencl().and_then(|device| device.take_error()).map(anyhow::Error::from);
    match (pager.take_error().map(anyhow::Error::from).or(of_device), logs::take_error()) {
        (Some(cause), _) => cause,
        (None, Some(logged)) if DAMAGE.iter().any(|sign| logged.contains(sign)) => {
            anyhow!("the file is truncated or damaged; download it again")
        }
        (None, Some(logged)) => anyhow!("{}", logged.trim_start_matches("error loading model: ")),
        (None, None) => error.into(),
    }
}

pub fn architecture(model: &LlamaModel) -> String {
    model.meta_val_str("general.architecture").unwrap_or_default()
}

/// How many tokens back some layers see, if the model says so.
pub fn sliding_window(model: &LlamaModel) -> Option<usize> {
    setting(model, "attention.sliding_window")?.parse().ok().filter(|&window| window > 0)
}

fn setting(model: &LlamaModel, key: &str) -> Option<String> {
    model.meta_val_str(&format!("{}.{key}", architecture(model))).ok()
}

/// Names the usual mix-ups.
fn check_file(path: &Path) -> Result<()> {
    let metadata = fs::metadata(path)?;
    ensure!(!metadata.is_dir(), "it is a folder; name a GGUF file");
    ensure!(metadata.is_file(), "it is not a regular file");
    let mut start = Vec::new();
    File::open(path)?.take(32).read_to_end(&mut start)?;
    ensure!(!start.is_empty(), "the file is empty");
    ensure!(!start.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer, not a GGUF; run `git lfs pull`");
    ensure!(start.starts_with(b"GGUF"), "it is not a GGUF file");
    Ok(())
}

fn pager_config(args: &MemoryArgs, model_size: u64) -> Result<PagerConfig> {
    let folder = args.cache_dir.clone().map_or_else(|| dirs::cache().map(|cache| cache.join("llama-paging")), Ok)?;
    let codec = match args.kv_codec {
        Codec::Exact => KvCodec::Exact,
        Codec::Q8 => KvCodec::Q8,
        Codec::Q4 => KvCodec::Q4,
    };
    let mut config = PagerConfig::new(folder)
        .with_kv_codec(codec)
        .with_block_attention(!args.no_block_attention)
        .with_compact_kv(args.compact_kv);
    if let Some(folder) = &args.conversation {
        config = config.with_conversations(folder);
    }
    if let Some(budget) = args.budget {
        config = config.with_budget(budget.of(model_size));
    }
    Ok(config)
}
