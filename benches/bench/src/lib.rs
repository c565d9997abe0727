//! The benchmarks behind `llama-paging bench`. docs/benchmarks.md describes the method.
//!
//! The process that the user starts never loads a model. It starts workers, which are copies of
//! itself, tells them what to do over a pipe, and asks the operating system what memory they hold.

mod args;
mod interrupt;
mod os;
mod pressure;
mod report;
mod returns;
mod summary;
mod tile;
mod worker;
mod workload;

pub use args::Args;

/// Runs the benchmark that `args` selects and prints its results.
///
/// Workers are started by running the current program again with the same command line, so that
/// command line must lead here again.
///
/// # Errors
///
/// If the arguments do not fit together, or a model, file or worker fails. A missed target is a
/// result and not an error.
pub fn run(args: Args) -> anyhow::Result<()> {
    if worker::is_worker() {
        return worker::serve();
    }
    interrupt::catch()?;
    match &args.command {
        None => returns::run(&args.common, &args.returns),
        Some(args::Command::Pressure(pressure)) => pressure::run(&args.common, pressure),
    }
}
