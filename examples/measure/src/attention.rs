//! Attention alone, in Qwen3-0.6B's shape: the block kernel beside both of ggml's ways.

use std::ptr::null_mut;

use anyhow::{Result, ensure};
use llama_cpp_sys_2::*;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::{Pager, PagerConfig};

use crate::median_seconds;

const CELLS: i64 = 8192;
const HEADS: i64 = 16;
const KV_HEADS: i64 = 8;
const HEAD: i64 = 128;

pub fn run() -> Result<()> {
    let _backend = LlamaBackend::init()?;
    let threads = std::thread::available_parallelism()?.get().try_into()?;
    println!("One layer, {CELLS} cells, {threads} threads, in ms\n");
    println!("| queries | ggml, flash | ggml, flash off | block kernel |\n|---|---|---|---|");
    for queries in [1, 2, 4, 8, 16, 32, 64, 512] {
        // Short runs go over several layers, so that keys and values come from memory as they do in a model.
        let (layers, rounds) = if queries <= 8 { (4, 9) } else { (1, 3) };
        let time = |graph: &Graph| median_seconds(rounds, || graph.compute(threads)).map(|s| s * 1e3 / layers as f64);
        let plain = time(&Graph::new(queries, layers, false))?;
        let flash = Graph::new(queries, layers, true);
        let stock = time(&flash)?;
        let _pager = Pager::new(PagerConfig::new(std::env::temp_dir()).with_block_attention(true))?;
        println!("| {queries} | {stock:.1} | {plain:.1} | {:.1} |", time(&flash)?);
    }
    Ok(())
}

/// The nodes that llama.cpp builds for attention, over tensors in its layout.
struct Graph {
    context: *mut ggml_context,
    graph: *mut ggml_cgraph,
}

impl Graph {
    fn new(queries: i64, layers: usize, flash: bool) -> Self {
        let layer_bytes = CELLS * (4 * KV_HEADS * HEAD + 8 * HEADS * queries) + (32 << 20);
        let params =
            ggml_init_params { mem_size: layers * layer_bytes as usize, mem_buffer: null_mut(), no_alloc: false };
        let scale = (HEAD as f32).sqrt().recip();
        // SAFETY: the context has room for every tensor, and the shapes are those that each operation asks for.
        unsafe {
            let context = ggml_init(params);
            let graph = ggml_new_graph(context);
            let tensor = |kind, [a, b, c]: [i64; 3], value: &dyn Fn(i64) -> f32| {
                let tensor = ggml_new_tensor_3d(context, kind, a, b, c);
                let values: Vec<f32> = (0..a * b * c).map(value).collect();
                ggml_quantize_chunk(kind, values.as_ptr(), (*tensor).data, 0, b * c, a, null_mut());
                tensor
            };
            let noise = |index: i64| (index * 7919 % 2003) as f32 / 1000.0 - 1.0;
            let by_head =
                |kind, heads, tokens| ggml_permute(context, tensor(kind, [HEAD, heads, tokens], &noise), 0, 2, 1, 3);
            let causal =
                |index: i64| if index % CELLS + queries > CELLS + index / CELLS { f32::NEG_INFINITY } else { 0.0 };
            let mask = tensor(if flash { GGML_TYPE_F16 } else { GGML_TYPE_F32 }, [CELLS, queries, 1], &causal);
            for _ in 0..layers {
                let (q, k) = (by_head(GGML_TYPE_F32, HEADS, queries), by_head(GGML_TYPE_F16, KV_HEADS, CELLS));
                let out = if flash {
                    ggml_flash_attn_ext(context, q, k, by_head(GGML_TYPE_F16, KV_HEADS, CELLS), mask, scale, 0.0, 0.0)
                } else {
                    let weights = ggml_soft_max_ext(context, ggml_mul_mat(context, k, q), mask, scale, 0.0);
                    ggml_mul_mat(context, tensor(GGML_TYPE_F16, [CELLS, HEAD, KV_HEADS], &noise), weights)
                };
                ggml_build_forward_expand(graph, out);
            }
            Self { context, graph }
        }
    }

    fn compute(&self, threads: i32) -> Result<()> {
        // SAFETY: the graph is whole, and the work buffer has the planned size and outlives the call.
        let status = unsafe {
            let mut plan = ggml_graph_plan(self.graph, threads, null_mut());
            let mut work = Vec::<u8>::with_capacity(plan.work_size);
            plan.work_data = work.as_mut_ptr();
            ggml_graph_compute(self.graph, &raw mut plan)
        };
        ensure!(status == GGML_STATUS_SUCCESS, "ggml failed with status {status}");
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the context is this graph's own.
        unsafe { ggml_free(self.context) };
    }
}
