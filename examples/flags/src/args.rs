//! The flags that say where a model runs, and how much of the device it may take.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ValueEnum, ValueHint};
use llama_paging::PagerConfig;
use serde::{Deserialize, Serialize};

use crate::size::Size;

/// llama.cpp takes any count above the model's own to mean every layer.
pub(crate) const ALL_LAYERS: u32 = i32::MAX as u32;

// A doc comment here would become the description of every command that takes these flags.
#[allow(missing_docs)]
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
pub struct DeviceArgs {
    /// Where the model runs [default: cpu, or the GPU that --backend or -ngl implies]
    #[arg(long, value_enum)]
    pub device: Option<Kind>,
    /// How many layers go on the device; also spelt -ngl [default: all]
    #[arg(long, alias = "n-gpu-layers", value_name = "N", allow_negative_numbers = true, value_parser = layers)]
    pub gpu_layers: Option<u32>,
    /// Load one of llama.cpp's back ends, such as libggml-cuda.so, and use its device
    #[arg(long, value_name = "PLUGIN", value_hint = ValueHint::FilePath)]
    pub backend: Option<PathBuf>,
    /// The most device memory to use, such as 512M, 1.5GiB, or 40% of the model's size
    #[arg(long, value_name = "SIZE")]
    pub device_budget: Option<Size>,
    /// Let a GPU that shares the system's RAM compute on the pager's own pages; Metal is paged only with this
    #[arg(long)]
    pub unified_memory: bool,
}

/// A kind of device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The processor
    #[default]
    Cpu,
    /// This project's OpenCL device
    Opencl,
    /// llama.cpp's CUDA back end
    Cuda,
    /// llama.cpp's Vulkan back end
    Vulkan,
    /// llama.cpp's Metal back end
    Metal,
    /// Whichever of llama.cpp's GPU back ends the plug-in or the build has.
    #[value(skip)]
    Gpu,
}

impl Kind {
    /// Whether the kernels are those of one of llama.cpp's own GPU back ends.
    pub fn is_llama_gpu(self) -> bool {
        !matches!(self, Self::Cpu | Self::Opencl)
    }
}

impl DeviceArgs {
    /// The kind of device that the flags name or imply.
    pub fn kind(&self) -> Kind {
        let wants_gpu = self.backend.is_some() || self.offloads();
        self.device.unwrap_or(if wants_gpu { Kind::Gpu } else { Kind::Cpu })
    }

    /// Refuses a flag that the device would ignore.
    pub fn check(&self) -> Result<()> {
        let kind = self.kind();
        ensure!(
            kind.is_llama_gpu() || self.backend.is_none(),
            "--backend does not go with --device cpu or opencl; leave out --device to use the plug-in"
        );
        ensure!(
            kind != Kind::Cpu || !self.offloads(),
            "-ngl puts layers on a GPU, so it does not go with --device cpu"
        );
        ensure!(
            kind != Kind::Cpu || self.device_budget.is_none(),
            "--device-budget bounds the memory of a GPU, and the model is on the CPU; name one with --device"
        );
        ensure!(
            kind.is_llama_gpu() || !self.unified_memory,
            "--unified-memory is for llama.cpp's GPU back ends; name one with --device or --backend"
        );
        ensure!(
            kind != Kind::Metal || self.unified_memory || self.device_budget.is_none(),
            "Metal's memory is paged only with --unified-memory, which --device-budget therefore needs"
        );
        Ok(())
    }

    /// Adds the settings for the device to a pager's. A budget in percent is a share of `model_bytes`.
    pub fn pager_config(&self, config: PagerConfig, model_bytes: u64) -> PagerConfig {
        let config = config.with_unified_memory(self.unified_memory);
        match self.device_budget {
            Some(budget) => config.with_device_budget(budget.of(model_bytes)),
            None => config,
        }
    }

    pub(crate) fn offloads(&self) -> bool {
        self.gpu_layers.is_some_and(|layers| layers > 0)
    }
}

impl From<Kind> for DeviceArgs {
    fn from(kind: Kind) -> Self {
        Self { device: Some(kind), ..Self::default() }
    }
}

/// Spells out llama.cpp's `-ngl`, which clap would read as three short flags. Other arguments pass unchanged.
pub fn long_flag(argument: OsString) -> OsString {
    match argument.to_str().and_then(|text| text.strip_prefix("-ngl")) {
        Some(rest) if rest.is_empty() || rest.starts_with('=') => format!("--gpu-layers{rest}").into(),
        _ => argument,
    }
}

/// As in llama.cpp, a negative count means every layer.
fn layers(text: &str) -> Result<u32, &'static str> {
    match text.parse::<i64>() {
        Ok(count) => Ok(u32::try_from(count).map_or(ALL_LAYERS, |count| count.min(ALL_LAYERS))),
        Err(_) if text.eq_ignore_ascii_case("all") => Ok(ALL_LAYERS),
        Err(_) => Err("expected a number of layers, or all"),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn parse(line: &str) -> Result<DeviceArgs> {
        let words = line.split_whitespace().map(OsString::from).map(long_flag);
        let command = DeviceArgs::augment_args(Command::new("test").no_binary_name(true));
        let args = DeviceArgs::from_arg_matches(&command.try_get_matches_from(words)?)?;
        args.check().map(|()| args)
    }

    #[test]
    fn a_plug_in_or_layers_imply_a_gpu() {
        let kinds = [
            ("", Kind::Cpu),
            ("-ngl 0", Kind::Cpu),
            ("-ngl 1", Kind::Gpu),
            ("--backend a.so -ngl 0", Kind::Gpu),
            ("--device opencl -ngl 3", Kind::Opencl),
        ];
        for (line, kind) in kinds {
            assert_eq!(parse(line).unwrap().kind(), kind, "{line}");
        }
        for line in [
            "--device cpu -ngl 1",
            "--device opencl --backend a.so",
            "--device gpu",
            "-ngl some",
            "--device metal --device-budget 2G",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }

    #[test]
    fn layers_are_counted_as_in_llama_cpp() {
        for (line, count) in [("-ngl 7", 7), ("-ngl=0", 0), ("-ngl -1", ALL_LAYERS), ("--n-gpu-layers all", ALL_LAYERS)]
        {
            assert_eq!(parse(line).unwrap().gpu_layers, Some(count), "{line}");
        }
    }
}
