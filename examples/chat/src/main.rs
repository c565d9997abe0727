//! The `llama-paging` command.

mod convert;
mod dirs;
mod hub;
#[allow(dead_code)]
mod ui;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "llama-paging", version, about)]
enum Command {
    /// Download a model, unless it is cached, and print the path of its GGUF
    Fetch {
        /// A repository on Hugging Face, and a GGUF or a quantisation in it
        #[arg(long, value_name = "REPO[:FILE]", default_value = hub::DEFAULT_MODEL)]
        hf: hub::Spec,
    },
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        ui::error(&error);
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Fetch { hf } => writeln!(io::stdout(), "{}", hub::fetch(&hf)?.display())?,
    }
    Ok(ExitCode::SUCCESS)
}
