use std::sync::Barrier;
use std::sync::atomic::AtomicBool;

use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::problem::{Problem, View};
use super::tile::{Cache, Element};
use super::*;
use crate::codec::{self, BLOCK_TOKENS, BlockShape, Format, QuantLayout, Role};

#[derive(Clone, Copy, Debug)]
enum Mask {
    None,
    Causal,
    /// Biases and scattered holes, with whole tiles hidden, and a first query that sees nothing.
    Ragged,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    key_len: usize,
    value_len: usize,
    queries: usize,
    cells: usize,
    kv_heads: usize,
    group: usize,
    streams: usize,
    mask: Mask,
    softcap: f32,
    sinks: bool,
    scale: f32,
}

/// Tensors as llama.cpp lays them out: `[stream][token][head][element]`.
struct Inputs {
    case: Case,
    q: Vec<f32>,
    k: Vec<f16>,
    v: Vec<f16>,
    mask: Vec<f16>,
    sinks: Vec<f32>,
}

impl Inputs {
    fn new(case: Case, rng: &mut SmallRng) -> Self {
        let Case { key_len, value_len, queries, cells, kv_heads, group, streams, .. } = case;
        let mask = (0..streams * queries * cells).map(|index| {
            let (query, cell) = (index / cells % queries, index % cells);
            f16::from_f32(match case.mask {
                Mask::Causal if cell + queries > cells + query => f32::NEG_INFINITY,
                Mask::Ragged if (query == 0 && queries > 1) || cell / 40 % 3 == 1 || rng.random() => f32::NEG_INFINITY,
                Mask::Ragged => rng.random_range(-2.0..2.0),
                _ => 0.0,
            })
        });
        let mask = mask.collect();
        let mut floats = |len: usize| (0..len).map(|_| rng.random_range(-2.0..2.0)).collect::<Vec<f32>>();
        let (q, sinks) = (floats(streams * queries * kv_heads * group * key_len), floats(kv_heads * group));
        let [k, v] = [key_len, value_len]
            .map(|len| floats(streams * cells * kv_heads * len).into_iter().map(f16::from_f32).collect());
        Self { case, q, k, v, mask, sinks }
    }

    /// The definition, in `f64`.
    fn naive(&self) -> Vec<f64> {
        let Case { key_len, value_len, queries, cells, kv_heads, group, softcap, scale, .. } = self.case;
        let mut out = Vec::new();
        for (index, q) in self.q.chunks(key_len).enumerate() {
            let (query, head) = (index / (kv_heads * group), index % (kv_heads * group));
            let slot = |cell: usize| (query / queries * cells + cell) * kv_heads + head / group;
            let score = |cell: usize| {
                let key = &self.k[slot(cell) * key_len..];
                let dot = f64::from(scale) * q.iter().zip(key).map(|(q, k)| f64::from(*q) * k.to_f64()).sum::<f64>();
                let capped = if softcap == 0.0 { dot } else { f64::from(softcap) * (dot / f64::from(softcap)).tanh() };
                capped + self.mask[query * cells + cell].to_f64()
            };
            let weights: Vec<f64> = (0..cells).map(|cell| score(cell).exp()).collect();
            let sink = if self.case.sinks { f64::from(self.sinks[head]).exp() } else { 0.0 };
            let total = (weights.iter().sum::<f64>() + sink).max(f64::MIN_POSITIVE);
            out.extend((0..value_len).map(|element| {
                (0..cells).map(|cell| weights[cell] * self.v[slot(cell) * value_len + element].to_f64()).sum::<f64>()
                    / total
            }));
        }
        out
    }

