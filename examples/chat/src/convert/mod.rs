//! Turns SmolLM2 and SmolVLM, as their publisher ships them, into F16 GGUFs.

mod tokenizer;
mod vision;
mod weights;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use llama_paging_models::{GgufWriter, Metadata, TensorInfo, TensorType};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::tokenizer::TokenizerFile;
use self::weights::{Tensor, Weights};
use crate::ui;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS: &str = "model.safetensors";
/// The files that a conversion reads.
pub const SOURCES: [&str; 4] = [CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS];

const MAX_VOCABULARY: u32 = 1 << 20;
/// `general.file_type` for F16 matrices with F32 vectors.
const MOSTLY_F16: u32 = 1;

#[derive(Deserialize)]
struct Config {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: u32,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    rope_theta: f32,
    bos_token_id: u32,
    eos_token_id: u32,
    #[serde(default)]
    tie_word_embeddings: bool,
}

/// A model whose files have been checked.
pub struct Conversion {
    weights: Weights,
    text: (Metadata, Vec<Tensor>),
    projector: Option<(Metadata, Vec<Tensor>)>,
}

impl Conversion {
    /// `get` gives the path of each of [`SOURCES`]. The weights come last, so a refusal costs no large download.
    pub fn prepare(name: &str, needs_projector: bool, get: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        let json: serde_json::Value = read_json(&get(CONFIG)?)?;
        let config = Config::read(if json["model_type"] == "idefics3" { &json["text_config"] } else { &json })?;
        let projector = vision::projector(&json, config.hidden_size)?;
        ensure!(projector.is_some() || !needs_projector, "it has no projector");
        let mut metadata = config.metadata(name);
        let tokenizer: TokenizerFile = read_json(&get(TOKENIZER)?)?;
        tokenizer.describe(read_json(&get(TOKENIZER_CONFIG)?)?, config.vocab_size as usize, &mut metadata)?;

        let path = get(WEIGHTS)?;
        let find_tensors = || {
            let weights = Weights::open(&path)?;
            let text =
                (metadata, config.tensors(&weights, if projector.is_some() { "model.text_model" } else { "model" })?);
            let projector = projector.map(|projector| {
                let tensors = projector.tensors().into_iter().map(|(info, source)| weights.tensor(&source, info, None));
                anyhow::Ok((projector.metadata(), tensors.collect::<Result<_>>()?))
            });
            anyhow::Ok(Self { projector: projector.transpose()?, weights, text })
        };
        find_tensors().with_context(|| format!("cannot convert {}", path.display()))
    }

    /// Each file appears only once it is whole.
    pub fn write(self, model: &Path, projector: &Path) -> Result<()> {
        for (path, (metadata, tensors)) in
            self.projector.iter().map(|part| (projector, part)).chain([(model, &self.text)])
        {
            let infos: Vec<_> = tensors.iter().map(|tensor| tensor.info.clone()).collect();
            let bar = ui::bytes_bar("convert", infos.iter().map(|info| info.bytes() as u64).sum());
            let mut writer = GgufWriter::create(path, metadata, &infos)?;
            for tensor in tensors {
                self.weights.copy(tensor, &mut writer)?;
                bar.inc(tensor.info.bytes() as u64);
            }
            writer.finish()?;
        }
        Ok(())
    }
}

impl Config {
    fn read(json: &serde_json::Value) -> Result<Self> {
        let is_plain_llama = json["model_type"] == "llama"
            && json["hidden_act"] == "silu"
            && json["rope_scaling"].is_null()
            && ["attention_bias", "mlp_bias", "rope_interleaved"].iter().all(|option| json[option] != true);
        ensure!(
            is_plain_llama,
            "only the architectures of SmolLM2 and SmolVLM can be converted; name a GGUF repository"
        );
        let config = Self::deserialize(json).context(CONFIG)?;
        let head_size = config.hidden_size.checked_div(config.num_attention_heads).unwrap_or(0);
        ensure!(head_size > 0 && head_size.is_multiple_of(2), "{CONFIG} implies a head size of {head_size}");
        ensure!(config.vocab_size <= MAX_VOCABULARY, "{CONFIG} claims more than {MAX_VOCABULARY} tokens");
        Ok(config)
    }

    fn metadata(&self, name: &str) -> Metadata {
        let mut metadata = Metadata::default();
        metadata
            .set("general.architecture", "llama")
            .set("general.name", name)
            .set("general.file_type", MOSTLY_F16)
            .set("llama.vocab_size", self.vocab_size)
            .set("llama.context_length", self.max_position_embeddings)
            .set("llama.embedding_length", self.hidden_size)
            .set("llama.feed_forward_length", self.intermediate_size)
            .set("llama.block_count", self.num_hidden_layers)
            .set("llama.attention.head_count", self.num_attention_heads)
            .set("llama.attention.head_count_kv", self.num_key_value_heads)
            .set("llama.attention.layer_norm_rms_epsilon", self.rms_norm_eps)
            .set("llama.rope.freq_base", self.rope_theta)
            .set("tokenizer.ggml.bos_token_id", self.bos_token_id)
            .set("tokenizer.ggml.eos_token_id", self.eos_token_id);
        metadata
    }

    /// In the order of a forward pass, so that restoring them reads the file from front to back.
    fn tensors(&self, weights: &Weights, prefix: &str) -> Result<Vec<Tensor>> {
        let (width, ffn) = (self.hidden_size as usize, self.intermediate_size as usize);
        let head = width / self.num_attention_heads as usize;
        let kv_width = head * self.num_key_value_heads as usize;
        let table = [self.vocab_size as usize, width];
        let layer: [(_, _, &[usize], _); 9] = [
            ("input_layernorm", "attn_norm", &[width], None),
            ("self_attn.q_proj", "attn_q", &[width, width], Some(head)),
            ("self_attn.k_proj", "attn_k", &[kv_width, width], Some(head)),
            ("self_attn.v_proj", "attn_v", &[kv_width, width], None),
            ("self_attn.o_proj", "attn_output", &[width, width], None),
            ("post_attention_layernorm", "ffn_norm", &[width], None),
            ("mlp.gate_proj", "ffn_gate", &[ffn, width], None),
            ("mlp.up_proj", "ffn_up", &[ffn, width], None),
            ("mlp.down_proj", "ffn_down", &[width, ffn], None),
        ];

        let tensor = |source: &str, name: &str, shape: &[usize], rotary_head| {
            let dims: Vec<_> = shape.iter().rev().copied().collect();
            let stored_as = if dims.len() == 1 { TensorType::F32 } else { TensorType::F16 };
            weights.tensor(
                &format!("{source}.weight"),
                TensorInfo::new(format!("{name}.weight"), &dims, stored_as),
                rotary_head,
            )
        };
        let mut tensors = vec![tensor(&format!("{prefix}.embed_tokens"), "token_embd", &table, None)?];
        for index in 0..self.num_hidden_layers {
            for (source, name, shape, rotary_head) in layer {
                let (source, name) = (format!("{prefix}.layers.{index}.{source}"), format!("blk.{index}.{name}"));
                tensors.push(tensor(&source, &name, shape, rotary_head)?);
            }
        }
        tensors.push(tensor(&format!("{prefix}.norm"), "output_norm", &[width], None)?);
        if !self.tie_word_embeddings {
            tensors.push(tensor("lm_head", "output", &table, None)?);
        }
        Ok(tensors)
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    parse().with_context(|| format!("cannot read {}", path.display()))
}
