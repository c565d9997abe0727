use std::sync::Barrier;

use half::f16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::problem::{Problem, View};
use super::*;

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
            k: view(self.k.as_ptr(), key_len, kv_heads, cells),
            v: view(self.v.as_ptr(), value_len, kv_heads, cells),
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
