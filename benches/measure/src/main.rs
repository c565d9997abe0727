//! Measures the codecs, the planner and the attention kernel on their own. docs/codecs.md has the method.

mod attention;
mod codecs;
mod compact;
mod planner;
mod quality;
mod state;
mod subject;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Size and speed of each codec on a real model's KV cache, beside memcpy
    Codecs(subject::Args),
    /// Time of a token and memory of the KV, with compact blocks and quantised caches beside F16
    Compact(subject::Args),
    /// Time to plan, as the number of items grows
    Planner,
    /// KL divergence, top-1 agreement and recall with the lossy codecs, beside llama.cpp's quantised caches
    Quality(subject::Args),
    /// Time of the block attention kernel, beside ggml's
    Attention {
        /// Where the generated model is kept
        #[arg(long, default_value = "target/measure")]
        cache: std::path::PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Codecs(args) => codecs::run(&subject::Subject::load(args)?),
        Command::Compact(args) => compact::run(&subject::Subject::load(args)?),
        Command::Planner => planner::run(),
        Command::Quality(args) => quality::run(&subject::Subject::load(args)?),
        Command::Attention { cache } => attention::run(&cache),
    }
}