    fn run(&self, backend: Backend, count: usize) -> Vec<f32> {
        fn view<T>(data: *const T, len: usize, heads: usize, tokens: usize) -> View {
            let strides = [heads * len, len, tokens * heads * len].map(|stride| stride * size_of::<T>());
            View { data: data.cast_mut().cast(), strides }
        }
        struct Shared(Schedule, *mut u8);
        // SAFETY: `Schedule::run` is made for threads to share these.
        unsafe impl Sync for Shared {}

        let Case { key_len, value_len, queries, cells, kv_heads, group, streams, softcap, scale, .. } = self.case;
        let mut out = vec![f32::NAN; self.q.len() / key_len * value_len];
        let schedule = Schedule::new(Problem {
            q: view(self.q.as_ptr(), key_len, kv_heads * group, queries),
            k: f16_cache(view(self.k.as_ptr(), key_len, kv_heads, cells)),
            v: f16_cache(view(self.v.as_ptr(), value_len, kv_heads, cells)),
            mask: (!matches!(self.case.mask, Mask::None)).then(|| view(self.mask.as_ptr(), cells, 1, queries)),
            sinks: self.case.sinks.then(|| view(self.sinks.as_ptr(), 1, 1, 1)),
            out: view(out.as_mut_ptr(), value_len, kv_heads * group, queries),
            key_vectors: key_len / 8,
            value_vectors: value_len / 8,
            queries,
            cells,
            kv_heads,
            group,
            streams,
            scale,
            softcap,
        });
        // The buffer is full of NaNs, starts at an odd address, and has a guard after it.
        let work_size = schedule.work_size(count);
        let mut work = vec![0xff_u8; 1 + work_size + 4096];
        let (shared, barrier) = (&Shared(schedule, work[1..].as_mut_ptr()), &Barrier::new(count));
        std::thread::scope(|scope| {
            for index in 0..count {
                scope.spawn(move || {
                    let thread = Thread { index, count, work: shared.1, work_size, barrier: &|| _ = barrier.wait() };
                    // SAFETY: the views and the buffer were sized above, and outlive the threads.
                    unsafe { shared.0.run(backend, &thread) };
                });
            }
        });
        assert!(work[1 + work_size..].iter().all(|byte| *byte == 0xff));
        out
    }
}

fn f16_cache(view: View) -> Cache {
    Cache { view, element: Element::F16, compact: None }
}

/// One head of a cache's first stream, as the kernels see it.
fn unpacked(backend: Backend, cache: Cache, cell: usize, head: usize, len: usize) -> Vec<f32> {
    struct Unpack(tile::Tile, usize);
    impl crate::simd::Task for Unpack {
        type Output = Vec<f32>;
        fn run<S: crate::simd::Simd>(self, simd: S) -> Vec<f32> {
            self.0.unpack(simd, &mut vec![[0.0; 8]; self.1]).as_flattened().to_vec()
        }
    }
    // SAFETY: the tests' caches hold the tiles that they ask for.
    backend.run(Unpack(unsafe { cache.tile(cell, head, 0, len / 8) }, problem::TILE * len / 8))
}

#[test]
fn a_compact_block_unpacks_to_what_it_decodes_to_before_rounding() {
    let (rng, backends) = (&mut SmallRng::seed_from_u64(3), Backend::all("compact tiles"));
    let cases = [Format::Q8, Format::Q4].into_iter().flat_map(|format| [(format, Role::Key), (format, Role::Value)]);
    // Heads that are less than a group, that straddle groups, and that have several.
    for ((format, role), len) in cases.flat_map(|case| [8, 40, 64, 136].map(|len| (case, len))) {
        let shape = BlockShape { role, channels: 2 * len, transposed: false };
        let values = (0..BLOCK_TOKENS * shape.channels).map(|_| f16::from_f32(rng.random_range(-3.0..3.0)));
        let mut block: Vec<_> = values.flat_map(f16::to_le_bytes).collect();
        let encoded = codec::encode(format, shape, &block).unwrap();
        codec::decode(format, shape, &encoded, &mut block).unwrap();

        // The block is the second of its tensor. Its plain place holds NaNs, and so does the first's compact one.
        let mut plain = [block.clone(), vec![0xff; block.len()]].concat();
        let (places, flags) =
            ([vec![0xff; encoded.len()], encoded.clone()].concat(), [false, true].map(AtomicBool::new));
        let compact = CompactBlocks {
            layout: QuantLayout::new(format, shape, block.len()).unwrap(),
            plain: plain.as_ptr(),
            cell_bytes: 2 * shape.channels,
            first: places.as_ptr(),
            stride: encoded.len(),
            is_compact: flags.as_ptr(),
        };
        let view = View { data: plain.as_mut_ptr(), strides: [compact.cell_bytes, 2 * len, 0] };
        let cache = Cache { compact: Some(compact), ..f16_cache(view) };
        for (backend, cell) in backends.into_iter().flat_map(|backend| [0, 96, 224].map(|cell| (backend, cell))) {
            for head in 0..2 {
                let [expected, found] =
                    [cell, BLOCK_TOKENS + cell].map(|cell| unpacked(backend, cache, cell, head, len));
                assert!(
                    expected.into_iter().eq(found.into_iter().map(|value| f16::from_f32(value).to_f32())),
                    "{format:?} {role:?} of {len}, cell {cell}, head {head}, {}",
                    backend.name()
                );
            }
        }
    }
}

