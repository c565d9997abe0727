//! The worker's side: one model and one context.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging::context::LlamaContext;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging::token::LlamaToken;
use llama_paging::{KvCodec, Layer, LlamaBackendDeviceType, Pager, PagerConfig};
use llama_paging_harness::inference::{append, context_params, quiet_backend};
use llama_paging_harness::process::{next_request, reply};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::protocol::*;
use super::{hog, routing};
use crate::args::{Attention, Codec, Device};
use crate::os;
use crate::os::clock::Timing;

const CONVERSATION: &str = "bench";

/// Answers requests until the input ends.
pub(crate) fn serve() -> Result<()> {
    let backend = quiet_backend()?;
    let mut hoard = Vec::new();
    while let Some(request) = next_request()? {
        reply(match request {
            Request::Open(setup) => return open_and_serve(&backend, &setup).or_else(|error| reply(Err(error))),
            Request::Route(setup) => routing::route(&setup).map(|routed| json!(routed)),
            Request::Hog(growth) => hog::grow(growth).map(|(memory, rate)| {
                hoard.push(memory);
                json!(rate)
            }),
            request => Err(anyhow!("no model is open for {request:?}")),
        })?;
    }
    Ok(())
}

fn open_and_serve(backend: &LlamaBackend, setup: &Setup) -> Result<()> {
    let (model_params, device) = place(setup.device, LlamaModelParams::default().with_use_mmap(setup.mmap))?;
    let flash = match setup.attention {
        Attention::Block | Attention::Flash => LLAMA_FLASH_ATTN_TYPE_ENABLED,
        Attention::Plain => LLAMA_FLASH_ATTN_TYPE_DISABLED,
    };
    let context_params =
        context_params(setup.cells, setup.threads).with_n_seq_max(setup.sequences).with_flash_attention_policy(flash);
    let context_params = match setup.max_batch {
        Some(tokens) => context_params.with_n_batch(tokens).with_n_ubatch(tokens),
        None => context_params,
    };

    let start = Instant::now();
    let pager = setup.paging.map(|paging| Pager::new(pager_config(setup, paging))).transpose()?;
    let monitor = pager.as_ref().zip(setup.paging.and_then(|paging| paging.monitor));
    let _monitor =
        monitor.map(|(pager, calm)| Monitor::start(pager, MonitorConfig::new().with_calm_period(calm))).transpose()?;
    let model = LlamaModel::load_from_file(backend, &setup.model, &model_params)
        .map_err(|error| cause(pager.as_ref(), error))
        .with_context(|| format!("cannot load {} as a GGUF model", setup.model.display()))?;
    let context = model
        .new_context(backend, context_params)
        .map_err(|error| cause(pager.as_ref(), error))
        .with_context(|| format!("cannot make a context of {} tokens", setup.cells))?;
    reply(Ok(json!(Opened { seconds: start.elapsed().as_secs_f64(), device })))?;

    let mut session = Session { setup, model: &model, context, pager, history: Vec::new() };
    while let Some(request) = next_request()? {
        reply(session.answer(request))?;
    }
    Ok(())
}

fn place(device: Device, params: LlamaModelParams) -> Result<(LlamaModelParams, String)> {
    Ok(match device {
        Device::Cpu => (params.with_n_gpu_layers(0), "the CPU".to_owned()),
        Device::Opencl => {
            let device = llama_paging::opencl::enable()?;
            (device.model_params(params), format!("{} (OpenCL)", device.name()))
        }
        Device::Native => {
            let mut devices = llama_paging::list_llama_ggml_backend_devices().into_iter();
            let gpu = devices
                .find(|device| {
                    matches!(device.device_type, LlamaBackendDeviceType::Gpu | LlamaBackendDeviceType::IntegratedGpu)
                })
                .context("the peer's llama.cpp has no GPU")?;
            let params = params.with_devices(&[gpu.index])?.with_n_gpu_layers(u16::MAX.into());
            (params, format!("{} ({})", gpu.description, gpu.backend))
        }
    })
}

