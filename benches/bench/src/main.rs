//! `llama-paging bench` as a program of its own. A build with another back end serves as `--peer`.

use clap::Parser;

#[derive(Parser)]
#[command(name = "llama-paging-bench", version)]
struct Command {
    #[command(flatten)]
    args: llama_paging_bench::Args,
}

fn main() -> anyhow::Result<()> {
    llama_paging_bench::run(Command::parse().args)
}
