//! The model and context that one seed runs on.

use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_AUTO, LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging::model::params::LlamaModelParams;
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::pick;

/// Cells for each sequence: three blocks, which a script can fill.
const CELLS: u32 = 768;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub spec: Spec,
    pub mmap: bool,
    pub flash_attention: bool,
    pub kv_types: [KvCacheType; 2],
    pub sequences: i32,
    pub unified: bool,
    pub swa_full: bool,
    pub ubatch: u32,
    pub threads: i32,
}

impl Setup {
    /// Families and weight types go round, so that a short run meets them all.
    pub fn new(seed: u64) -> Self {
        use KvCacheType::{F16, Q4_0, Q8_0};
        let rng = &mut SmallRng::seed_from_u64(seed);
        let family = Family::DECODERS[seed as usize % Family::DECODERS.len()];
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
            mmap: rng.random(),
            flash_attention,
            kv_types,
            sequences: pick(rng, &[1, 2, 3, 3]),
            unified: rng.random(),
            swa_full: rng.random_bool(0.25),
            ubatch: pick(rng, &[48, 128, 512]),
            threads: pick(rng, &[1, 1, 1, 2]),
        }
    }

    /// Once a micro-batch has moved a sliding window on, its batch cannot be taken back and retried. So such models
    /// get batches that llama.cpp does not split.
    pub fn slides(&self) -> bool {
        self.spec.family == Family::Gemma3
    }

    pub fn model_params(&self) -> LlamaModelParams {
        LlamaModelParams::default().with_use_mmap(self.mmap)
    }

    pub fn context_params(&self) -> LlamaContextParams {
        let flash_attention = match (self.flash_attention, self.kv_types[1]) {
            (true, KvCacheType::F16) => LLAMA_FLASH_ATTN_TYPE_AUTO,
            (true, _) => LLAMA_FLASH_ATTN_TYPE_ENABLED,
            (false, _) => LLAMA_FLASH_ATTN_TYPE_DISABLED,
        };
        context_params(CELLS * self.sequences as u32)
            .with_flash_attention_policy(flash_attention)
            .with_type_k(self.kv_types[0])
            .with_type_v(self.kv_types[1])
            .with_n_seq_max(self.sequences as u32)
            .with_kv_unified(self.unified)
            .with_swa_full(self.swa_full)
            .with_n_ubatch(self.ubatch)
            .with_n_threads(self.threads)
            .with_n_threads_batch(self.threads)
    }
}
