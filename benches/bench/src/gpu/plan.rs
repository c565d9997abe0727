//! From the command line to a list of models, contexts and parts.

use anyhow::Result;
use clap::ValueEnum;
use llama_paging_models::{Family, Spec};

use crate::args::{Common, GpuPart, Shape, Weights};
use crate::report::Progress;
use crate::workload::Workload;

const CONTEXTS: [u32; 2] = [8192, 32768];
const WEIGHTS: [Weights; 2] = [Weights::F16, Weights::Q4KM];

/// These models only have their logits checked.
const OTHER_FAMILIES: [(Family, &str); 2] =
    [(Family::Gemma3, "A sliding window"), (Family::Qwen3Moe, "A mixture of experts")];

/// Their tensors span several of a driver's pages, and they still take only a moment to generate.
const OTHER_SHAPE: llama_paging_models::Shape = llama_paging_models::Shape {
    layers: 6,
    width: 1024,
    ffn: 3072,
    heads: 16,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 4096,
    window: 512,
    experts: 16,
    experts_used: 4,
    ..llama_paging_models::Shape::TINY
};

/// This context is long enough for the cache of a sliding window to wrap round.
const OTHER_CONTEXT: u32 = 2048;

/// One model at one context.
pub(super) struct Job {
    /// The command line, narrowed to one type of weights and one context.
    pub common: Common,
    pub other_family: Option<(Family, &'static str)>,
    /// Whether no other job has this model at a shorter context.
    pub is_shortest: bool,
    pub parts: Vec<GpuPart>,
}

impl Job {
    pub fn workload(&self, progress: &Progress) -> Result<Workload> {
        let Some((family, name)) = self.other_family else {
            return Workload::new(&self.common, CONTEXTS[0], progress);
        };
        let spec = Spec::tiny(family);
        let spec = if self.common.shape == Shape::Tiny { spec } else { spec.with_shape(OTHER_SHAPE) };
        let context = self.common.context.map_or(OTHER_CONTEXT, |context| context.min(OTHER_CONTEXT));
        Workload::generated(&self.common, spec, name, context, progress)
    }

    /// The target for a return from host RAM is a time, so it holds for one size only.
    pub fn has_ram_target(&self) -> bool {
        let Common { model, shape, weights, context, .. } = &self.common;
        model.is_none() && (*shape, *weights, *context) == (Shape::Qwen3, Some(Weights::F16), Some(CONTEXTS[1]))
    }
}

pub(super) fn jobs(common: &Common, parts: &[GpuPart]) -> Vec<Job> {
    let chosen = |part: &GpuPart| parts.is_empty() || parts.contains(part);
    let contexts = common.context.map_or(CONTEXTS.to_vec(), |context| vec![context]);
    let one_type = common.weights.or(common.model.as_ref().map(|_| Weights::default()));
    let mut jobs = Vec::new();
    for weights in one_type.map_or(WEIGHTS.to_vec(), |weights| vec![weights]) {
        let narrowed = |context| Common { weights: Some(weights), context: Some(context), ..common.clone() };
        for &context in &contexts {
            // Every return is compared with stock, so the other kinds of eviction need only the shortest context.
            let is_shortest = context == contexts[0];
            let fits = |part: &GpuPart| *part != GpuPart::Logits || is_shortest;
            let parts = GpuPart::value_variants().iter().copied().filter(chosen).filter(fits).collect();
            jobs.push(Job { common: narrowed(context), other_family: None, is_shortest, parts });
        }
        if chosen(&GpuPart::Logits) && common.model.is_none() {
            jobs.extend(OTHER_FAMILIES.map(|family| Job {
                common: narrowed(contexts[0]),
                other_family: Some(family),
                is_shortest: true,
                parts: vec![GpuPart::Logits],
            }));
        }
    }
    jobs.retain(|job| !job.parts.is_empty());
    jobs
}
