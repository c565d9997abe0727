//! Every llama-cpp-2 call and every model family gives stock's results, whenever and however much is evicted.

mod calls;
mod couplings;
mod damaged;
mod foreign;
mod generated;
#[cfg(target_os = "linux")]
mod kernel;
mod lifetimes;
mod loading;
mod memory;
mod models;
mod open_file;
mod property;
mod retries;
mod sequences;
mod state;
mod threads;

use llama_paging::context::params::{KvCacheType, LlamaContextParams};
use llama_paging_tests::{Family, Shape, Spec, flash_params};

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
    const ROWS: Self = Self::Rows(KvCacheType::F16);
    const TRANSPOSED: Self = Self::Transposed(KvCacheType::F16);
    const QUANTISED: Self = Self::Rows(KvCacheType::Q8_0);
    const F16: [Self; 2] = [Self::ROWS, Self::TRANSPOSED];
    const ALL: [Self; 5] = [
        Self::ROWS,
        Self::TRANSPOSED,
        Self::QUANTISED,
        Self::Rows(KvCacheType::Q4_0),
        Self::Transposed(KvCacheType::Q8_0),
    ];

    fn params(self, cells: u32) -> LlamaContextParams {
        match self {
            Self::Rows(ty) => flash_params(cells, true).with_type_k(ty).with_type_v(ty),
            Self::Transposed(ty) => flash_params(cells, false).with_type_k(ty),
        }
    }
}
