//! `llama-paging bench` as a program of its own. A build with another back end serves as `--peer`.

use std::env;

use clap::Parser;

#[derive(Parser)]
#[command(name = "llama-paging-bench", version)]
struct Command {
    #[command(flatten)]
    args: llama_paging_bench::Args,
}

fn main() -> anyhow::Result<()> {
    llama_paging_bench::run(Command::parse_from(env::args_os().map(llama_paging_flags::long_flag)).args)
}
