//! Fills a blueprint with seeded values and writes it out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::architecture::{Blueprint, Parameter};
use crate::vocabulary::LEAST_TOKENS;
use crate::{GgufWriter, Metadata, Projector, Shape, Spec, TensorInfo, TensorType};

/// A tensor of more values than this is assembled from runs that are drawn out of an encoded pool. Drawing and
/// quantising every value would take minutes for a billion of them.
const DRAWN_IN_FULL: usize = 1 << 19;
const RUN: usize = 256;
const RUNS_IN_POOL: usize = 512;

const LORA_RANK: usize = 8;

impl Spec {
    /// Generates the model in `folder`, unless it is there already, and returns the path to load.
    pub fn write(&self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let Blueprint { metadata, parameters, .. } = self.blueprint()?;
        let (count, splits) = (parameters.len(), usize::from(self.splits));
        ensure!((1..=count).contains(&splits), "{count} tensors cannot be split into {splits} files");

        let stem = prepare(folder.as_ref())?.join(self.name());
        let path = |split: usize| match splits {
            1 => with_suffix(&stem, ".gguf"),
            _ => with_suffix(&stem, &format!("-{:05}-of-{splits:05}.gguf", split + 1)),
        };
        if (0..splits).all(|split| path(split).exists()) {
            return Ok(path(0));
        }
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let mut metadata = Some(metadata);
        for split in 0..splits {
            let mut metadata = metadata.take().unwrap_or_default();
            if splits > 1 {
                metadata.set("split.no", split as u16).set("split.count", self.splits);
                metadata.set("split.tensors.count", count as i32);
            }
            let share = &parameters[split * count / splits..(split + 1) * count / splits];
            write_file(&path(split), &metadata, share, &mut rng)?;
        }
        Ok(path(0))
    }

    /// Generates a LoRA adapter for the model's attention, FFN and state-space matrices, unless `folder` has it.
    pub fn write_lora(&self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let mut parameters = Vec::new();
        for Parameter { info: TensorInfo { name, dims, .. }, .. } in self.blueprint()?.parameters {
            let adapted = ["attn_q", "attn_v", "attn_output", "ffn_down", "ssm_in", "ssm_out"];
            if adapted.iter().any(|matrix| name.ends_with(&format!("{matrix}.weight"))) {
                for (half, dims) in [("a", [dims[0], LORA_RANK]), ("b", [LORA_RANK, dims[1]])] {
                    let info = TensorInfo::new(format!("{name}.lora_{half}"), &dims, TensorType::F16);
                    parameters.push(Parameter { info, mean: 0.0, deviation: 0.5 / (dims[0] as f32).sqrt() });
                }
            }
        }
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", self.family.architecture()).set("general.type", "adapter");
        metadata.set("adapter.type", "lora").set("adapter.lora.alpha", LORA_RANK as f32);

        let path = prepare(folder.as_ref())?.join(format!("{}-lora.gguf", self.name()));
        if !path.exists() {
            write_file(&path, &metadata, &parameters, &mut SmallRng::seed_from_u64(!self.seed))?;
        }
        Ok(path)
    }

    /// Generates a projector of 10 MB that turns a picture into 16 tokens for the model, unless `folder` has it. It is of
    /// Gemma 3's kind, which differs from SmolVLM's in its last step and needs no tokens of its own.
    pub fn write_projector(&self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let projector = Projector {
            layers: 6,
            width: 256,
            ffn: 1024,
            heads: 4,
            epsilon: 1e-6,
            patch: 16,
            tile: 128,
            longest_edge: 128,
            shuffle: 2,
            text_width: self.shape.width as u32,
        };
        let parameter = |info: TensorInfo| match &info.dims[..] {
            [_] => Parameter { mean: f32::from(info.name.ends_with("weight")), deviation: 0.1, info },
            dims => {
                Parameter { mean: 0.0, deviation: (dims[dims.len() - 1] as f32 / info.values() as f32).sqrt(), info }
            }
        };
        let path = prepare(folder.as_ref())?.join(format!("{}-mmproj.gguf", self.name()));
        if !path.exists() {
            let encoder =
                projector.tensors().into_iter().map(|(info, _)| info).filter(|info| info.name.starts_with("v."));
            let norm = TensorInfo::new("mm.soft_emb_norm.weight", &[256], TensorType::F32);
            let matrix = TensorInfo::new("mm.input_projection.weight", &[self.shape.width, 256], TensorType::F16);
            let parameters: Vec<_> = encoder.chain([norm, matrix]).map(parameter).collect();
            let mut metadata = projector.metadata();
            metadata.set("clip.projector_type", "gemma3");
            write_file(&path, &metadata, &parameters, &mut SmallRng::seed_from_u64(self.seed))?;
        }
        Ok(path)
    }

    /// Bytes of weights in the model's files.
    pub fn weight_bytes(&self) -> Result<u64> {
        Ok(self.blueprint()?.parameters.iter().map(|parameter| parameter.info.bytes() as u64).sum())
    }

    fn blueprint(&self) -> Result<Blueprint> {
        let Shape { layers, heads, kv_heads, vocabulary, experts, experts_used, .. } = self.shape;
        ensure!(layers > 0, "a model needs a layer");
        ensure!(vocabulary >= LEAST_TOKENS, "a vocabulary needs {LEAST_TOKENS} tokens, not {vocabulary}");
        ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads evenly");
        ensure!((1..=experts).contains(&experts_used), "a token cannot use {experts_used} of {experts} experts");
        Ok(Blueprint::new(*self))
    }
}

fn prepare(folder: &Path) -> Result<&Path> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

fn with_suffix(stem: &Path, suffix: &str) -> PathBuf {
    let mut path = stem.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn write_file(path: &Path, metadata: &Metadata, parameters: &[Parameter], rng: &mut SmallRng) -> Result<()> {
    let tensors: Vec<_> = parameters.iter().map(|parameter| parameter.info.clone()).collect();
    let mut writer = GgufWriter::create(path, metadata, &tensors)?;
    for parameter in parameters {
        let (ty, count) = (parameter.info.ty, parameter.info.values());
        if count <= DRAWN_IN_FULL {
            writer.write_values(&draw(parameter, count, rng))?;
            continue;
        }
        let pool = ty.encode(&draw(parameter, RUN * RUNS_IN_POOL, rng))?;
        let runs: Vec<_> = pool.chunks(ty.bytes_for(RUN)).collect();
        for start in (0..count).step_by(RUN) {
            let run = runs[rng.random_range(0..runs.len())];
            writer.write_encoded(&run[..run.len().min(ty.bytes_for(count - start))])?;
        }
    }
    writer.finish()
}

/// Values that are close to normally distributed: each is the sum of four uniform ones.
fn draw(parameter: &Parameter, count: usize, rng: &mut SmallRng) -> Vec<f32> {
    let scale = parameter.deviation * 3_f32.sqrt() / 65536.0;
    let mut sum = || {
        let bits: u64 = rng.random();
        (0..4).map(|part| i32::from((bits >> (16 * part)) as i16)).sum::<i32>()
    };
    (0..count).map(|_| parameter.mean + scale * sum() as f32).collect()
}
