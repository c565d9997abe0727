//! Worker processes, which take requests and give replies as one line of JSON each.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::{env, fmt};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::interrupt;

/// This variable is set in a worker's environment.
const WORKER_VARIABLE: &str = "LLAMA_PAGING_BENCH_WORKER";
/// This text comes before each reply, because drivers print on standard output too.
const REPLY_PREFIX: &str = "llama-paging-bench reply: ";

/// The error for a worker that ended without an answer.
#[derive(Debug)]
pub struct Died(pub ExitStatus);

impl fmt::Display for Died {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the worker process ended with {}", self.0)
    }
}

impl std::error::Error for Died {}

/// The parent's handle on a worker, which is killed on drop.
pub struct Process {
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Process {
    /// Starts `program` as a worker, or else this program again with the same command line.
    pub fn spawn(program: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(program.map_or_else(env::current_exe, |program| Ok(program.into()))?);
        if program.is_none() {
            command.args(env::args_os().skip(1));
        }
        command.env(WORKER_VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let replies = BufReader::new(child.stdout.take().context("the worker has no output")?);
        Ok(Self { child, replies })
    }

    /// Sends a request, and does not wait for its reply.
    pub fn send(&mut self, request: &impl Serialize) -> Result<()> {
        interrupt::check()?;
        let line = serde_json::to_string(request)? + "\n";
        let requests = self.child.stdin.as_mut().context("the worker has no input")?;
        if requests.write_all(line.as_bytes()).is_err() {
            return Err(Died(self.child.wait()?).into());
        }
        Ok(())
    }

    /// Waits for the next reply. The error is the worker's own, or [`Died`].
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        for line in (&mut self.replies).lines() {
            if let Some((_, reply)) = line?.split_once(REPLY_PREFIX) {
                return serde_json::from_str::<Result<T, String>>(reply)?.map_err(|error| anyhow!(error));
            }
        }
        interrupt::check()?;
        Err(Died(self.child.wait()?).into())
    }

    /// The worker's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both calls fail only if the worker is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Whether [`Process::spawn`] started this process.
pub fn is_worker() -> bool {
    env::var_os(WORKER_VARIABLE).is_some()
}

/// Waits in a worker for the next request. There is none once the parent has gone.
pub fn next_request<T: DeserializeOwned>() -> Result<Option<T>> {
    io::stdin().lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}

/// Sends a worker's answer, or its error, to the parent.
pub fn reply(answer: Result<serde_json::Value>) -> Result<()> {
    let answer = answer.map_err(|error| format!("{error:#}"));
    Ok(writeln!(io::stdout(), "{REPLY_PREFIX}{}", serde_json::to_string(&answer)?)?)
}