pub(super) fn pager_config(setup: &Setup, paging: Paging) -> PagerConfig {
    let codec = match paging.codec {
        Codec::Exact => KvCodec::Exact,
        Codec::Q8 => KvCodec::Q8,
        Codec::Q4 => KvCodec::Q4,
    };
    let config = PagerConfig::new(&setup.store)
        .with_kv_codec(codec)
        .with_block_attention(setup.attention == Attention::Block)
        .with_overlap(!paging.no_overlap)
        .with_compressed_tier(!paging.no_compressed_tier);
    let config = if paging.durable { config.with_conversations(&setup.store) } else { config };
    match paging.budget {
        Some(budget) => config.with_budget(budget),
        None => config,
    }
}

/// The pager's reason for a failed call, if it has one.
fn cause(pager: Option<&Pager>, error: impl Into<anyhow::Error>) -> anyhow::Error {
    pager.and_then(Pager::take_error).map_or_else(|| error.into(), Into::into)
}

struct Session<'a> {
    setup: &'a Setup,
    model: &'a LlamaModel,
    context: LlamaContext<'a>,
    pager: Option<Pager>,
    history: Vec<LlamaToken>,
}

impl Session<'_> {
    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Open(_) | Request::Route(_) | Request::Hog(_) => bail!("a model is open already"),
            Request::Load(path) => json!(self.load(&path)?),
            Request::Save(path) => json!(self.save(&path)?),
            Request::Commit => json!(self.commit()?),
            Request::Resume => json!(self.resume()?),
            Request::Decode { tokens, batch, keep } => json!(self.decode(tokens, batch, keep)?),
            Request::Step { sequences } => json!(self.step(sequences)?),
            Request::Clear(clear) => json!(self.clear(clear)?),
            Request::Budget(bytes) => json!(self.pager()?.set_budget(Some(bytes)).map(drop)?),
            Request::Settle => {
                if let Some(pager) = &self.pager {
                    pager.wait_until_restored()?;
                    pager.flush()?;
                }
                json!(self.held())
            }
            Request::Stats => json!(self.held()),
            Request::Evict(bytes) => json!(self.evict(bytes)?),
            Request::Timeline => json!(self.timeline()?),
            Request::PageOut => json!(os::memory::page_out(&self.setup.model)?),
        })
    }

    fn pager(&self) -> Result<&Pager> {
        self.pager.as_ref().context("this worker has no pager")
    }

    fn load(&mut self, path: &Path) -> Result<f64> {
        let start = Instant::now();
        (self.history, _) = self
            .context
            .state_seq_load_file(path, 0, self.setup.cells as usize)
            .map_err(|error| cause(self.pager.as_ref(), error))
            .with_context(|| format!("cannot load {}; delete it to have it made again", path.display()))?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn save(&self, path: &Path) -> Result<f64> {
        let start = Instant::now();
        self.context
            .state_seq_save_file(path, 0, &self.history)
            .with_context(|| format!("cannot write {}", path.display()))?;
        File::open(path)?.sync_all()?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn commit(&mut self) -> Result<f64> {
        let start = Instant::now();
        self.pager()?.clone().conversations()?.save(&mut self.context, 0, CONVERSATION, &self.history, &[])?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn resume(&mut self) -> Result<f64> {
        let start = Instant::now();
        self.history = self.pager()?.clone().conversations()?.resume(&mut self.context, 0, CONVERSATION)?.tokens;
        Ok(start.elapsed().as_secs_f64())
    }

    fn decode(&mut self, count: u32, batch_size: u32, keep: bool) -> Result<Decoded> {
        let before = self.history.len();
        let mut rng = SmallRng::seed_from_u64(before as u64);
        let vocabulary = self.model.n_vocab();
        let tokens: Vec<_> = (0..count).map(|_| LlamaToken(rng.random_range(0..vocabulary))).collect();

        let start = Instant::now();
        append(&mut self.context, &tokens, batch_size as usize).map_err(|error| cause(self.pager.as_ref(), error))?;
        let seconds = start.elapsed().as_secs_f64();

        let logits = self.hash_logits([((count - 1) % batch_size).try_into()?]);
        if keep {
            self.history.extend(tokens);
        } else {
            self.context.kv_cache_seq_rm(0, Some(before.try_into()?), None).context("cannot take the question back")?;
        }
        Ok(Decoded { seconds, logits })
    }

    fn step(&mut self, sequences: u32) -> Result<Stepped> {
        let mut batch = LlamaBatch::new(sequences as usize, 1);
        for sequence in 0..sequences.try_into()? {
            let position = self.context.kv_cache_seq_pos_max(sequence) + 1;
            let mut rng = SmallRng::seed_from_u64((sequence as u64) << 32 | position as u64);
            batch.add(LlamaToken(rng.random_range(0..self.model.n_vocab())), position, &[sequence], true)?;
        }
        let timing = Timing::of(|| self.context.decode(&mut batch).map_err(|error| cause(self.pager.as_ref(), error)))?;
        Ok(Stepped { timing, logits: self.hash_logits(0..batch.n_tokens()) })
    }

    /// Hashes the logits at these places in the last batch.
    fn hash_logits(&self, places: impl IntoIterator<Item = i32>) -> u64 {
        let mut hasher = DefaultHasher::new();
        let logits = places.into_iter().flat_map(|place| self.context.get_logits_ith(place));
        logits.for_each(|logit| hasher.write_u32(logit.to_bits()));
        hasher.finish()
    }

    fn clear(&mut self, clear: Clear) -> Result<Timing> {
        self.history.clear();
        Timing::of(|| {
            match clear {
                Clear::All => self.context.clear_kv_cache(),
                Clear::Each => {
                    for sequence in 0..self.setup.sequences.try_into()? {
                        self.context.kv_cache_seq_rm(sequence, None, None)?;
                    }
                }
            }
            Ok(())
        })
    }

    fn evict(&self, bytes: u64) -> Result<Evicted> {
        let start = Instant::now();
        let report = self.pager()?.evict_to(bytes)?;
        let seconds = start.elapsed().as_secs_f64();
        if let Some(shortfall) = report.shortfall {
            return Err(anyhow!(shortfall).context("the eviction fell short"));
        }
        Ok(Evicted { seconds, predicted_return: report.predicted_return.as_secs_f64() })
    }

    fn held(&self) -> Held {
        let Some(pager) = &self.pager else { return Held::default() };
        let stats = pager.stats();
        Held {
            weights_and_kv: stats.weight_bytes + stats.kv_bytes,
            resident: stats.resident_bytes,
            working_set: stats.working_set_bytes,
            least_budget: pager.least_budget(),
            compressed: stats.compressed_bytes,
            device: stats.device_bytes,
            read: stats.bytes_read,
            written: stats.bytes_written,
            stalled: stats.stalled.as_secs_f64(),
        }
    }

    fn timeline(&self) -> Result<Vec<Span>> {
        let convert = |span: llama_paging::TimelineSpan| {
            let activity = match span.activity {
                llama_paging::Activity::Read => Activity::Read,
                llama_paging::Activity::Decode => Activity::Decode,
                llama_paging::Activity::Compute => Activity::Compute,
                llama_paging::Activity::Stall => Activity::Stall,
                _ => return None,
            };
            let stage = match span.layer {
                Layer::Input => 0,
                Layer::Block(block) => block + 1,
                _ => self.model.n_layer() + 1,
            };
            let (start, end) = (span.start.as_secs_f64(), span.end.as_secs_f64());
            Some(Span { activity, stage, start, end, bytes: span.bytes })
        };
        Ok(self.pager()?.timeline().into_iter().filter_map(convert).collect())
    }
}
