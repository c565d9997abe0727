//! SmolVLM's kind of projector, as llama.cpp's mtmd reads it: a SigLIP encoder, a pixel shuffle and one matrix.

use crate::{Metadata, TensorInfo, TensorType};

/// The sizes of a projector.
#[derive(Clone, Copy, Debug)]
pub struct Projector {
    /// Transformer blocks.
    pub layers: u32,
    /// The length of a patch's embedding.
    pub width: u32,
    /// The FFN's inner size.
    pub ffn: u32,
    /// Attention heads.
    pub heads: u32,
    /// The epsilon of the layer norms.
    pub epsilon: f32,
    /// The side of a patch, in pixels.
    pub patch: u32,
    /// The side of a tile, which the encoder sees at once.
    pub tile: u32,
    /// A picture is scaled until its longer side has this many pixels, and then cut into tiles.
    pub longest_edge: u32,
    /// A square of this many patches a side becomes one token.
    pub shuffle: u32,
    /// The length of the text model's embeddings.
    pub text_width: u32,
}

impl Projector {
    /// Its keys. Pixels are scaled to lie between -1 and 1.
    pub fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        metadata
            .set("general.architecture", "clip")
            .set("clip.projector_type", "idefics3")
            .set("clip.has_vision_encoder", true)
            .set("clip.use_gelu", true)
            .set("clip.vision.block_count", self.layers)
            .set("clip.vision.embedding_length", self.width)
            .set("clip.vision.feed_forward_length", self.ffn)
            .set("clip.vision.attention.head_count", self.heads)
            .set("clip.vision.attention.layer_norm_epsilon", self.epsilon)
            .set("clip.vision.patch_size", self.patch)
            .set("clip.vision.image_size", self.tile)
            .set("clip.vision.preproc_image_size", self.longest_edge)
            .set("clip.vision.projector.scale_factor", self.shuffle)
            .set("clip.vision.projection_dim", self.text_width)
            .set("clip.vision.image_mean", vec![0.5; 3])
            .set("clip.vision.image_std", vec![0.5; 3]);
        metadata
    }

    /// In the order of a forward pass, each with its name in Transformers.
    pub fn tensors(&self) -> Vec<(TensorInfo, String)> {
        let [width, ffn, patch, tile, shuffle, text_width] =
            [self.width, self.ffn, self.patch, self.tile, self.shuffle, self.text_width].map(|size| size as usize);
        let mut tensors = Vec::new();
        let mut add = |name: &str, source: &str, dims: &[usize], has_bias: bool| {
            // mtmd adds the positions to F32 values as they are.
            let ty = if dims.len() == 1 || name == "v.position_embd" { TensorType::F32 } else { TensorType::F16 };
            tensors.push((TensorInfo::new(format!("{name}.weight"), dims, ty), format!("model.{source}.weight")));
            let bias = TensorInfo::new(format!("{name}.bias"), &dims[dims.len() - 1..], TensorType::F32);
            tensors.extend(has_bias.then(|| (bias, format!("model.{source}.bias"))));
        };
        add("v.patch_embd", "vision_model.embeddings.patch_embedding", &[patch, patch, 3, width], true);
        add("v.position_embd", "vision_model.embeddings.position_embedding", &[width, (tile / patch).pow(2)], false);
        let layer: [(_, _, &[usize]); 8] = [
            ("ln1", "layer_norm1", &[width]),
            ("attn_q", "self_attn.q_proj", &[width, width]),
            ("attn_k", "self_attn.k_proj", &[width, width]),
            ("attn_v", "self_attn.v_proj", &[width, width]),
            ("attn_out", "self_attn.out_proj", &[width, width]),
            ("ln2", "layer_norm2", &[width]),
            ("ffn_up", "mlp.fc1", &[width, ffn]),
            ("ffn_down", "mlp.fc2", &[ffn, width]),
        ];
        for index in 0..self.layers {
            for (name, source, dims) in layer {
                add(
                    &format!("v.blk.{index}.{name}"),
                    &format!("vision_model.encoder.layers.{index}.{source}"),
                    dims,
                    true,
                );
            }
        }
        add("v.post_ln", "vision_model.post_layernorm", &[width], true);
        add("mm.model.fc", "connector.modality_projection.proj", &[width * shuffle * shuffle, text_width], false);
        tensors
    }
}
