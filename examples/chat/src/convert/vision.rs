//! SmolVLM's projector, from the vision part of its `config.json`.

use anyhow::{Context, Result, ensure};
use llama_paging_models::Projector;
use serde::Deserialize;
use serde_json::Value;

use super::CONFIG;

/// No size of a real encoder comes near this, and no product of a few such sizes overflows.
const MAX_SIZE: u32 = 1 << 14;

#[derive(Deserialize)]
struct Config {
    scale_factor: u32,
    vision_config: Vision,
}

#[derive(Deserialize)]
struct Vision {
    hidden_act: String,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    layer_norm_eps: f32,
    patch_size: u32,
    image_size: u32,
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    longest_edge: u32,
}

/// `None` for a model of text alone.
pub fn projector(json: &Value, text_width: u32) -> Result<Option<Projector>> {
    if json["model_type"] != "idefics3" {
        return Ok(None);
    }
    let Config { scale_factor, vision_config: vision } = Config::deserialize(json).context(CONFIG)?;
    ensure!(
        vision.hidden_act == "gelu_pytorch_tanh",
        "only SmolVLM's projector can be converted; name a GGUF repository"
    );
    let sizes = [scale_factor, vision.hidden_size, vision.num_hidden_layers, vision.patch_size, vision.image_size];
    ensure!(sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)), "{CONFIG} gives the projector an impossible size");
    Ok(Some(Projector {
        layers: vision.num_hidden_layers,
        width: vision.hidden_size,
        ffn: vision.intermediate_size,
        heads: vision.num_attention_heads,
        epsilon: vision.layer_norm_eps,
        patch: vision.patch_size,
        tile: vision.image_size,
        longest_edge: vision.size.longest_edge,
        shuffle: scale_factor,
        text_width,
    }))
}
