//! From the command line to a list of jobs.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::results::label;
use crate::args::{Attention, Codec, Device, DeviceArgs, Method, Returns, Switch};

/// One measurement, in worker processes of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    Resident(Attention),
    Reload { attention: Attention, mmap: bool },
    OsPaging(Attention),
    Sweep(Sweep),
    Resume,
    Prefetch,
    Evict,
    Speed,
}

/// A configuration of the pager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sweep {
    pub method: Method,
    pub attention: Attention,
    pub codec: Codec,
}

impl Job {
    /// The sweep, if this job is one that is compared with others point by point.
    pub fn rival(&self) -> Option<Sweep> {
        match *self {
            Self::Sweep(sweep) if sweep.method != Method::Defaults => Some(sweep),
            _ => None,
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match *self {
            Self::Resident(attention) => label(Method::Resident, attention, Codec::Exact, true),
            Self::Reload { attention, mmap } => label(Method::Reload, attention, Codec::Exact, mmap),
            Self::OsPaging(attention) => label(Method::OsPaging, attention, Codec::Exact, true),
            Self::Sweep(Sweep { method, attention, codec }) => label(method, attention, codec, true),
            Self::Resume => "a saved conversation".to_owned(),
            Self::Prefetch => "the return after prefetch".to_owned(),
            Self::Evict => "giving memory back".to_owned(),
            Self::Speed => "tokens a second".to_owned(),
        })
    }
}

pub(super) struct Plan {
    pub jobs: Vec<Job>,
    pub device: DeviceArgs,
    pub attention: Attention,
    /// The percentages below 100, in rising order. Never evicted is always measured.
    pub points: Vec<u8>,
    pub repeats: u16,
    pub question: u32,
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

        let (methods, codecs, flash) = if cpu {
            (Method::value_variants(), &[Codec::Exact][..], &[Switch::On, Switch::Off][..])
        } else {
            let methods = &[Method::Reload, Method::Partial, Method::Ours, Method::Speed][..];
            (methods, if kind == Device::Opencl { Codec::value_variants() } else { &[Codec::Exact] }, &[Switch::On][..])
        };
        let codecs = chosen(&args.kv_codec, codecs);
        let kernel = |flash| if flash == Switch::On { Attention::Flash } else { Attention::Plain };
        let stock: Vec<_> = chosen(&args.flash_attn, flash).into_iter().map(kernel).collect();

        let mut jobs = Vec::new();
        for method in chosen(&args.methods, methods) {
            let sweep = |attention, codec| Job::Sweep(Sweep { method, attention, codec });
            match method {
                Method::Resident => jobs.extend(stock.iter().copied().map(Job::Resident)),
                Method::Reload => {
                    for mmap in chosen(&args.mmap, &[]) {
                        jobs.extend(stock.iter().map(|&attention| Job::Reload { attention, mmap: mmap == Switch::On }));
                    }
                }
                Method::OsPaging => jobs.extend(stock.iter().copied().map(Job::OsPaging)),
                Method::Partial => jobs.push(sweep(attention, Codec::Exact)),
                Method::Serial | Method::Ours => jobs.extend(codecs.iter().map(|&codec| sweep(attention, codec))),
                Method::Defaults => jobs.extend(stock.iter().map(|&attention| sweep(attention, Codec::Exact))),
                Method::Resume => jobs.push(Job::Resume),
                Method::Prefetch => jobs.push(Job::Prefetch),
                Method::Evict => jobs.push(Job::Evict),
                Method::Speed => jobs.push(Job::Speed),
            }
        }
        let points = (0..100).filter(|point| args.points.contains(point)).collect();
        let (device, question, peer) = (args.device.clone(), args.question, args.peer.clone());
        Ok(Self { jobs, device, attention, points, repeats, question, peer })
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
            "cold reload (flash attention on, no mmap)",
            "cold reload (flash attention off, no mmap)",
            "partial offload (block kernel)",
            "ours (block kernel, Q8 KV)",
        ];
        assert_eq!(jobs, expected);
        assert_eq!(plan.points, [0, 50]);
    }

    #[test]
    fn flags_that_do_not_fit_the_device_are_refused() {
        assert!(plan("bench --device opencl").is_ok());
        assert!(plan("bench --device opencl --attention block").is_err());
        assert!(plan("bench --peer other").is_err());
        assert!(plan("bench --device cuda --peer other").is_err());
        assert!(plan("bench --points 101").is_err());
    }
}
