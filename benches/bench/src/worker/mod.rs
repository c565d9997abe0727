//! Worker processes. Each loads one model once, and then answers requests, a line of JSON each.

mod hog;
mod protocol;
mod routing;
mod session;

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fmt};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

pub(crate) use self::protocol::*;
pub(crate) use self::session::serve;
use crate::interrupt;
use crate::os::memory;

/// Set in a worker's environment.
const MARK: &str = "LLAMA_PAGING_BENCH_WORKER";

pub(crate) fn is_worker() -> bool {
    env::var_os(MARK).is_some()
}

/// The error for a worker that ended without an answer.
#[derive(Debug)]
pub(crate) struct Died(pub std::process::ExitStatus);

impl fmt::Display for Died {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the worker process ended with {}", self.0)
    }
}

impl std::error::Error for Died {}

/// A fresh process, which is killed on drop.
pub(crate) struct Worker {
    child: Child,
    replies: BufReader<ChildStdout>,
    model: PathBuf,
    store: PathBuf,
}

impl Worker {
    /// Starts `peer`, or else this program again. It loads nothing before [`Worker::open`].
    pub fn spawn(peer: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(peer.map_or_else(env::current_exe, |peer| Ok(peer.into()))?);
        if peer.is_none() {
            command.args(env::args_os().skip(1));
        }
        command.env(MARK, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let replies = BufReader::new(child.stdout.take().context("the worker has no output")?);
        Ok(Self { child, replies, model: PathBuf::new(), store: PathBuf::new() })
    }

    pub fn open(&mut self, setup: &Setup) -> Result<Opened> {
        (self.model, self.store) = (setup.model.clone(), setup.store.clone());
        self.call(&Request::Open(setup.clone()))
    }

    pub fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        interrupt::check()?;
        let line = serde_json::to_string(request)? + "\n";
        let requests = self.child.stdin.as_mut().context("the worker has no input")?;
        if requests.write_all(line.as_bytes()).is_err() {
            return Err(Died(self.child.wait()?).into());
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        for line in (&mut self.replies).lines() {
            // Drivers print on standard output too.
            if let Some((_, reply)) = line?.split_once(REPLY) {
                return serde_json::from_str::<Result<T, String>>(reply)?.map_err(|error| anyhow!(error));
            }
        }
        interrupt::check()?;
        Err(Died(self.child.wait()?).into())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The worker's memory as the operating system counts it.
    pub fn charged_bytes(&self) -> Result<u64> {
        memory::charged_bytes(self.pid(), &self.model, &self.store)
    }

    pub fn traffic(&self) -> Option<memory::Traffic> {
        memory::traffic(self.pid())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if the worker is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
