//! From the command line to a list of jobs.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::args::{Attention, Codec, Device, DeviceArgs, Method, Pages, Returns, Switch};
use crate::worker::Loading;

/// One measurement, in worker processes of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    Resident(Attention),
    Return(Way),
    SaveTurns,
    Prefetch,
    Evict,
    Speed,
}

impl Job {
    /// The way back, if it can take turns with others. OS paging cannot, since it keeps the model in the page cache.
    pub fn rival(&self) -> Option<Way> {
        match *self {
            Self::Return(way) if way.method != Method::OsPaging => Some(way),
            _ => None,
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Resident(attention) => Way::new(Method::Resident, attention).fmt(f),
            Self::Return(way) => way.fmt(f),
            Self::SaveTurns => f.write_str("saving a conversation"),
            Self::Prefetch => f.write_str("the return after prefetch"),
            Self::Evict => f.write_str("giving memory back"),
            Self::Speed => f.write_str("tokens a second"),
        }
    }
}

/// A way to the first token: a method with its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Way {
    pub method: Method,
    pub attention: Attention,
    pub codec: Codec,
    #[serde(flatten)]
    pub loading: Loading,
}

impl Way {
    pub fn new(method: Method, attention: Attention) -> Self {
        Self { method, attention, codec: Codec::Exact, loading: Loading::default() }
    }

    /// Whether stock loads the model anew.
    pub fn is_reload(self) -> bool {
        matches!(self.method, Method::Reload | Method::Direct)
    }

    /// Whether stock gives back all of its weights and KV cache, and comes back from its files.
    pub fn is_stock_from_files(self) -> bool {
        self.is_reload() || self.method == Method::Mapped
    }

    pub fn is_stock(self) -> bool {
        self.is_stock_from_files() || matches!(self.method, Method::Resident | Method::OsPaging)
    }

    /// Whether one pager lives through all the samples, and is evicted for each.
    pub fn evicts(self) -> bool {
        matches!(self.method, Method::Partial | Method::Serial | Method::Ours | Method::Defaults)
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.method {
            Method::Resident => "stock, never evicted",
            Method::Reload | Method::Direct => "cold reload",
            Method::Mapped => "model kept mapped",
            Method::OsPaging => "OS paging",
            Method::Partial => "ours as partial offload",
            Method::Serial => "ours without overlap",
            Method::Defaults => "ours, library defaults",
            Method::Resume => "ours, new process",
            Method::Ours | Method::Prefetch | Method::Evict | Method::Speed => "ours",
        };
        let codec = if self.codec == Codec::Exact { String::new() } else { format!(", {:?} KV", self.codec) };
        let reading = match self.loading {
            Loading { direct_io: true, .. } => ", direct I/O",
            Loading { mmap: false, .. } => ", no mmap",
            _ => "",
        };
        let repacking = if self.loading.repack { "" } else { ", no repacking" };
        write!(f, "{name} ({}{codec}{reading}{repacking})", self.attention.label())
    }
}

pub(super) struct Plan {
    pub jobs: Vec<Job>,
    pub device: DeviceArgs,
    pub attention: Attention,
    /// The percentages below 100, in rising order. Never evicted is always measured.
    pub points: Vec<u8>,
    pub pages: Vec<Pages>,
    pub idle: Duration,
    pub repeats: u16,
    pub question: u32,
    pub compact_kv: bool,
    pub peer: Option<PathBuf>,
}

