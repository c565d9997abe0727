use llama_cpp_sys_2::*;
use rand::Rng;

use super::harness::{agrees, op};
use super::{both, is_real_gpu};
use crate::codec::BLOCK_TOKENS;
use crate::opencl::ggml::Registration;

#[derive(Clone, Copy, Debug)]
struct Case {
    head: usize,
    kv_heads: usize,
    group: usize,
    tokens: usize,
    cells: usize,
    streams: usize,
    /// How many cells back a token sees.
    window: usize,
    /// Blocks without memory.
    holes: &'static [usize],
    cap: f32,
    masked: bool,
}

const BASE: Case = Case {
    head: 64,
    kv_heads: 2,
    group: 2,
    tokens: 1,
    cells: 528,
    streams: 1,
    window: 1 << 20,
    holes: &[],
    cap: 0.0,
    masked: true,
};

fn check(device: Registration, case: Case) {
    let Case { head, kv_heads, tokens, cells, streams, .. } = case;
    // The CPU sums values in F16 for few tokens, and that error grows with the context.
    let tolerance = if cells > 1000 { 0.1 } else { 0.03 };
    agrees(device, &format!("{case:?}"), tolerance, |b| {
        // Stream 0 of the cache is left out, so that the views start at an offset.
        let (row, blocks) = (2 * head * kv_heads, cells.div_ceil(BLOCK_TOKENS));
        let stream = row * blocks * BLOCK_TOKENS;
        let holes: Vec<_> = case.holes.iter().map(|hole| hole + blocks).chain(0..blocks).collect();
        let [k, v] = [(); 2].map(|()| {
            let cache = b.cache(head * kv_heads, blocks, streams + 1, &holes);
            let [head, cells, kv_heads, streams] = [head, cells, kv_heads, streams].map(|len| len as i64);
            op!(b, ggml_view_4d(cache, head, cells, kv_heads, streams, row, 2 * head as usize, stream, stream))
        });
        let q = b.floats([head, kv_heads * case.group, tokens, streams]);
        let q = op!(b, ggml_permute(q, 0, 2, 1, 3));
        // Each stream has its own length, and some cells belong to other sequences.
        let mut bias = Vec::new();
        for last in
            (0..streams).flat_map(|stream| (0..tokens).map(move |token| cells - 3 - 50 * stream - tokens + token))
        {
            let mut sees = |cell| cell == last || (cell < last && last - cell < case.window && b.rng.random_bool(0.9));
            bias.extend((0..cells).map(|cell| if sees(cell) { 0.0 } else { f32::NEG_INFINITY }));
        }
        let mask = if case.masked {
            b.values(GGML_TYPE_F16, [cells, tokens, 1, streams], &bias)
        } else {
            std::ptr::null_mut()
        };
        op!(b, ggml_flash_attn_ext(q, k, v, mask, 4.0 / (head as f32).sqrt(), 0.0, case.cap))
    });
}

#[test]
fn decode_is_split_along_the_context() {
    for device in both() {
        check(device, BASE);
        check(device, Case { kv_heads: 1, cells: 777, ..BASE });
        check(device, Case { head: 128, cells: 272, ..BASE });
        check(device, Case { head: 256, kv_heads: 1, cells: 304, cap: 2.0, ..BASE });
    }
}

#[test]
fn prefill_is_tiled_over_ragged_queries() {
    for device in both() {
        check(device, Case { group: 3, tokens: 7, cells: 272, ..BASE });
        check(device, Case { kv_heads: 1, tokens: 5, cells: 61, masked: false, ..BASE });
        check(device, Case { group: 1, kv_heads: 1, tokens: 35, cells: 48, ..BASE });
    }
}

#[test]
fn windows_streams_and_blocks_without_memory() {
    for device in both() {
        check(device, Case { window: 100, holes: &[0], ..BASE });
        check(device, Case { tokens: 3, streams: 2, window: 40, ..BASE });
        // A block that the mask does not hide reads as zeros.
        check(device, Case { holes: &[1], ..BASE });
    }
}

#[test]
fn other_head_sizes_and_lengths() {
    for device in both() {
        check(device, Case { head: 40, cells: 70, ..BASE });
        for head in [64, 128, 256].into_iter().filter(|_| is_real_gpu()) {
            for (tokens, cells) in [(1, 4096), (8, 2304), (300, 768), (512, 2048)] {
                check(device, Case { head, kv_heads: 8, tokens, cells, ..BASE });
            }
            for (tokens, cells) in [(20, 768), (77, 768), (77, 784)] {
                check(device, Case { head, tokens, cells, streams: 2, window: 500, holes: &[1], ..BASE });
            }
            check(device, Case { head, tokens: 77, cells: 768, cap: 2.0, ..BASE });
            check(device, Case { head, cells: 768, masked: false, ..BASE });
        }
    }
}