#[test]
fn quantised_caches_unpack_to_what_ggml_makes_of_them() {
    use llama_cpp_sys_2 as ggml;
    const LEN: usize = 96;
    let (rng, backends) = (&mut SmallRng::seed_from_u64(4), Backend::all("quantised tiles"));
    for (element, kind) in [(Element::Q8_0, ggml::GGML_TYPE_Q8_0), (Element::Q4_0, ggml::GGML_TYPE_Q4_0)] {
        let mut values: Vec<f32> = (0..problem::TILE * 2 * LEN).map(|_| rng.random_range(-3.0..3.0)).collect();
        let (head_bytes, count) = (LEN / 32 * element.block_bytes(), values.len() as i64);
        let mut bytes = vec![0u8; problem::TILE * 2 * head_bytes];
        // SAFETY: both buffers hold `count` elements, and ggml has both conversions for these types.
        unsafe {
            let traits = &*ggml::ggml_get_type_traits(kind);
            traits.from_float_ref.unwrap()(values.as_ptr(), bytes.as_mut_ptr().cast(), count);
            traits.to_float.unwrap()(bytes.as_ptr().cast(), values.as_mut_ptr(), count);
        }
        let view = View { data: bytes.as_mut_ptr(), strides: [2 * head_bytes, head_bytes, 0] };
        let second_heads: Vec<_> = values.chunks(LEN).skip(1).step_by(2).flatten().copied().collect();
        for backend in backends {
            let found = unpacked(backend, Cache { view, element, compact: None }, 0, 1, LEN);
            assert!(found == second_heads, "{element:?} on {}", backend.name());
        }
    }
}

fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

#[test]
fn every_back_end_matches_the_definition_with_the_same_bits_on_any_number_of_threads() {
    let backends = Backend::all("attention");
    let rng = &mut SmallRng::seed_from_u64(1);
    // Queries, group and cells: both kernels, with rows that do and do not fill them, in one span and in several.
    let sizes = [(1, 1, 32), (1, 2, 800), (1, 3, 96), (5, 1, 544), (8, 2, 544), (7, 3, 64), (1, 20, 32), (45, 3, 96)];
    for (queries, group, cells) in sizes {
        for mask in [Mask::None, Mask::Causal, Mask::Ragged] {
            let case = Case {
                key_len: pick(rng, &[8, 24, 64, 80]),
                value_len: pick(rng, &[8, 24, 40, 64]),
                queries,
                cells,
                kv_heads: pick(rng, &[1, 3]),
                group,
                streams: pick(rng, &[1, 1, 2]),
                mask,
                softcap: pick(rng, &[0.0, 0.0, 5.0]),
                sinks: rng.random(),
                // The larger scale spreads the scores over more than `f32` can hold as weights.
                scale: pick(rng, &[0.125, 4.0]),
            };
            check(backends, &Inputs::new(case, rng));
        }
    }
}

#[test]
fn jobs_of_several_heads_match_the_definition() {
    let case = Case {
        key_len: 8,
        value_len: 16,
        queries: 1,
        cells: 4128,
        kv_heads: 5,
        group: 3,
        streams: 1,
        mask: Mask::Ragged,
        softcap: 0.0,
        sinks: true,
        scale: 0.5,
    };
    check(Backend::all("attention over a long context"), &Inputs::new(case, &mut SmallRng::seed_from_u64(2)));
}

fn check(backends: [Backend; 2], inputs: &Inputs) {
    let (expected, case) = (inputs.naive(), inputs.case);
    for backend in backends {
        let out = inputs.run(backend, 1);
        for (found, expected) in out.iter().zip(&expected) {
            assert!(
                (f64::from(*found) - expected).abs() < 2e-4,
                "{}: {found}, not {expected}: {case:?}",
                backend.name()
            );
        }
        assert!(out == inputs.run(backend, 3), "{}: {case:?}", backend.name());
    }
}
