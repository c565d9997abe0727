//! The models, sizes and pagers that each part compares.

use llama_paging_models::{Family, Shape, Spec};
use serde::Serialize;

use crate::args::Cost;
use crate::worker::Clear;

/// The cells of a block of KV. llama.cpp also rounds each sequence's cells up to this.
pub(super) const BLOCK_CELLS: u32 = llama_paging::codec::BLOCK_TOKENS as u32;

/// What runs beside stock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Contender {
    Stock,
    /// A pager with no budget and nothing evicted.
    Idle,
    /// A budget of twice the working set.
    Roomy,
    /// A budget of the working set less half of the weights.
    Tight,
    /// A budget of half of the weights, so that weights are read for every token.
    Streaming,
    /// No budget, and half of the working set evicted before each token.
    HalfEvicted,
    /// No budget, and everything evicted before the sequences are cleared.
    Evicted,
}

/// What is timed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// In each turn, this many decodes, each of one token for the first sequence or for every sequence.
    Decode {
        steps: u32,
        all_sequences: bool,
    },
    Clear(Clear),
}

/// One action at several sizes of something that it should not depend on, or depend on only linearly.
pub(super) struct Series {
    pub cost: Cost,
    pub title: String,
    /// The name of what grows.
    pub quantity: &'static str,
    pub action: Action,
    /// Stock comes before these.
    pub contenders: &'static [Contender],
    pub cases: Vec<Case>,
}

/// One size in a series.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub size: u32,
    pub spec: Spec,
    pub sequences: u32,
    /// The least number of cells for each sequence.
    pub cells: u32,
}

/// The series that show `cost`. With `tiny`, they are only large enough to try the benchmark itself.
pub(super) fn series(cost: Cost, tiny: bool) -> Vec<Series> {
    use Contender::*;
    let series = |title: &str, quantity, action, contenders, cases| Series {
        cost,
        title: title.to_owned(),
        quantity,
        action,
        contenders,
        cases,
    };
    let decode = |steps, all_sequences| Action::Decode { steps: if tiny { 2 } else { steps }, all_sequences };
    let sizes = |full: &[u32], small: &[u32], case: &dyn Fn(u32) -> Case| {
        if tiny { small } else { full }.iter().map(|&size| case(size)).collect::<Vec<_>>()
    };
    let plain = |size, spec| Case { size, spec, sequences: 1, cells: BLOCK_CELLS };
    let sequences_of = |spec| move |size| Case { sequences: size, ..plain(size, spec) };
    let layers = if tiny { 4 } else { 32 };

    match cost {
        Cost::Recurrent => {
            let (spec, name) = match tiny {
                true => (Spec::tiny(Family::Mamba2).with_shape(Shape { layers: 24, ..Shape::TINY }), "A tiny Mamba2"),
                false => (Spec::mamba2_130m(), "Mamba2-130M's shape"),
            };
            let (case, pagers) = (sequences_of(spec), &[Idle, Roomy, Tight]);
            let one = format!("{name}: a token for one sequence");
            let all = format!("{name}: a token for every sequence, in one batch");
            vec![
                series(&one, "sequences", decode(4, false), pagers, sizes(&[2, 8, 20], &[2, 8], &case)),
                series(&all, "sequences", decode(4, true), pagers, sizes(&[8], &[8], &case)),
            ]
        }
        Cost::Context => {
            // Stock commits its whole cache, so a million cells fit only with very short rows.
            let spec = Spec::tiny(Family::Qwen3)
                .with_shape(Shape { layers, kv_heads: 1, head_size: 16, ..NARROW })
                .with_tied(true);
            let case = |size| Case { cells: size, ..plain(size, spec) };
            let cases = sizes(&[1 << 12, 1 << 17, 1 << 20], &[1 << 12, 1 << 15], &case);
            let title = format!("{layers} narrow layers: a token in a context that is almost empty");
            vec![series(&title, "n_ctx", decode(32, false), &[Idle], cases)]
        }
        Cost::Untouched => {
            // The embeddings are untied and many, so that most tokens lack their row and need room for it.
            let shape = Shape { layers: 32, kv_heads: 1, vocabulary: 16384, ..Shape::TINY };
            let spec = Spec::tiny(Family::Qwen3).with_shape(shape);
            let cases = sizes(&[26, 256], &[2, 20], &sequences_of(spec));
            let title = "32 small layers: a token for one sequence, beside the KV of the others";
            vec![series(title, "sequences", decode(16, false), &[Idle, Roomy, Tight, Streaming], cases)]
        }
        Cost::Experts => {
            let mixture = |size, layers: u32, experts: u32| {
                let shape = Shape { layers: layers as usize, experts: experts as usize, ..NARROW };
                plain(size, Spec::tiny(Family::Qwen3Moe).with_shape(shape).with_tied(true))
            };
            let by_layers = sizes(&[32, 320], &[16, 32], &|size| mixture(size, size, 16));
            let by_experts = sizes(&[16, 160], &[32, 64], &|size| mixture(size, 32, size));
            let pagers = &[Idle, Roomy, Tight, HalfEvicted];
            vec![
                series(
                    "Narrow layers of 16 experts: a token that uses 2 in each",
                    "layers",
                    decode(4, false),
                    pagers,
                    by_layers,
                ),
                series(
                    "32 narrow layers of experts: a token that uses 2 in each",
                    "experts",
                    decode(8, false),
                    pagers,
                    by_experts,
                ),
            ]
        }
        Cost::Clear => [(Clear::All, "one call of clear_kv_cache"), (Clear::Each, "kv_cache_seq_rm on each")]
            .map(|(clear, call)| {
                let cases = sizes(&[26, 256], &[2, 20], &sequences_of(Spec::tiny(Family::Qwen3)));
                series(
                    &format!("Clearing every sequence: {call}"),
                    "sequences",
                    Action::Clear(clear),
                    &[Evicted],
                    cases,
                )
            })
            .into(),
    }
}

/// Layers of this shape compute so little that the pager's own work stands out.
const NARROW: Shape = Shape { width: 64, ffn: 128, ..Shape::TINY };
