//! Every llama-cpp-2 call and every model family gives stock's results, whenever and however much is evicted.

mod calls;
mod foreign;
mod generated;
mod lifetimes;
mod memory;
mod models;
mod property;
mod retries;
mod sequences;
mod state;
mod threads;

use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging_tests::{Family, Shape, Spec, context_params};

/// Two layers: the least that has an early and a late one, and both kinds in a hybrid.
fn small(family: Family) -> Spec {
    Spec::tiny(family).with_shape(Shape { layers: 2, ffn: 256, ..Shape::TINY })
}

/// A layout of the KV cache in memory.
#[derive(Clone, Copy, Debug)]
enum Layout {
    /// With flash attention, a token is one row of K and one of V.
    Rows(KvCacheType),
    /// Without it, V is transposed and always F16.
    Transposed(KvCacheType),
}

impl Layout {
    const ALL: [Self; 5] = [
        Self::Rows(KvCacheType::F16),
        Self::Transposed(KvCacheType::F16),
        Self::Rows(KvCacheType::Q8_0),
        Self::Rows(KvCacheType::Q4_0),
        Self::Transposed(KvCacheType::Q8_0),
    ];
    const F16: [Self; 2] = [Self::ALL[0], Self::ALL[1]];

    fn params(self, cells: u32) -> LlamaContextParams {
        let (policy, k, v) = match self {
            Self::Rows(ty) => (LLAMA_FLASH_ATTN_TYPE_ENABLED, ty, ty),
            Self::Transposed(ty) => (LLAMA_FLASH_ATTN_TYPE_DISABLED, ty, KvCacheType::F16),
        };
        context_params(cells).with_flash_attention_policy(policy).with_type_k(k).with_type_v(v)
    }
}
