//! The model and context that one seed runs on.

use std::num::NonZeroU32;

use llama_cpp_2::context::params::{KvCacheType, LlamaContextParams, LlamaPoolingType};
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_AUTO, LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging_models::{Family, Shape, Spec, Weights};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::pick;

/// Cells for each sequence: three blocks, which a script can fill.
const CELLS: u32 = 768;

/// Every family. The order is fixed, because [`Setup::round`] gives seeds their families by it.
pub const FAMILIES: [Family; 10] = {
    use Family::*;
    [Llama, Qwen2, Qwen3, Exaone4, Gemma3, Qwen3Moe, Lfm2, DeepSeek2, Mamba2, Bert]
};

/// A model and the parameters of its context.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The model. Its seed is the script's too.
    pub spec: Spec,
    /// How many tokens a recurrent state can be rewound by: `n_rs_seq`.
    pub snapshots: u32,
    pub(crate) device: Option<usize>,
    pub(crate) mmap: bool,
    pub(crate) flash_attention: bool,
    pub(crate) kv_types: [KvCacheType; 2],
    pub(crate) sequences: i32,
    pub(crate) unified: bool,
    pub(crate) swa_full: bool,
    pub(crate) ubatch: u32,
    pub(crate) threads: i32,
}

impl Setup {
    /// The eight families that have a KV cache go round, so that a short run meets them all.
    pub fn round(seed: u64) -> Self {
        Self::new(FAMILIES[seed as usize % 8], seed)
    }

    /// Weight types go round, and the rest is drawn from the seed.
    pub fn new(family: Family, seed: u64) -> Self {
        use KvCacheType::{F16, Q4_0, Q8_0};
        let rng = &mut SmallRng::seed_from_u64(seed);
        let weights = [Weights::F16, Weights::Q4_0, Weights::BF16, Weights::Q4_K_M, Weights::Q8_0][seed as usize % 5];
        // One KV head makes quantised blocks that share pages, and a vocabulary of 515 makes matrices that end inside one.
        let (kv_heads, vocabulary) = (pick(rng, &[1, 2, 4]), pick(rng, &[512, 515]));
        let shape = Shape { layers: pick(rng, &[2, 3]), ffn: 256, kv_heads, vocabulary, ..Shape::TINY };
        let spec = Spec { family, shape, weights, tied: rng.random(), splits: pick(rng, &[1, 1, 3]), seed };

        let flash_attention = rng.random_bool(0.6);
        let [k, v] = [(); 2].map(|()| pick(rng, &[F16, F16, Q8_0, Q4_0]));
        // llama.cpp quantises V only under flash attention, and a latent cache has one type.
        let kv_types = match (family, flash_attention) {
            (Family::DeepSeek2, true) => [k, k],
            (Family::DeepSeek2, false) => [F16, F16],
            (_, true) => [k, v],
            (_, false) => [k, F16],
        };
        Self {
            spec,
            snapshots: 0,
            device: None,
            mmap: rng.random(),
            flash_attention,
            kv_types,
            // Stock aborts as it makes a pooling context whose sequences do not divide its micro-batch.
            sequences: pick(rng, if family == Family::Bert { &[1, 2, 4, 4] } else { &[1, 2, 3, 3] }),
            unified: rng.random(),
            swa_full: rng.random_bool(0.25),
            ubatch: pick(rng, &[48, 128, 512]),
            threads: pick(rng, &[1, 1, 1, 2]),
        }
    }

    /// The same with rollback snapshots, which the script then rewinds to.
    #[must_use]
    pub fn with_snapshots(self, snapshots: u32) -> Self {
        Self { snapshots, ..self }
    }

    /// The same with flash attention and an F16 cache.
    #[must_use]
    pub fn with_f16_rows(self) -> Self {
        Self { flash_attention: true, kv_types: [KvCacheType::F16; 2], ..self }
    }

    /// The same on the ggml device with this index.
    #[must_use]
    pub fn with_device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    pub(crate) fn is_encoder(&self) -> bool {
        self.spec.family == Family::Bert
    }

    pub(crate) fn model_params(&self) -> LlamaModelParams {
        LlamaModelParams::default()
            .with_use_mmap(self.mmap)
            .with_devices(self.device.as_slice())
            .expect("the device exists")
    }

    pub(crate) fn context_params(&self) -> LlamaContextParams {
        let flash_attention = match (self.flash_attention, self.kv_types[1]) {
            (true, KvCacheType::F16) => LLAMA_FLASH_ATTN_TYPE_AUTO,
            (true, _) => LLAMA_FLASH_ATTN_TYPE_ENABLED,
            (false, _) => LLAMA_FLASH_ATTN_TYPE_DISABLED,
        };
        let params = LlamaContextParams::default()
            .with_n_ctx(NonZeroU32::new(CELLS * self.sequences as u32))
            .with_flash_attention_policy(flash_attention)
            .with_type_k(self.kv_types[0])
            .with_type_v(self.kv_types[1])
            .with_n_seq_max(self.sequences as u32)
            .with_kv_unified(self.unified)
            .with_swa_full(self.swa_full)
            .with_n_ubatch(self.ubatch)
            .with_n_threads(self.threads)
            .with_n_threads_batch(self.threads)
            .with_n_rs_seq(self.snapshots);
        if self.is_encoder() { params.with_embeddings(true).with_pooling_type(LlamaPoolingType::Mean) } else { params }
    }
}