impl Plan {
    pub fn new(args: &Returns, repeats: u16) -> Result<Self> {
        args.device.check()?;
        let kind = args.device.kind();
        let cpu = kind == Device::Cpu;
        let attention = args.attention.unwrap_or(if cpu { Attention::Block } else { Attention::Flash });
        ensure!(cpu || attention != Attention::Block, "the block kernel is for the CPU, and not for a GPU");
        ensure!(
            kind == Device::Opencl || args.peer.is_none(),
            "--peer runs stock on a GPU, so it needs --device opencl"
        );
        let needs_cpu = args.methods.iter().any(|method| matches!(method, Method::Direct | Method::Mapped));
        ensure!(
            cpu || !(needs_cpu || args.repack.contains(&Switch::Off)),
            "direct, mapped and --repack off are for the CPU; `bench gpu` has stock's ways back on a GPU"
        );

        let (methods, codecs, switches) = if cpu {
            (Method::value_variants(), &[Codec::Exact][..], &[Switch::On, Switch::Off][..])
        } else {
            let methods = &[Method::Reload, Method::Partial, Method::Ours, Method::Speed][..];
            (methods, if kind == Device::Opencl { Codec::value_variants() } else { &[Codec::Exact] }, &[Switch::On][..])
        };
        let codecs = chosen(&args.kv_codec, codecs);
        let kernel = |flash| if flash == Switch::On { Attention::Flash } else { Attention::Plain };
        let stock: Vec<_> = chosen(&args.flash_attn, switches).into_iter().map(kernel).collect();
        let on = |given, default| chosen(given, default).into_iter().map(|switch| switch == Switch::On);

        let mut jobs = Vec::new();
        for method in chosen(&args.methods, methods) {
            let pager = |codec| Job::Return(Way { codec, ..Way::new(method, attention) });
            let with_stock_kernels =
                |loading| stock.iter().map(move |&kernel| Job::Return(Way { loading, ..Way::new(method, kernel) }));
            let reloads = |mmap, direct_io| {
                on(&args.repack, switches)
                    .flat_map(move |repack| with_stock_kernels(Loading { mmap, direct_io, repack }))
            };
            match method {
                Method::Resident => jobs.extend(stock.iter().copied().map(Job::Resident)),
                Method::Reload => jobs.extend(on(&args.mmap, &[]).flat_map(|mmap| reloads(mmap, false))),
                Method::Direct => jobs.extend(reloads(false, true)),
                Method::Mapped => jobs.extend(with_stock_kernels(Loading::MAPPED)),
                Method::OsPaging | Method::Defaults => jobs.extend(with_stock_kernels(Loading::default())),
                Method::Partial => jobs.push(pager(Codec::Exact)),
                Method::Serial | Method::Ours => jobs.extend(codecs.iter().copied().map(pager)),
                Method::Resume => jobs.extend([pager(Codec::Exact), Job::SaveTurns]),
                Method::Prefetch => jobs.push(Job::Prefetch),
                Method::Evict => jobs.push(Job::Evict),
                Method::Speed => jobs.push(Job::Speed),
            }
        }
        let points = (0..100).filter(|point| args.points.contains(point)).collect();
        let pages = chosen(&args.pages, if cpu { &[Pages::Warm, Pages::Idle] } else { &[Pages::AsIs] });
        let idle = Duration::from_millis(args.idle_ms);
        let (device, question, peer) = (args.device.clone(), args.question, args.peer.clone());
        Ok(Self { jobs, device, attention, points, pages, idle, repeats, question, compact_kv: args.compact_kv, peer })
    }

    /// The percentages kept at which a way is sampled.
    pub fn points_of(&self, way: Way) -> &[u8] {
        if way.evicts() && way.method != Method::Defaults { &self.points } else { &[0] }
    }
}

/// The values given, each once and in their declared order, or else the default.
fn chosen<T: ValueEnum + PartialEq>(given: &[T], default: &[T]) -> Vec<T> {
    let values = if given.is_empty() { default } else { given };
    T::value_variants().iter().filter(|value| values.contains(value)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn plan(line: &str) -> Result<Plan> {
        let matches = Returns::augment_args(Command::new("bench")).try_get_matches_from(line.split(' '))?;
        Plan::new(&Returns::from_arg_matches(&matches)?, 1)
    }

    #[test]
    fn reload_gets_every_setting_and_partial_offload_no_codec() {
        let plan = plan("bench --methods ours,partial,reload,ours --kv-codec q8 --points 50,100,0,50").unwrap();
        let jobs: Vec<_> = plan.jobs.iter().map(Job::to_string).collect();
        let expected = [
            "cold reload (flash attention on)",
            "cold reload (flash attention off)",
            "cold reload (flash attention on, no repacking)",
            "cold reload (flash attention off, no repacking)",
            "cold reload (flash attention on, no mmap)",
            "cold reload (flash attention off, no mmap)",
            "cold reload (flash attention on, no mmap, no repacking)",
            "cold reload (flash attention off, no mmap, no repacking)",
            "ours as partial offload (block kernel)",
            "ours (block kernel, Q8 KV)",
        ];
        assert_eq!(jobs, expected);
        assert_eq!(plan.points, [0, 50]);
        assert_eq!(plan.pages, [Pages::Warm, Pages::Idle]);
    }

    #[test]
    fn a_gpu_gets_none_of_the_cpu_s_states_or_baselines() {
        let plan = plan("bench --device opencl").unwrap();
        let stock = plan.jobs.iter().filter_map(Job::rival).filter(|way| way.is_stock());
        let expected = ["cold reload (flash attention on)", "cold reload (flash attention on, no mmap)"];
        assert_eq!(stock.map(|way| way.to_string()).collect::<Vec<_>>(), expected);
        assert_eq!(plan.pages, [Pages::AsIs]);
    }

    #[test]
    fn flags_that_do_not_fit_the_device_are_refused() {
        assert!(plan("bench --device opencl").is_ok());
        assert!(plan("bench --device opencl --attention block").is_err());
        assert!(plan("bench --device opencl --methods mapped").is_err());
        assert!(plan("bench --device opencl --repack off").is_err());
        assert!(plan("bench --peer other").is_err());
        assert!(plan("bench --device cuda --peer other").is_err());
        assert!(plan("bench --points 101").is_err());
    }
}
