//! Tokens after a long context with nothing evicted: compact blocks and llama.cpp's quantised caches, beside F16.

use anyhow::{Result, ensure};
use llama_paging::context::LlamaContext;
use llama_paging::context::params::KvCacheType;
use llama_paging::{KvCodec, Pager, PagerConfig};
use llama_paging_harness::inference::decode;
use llama_paging_harness::summary::{Summary, median, mib, seconds};
use llama_paging_harness::table::table;

use crate::subject::Subject;

const ROUNDS: usize = 41;

struct Way<'a> {
    name: String,
    context: LlamaContext<'a>,
    kv_bytes: u64,
    seconds: Vec<f64>,
}

pub fn run(subject: &Subject) -> Result<()> {
    use KvCacheType::{F16, Q4_0, Q8_0};
    let config = || PagerConfig::new(&subject.cache).with_write_behind(false);
    let compact = |codec| config().with_kv_codec(codec).with_compact_kv(true);
    let settings = [
        ("F16, block kernel", F16, config().with_block_attention(true)),
        ("Q8, compact", F16, compact(KvCodec::Q8)),
        ("Q4, compact", F16, compact(KvCodec::Q4)),
        ("q8_0, block kernel", Q8_0, config().with_block_attention(true)),
        ("q8_0, ggml", Q8_0, config()),
        ("q4_0, block kernel", Q4_0, config().with_block_attention(true)),
        ("q4_0, ggml", Q4_0, config()),
    ];
    // A context outlives its pager, and keeps its kernel and its blocks as they are. So all can take turns in one process.
    let mut ways = Vec::new();
    for (name, kind, config) in settings {
        let pager = Pager::new(config)?;
        let (before, mut context) = (pager.stats().kv_bytes, subject.context(kind)?);
        next_token(subject, &mut context)?;
        ensure!(pager.stats().flash_bytes == 0, "the caches do not fit in memory together");
        ways.push(Way { name: name.into(), context, kv_bytes: pager.stats().kv_bytes - before, seconds: Vec::new() });
    }
    for _ in 0..ROUNDS {
        for way in &mut ways {
            way.seconds.push(seconds(|| next_token(subject, &mut way.context))?);
        }
    }
    let rows = ways.iter().map(|way| {
        let speed = median(ways[0].seconds.iter().zip(&way.seconds).map(|(f16, own)| f16 / own));
        let memory = format!("{} ({:.1}%)", mib(way.kv_bytes), 100.0 * way.kv_bytes as f64 / ways[0].kv_bytes as f64);
        [way.name.clone(), memory, Summary::of(way.seconds.iter().copied()).time(), format!("{speed:.2}x")]
    });
    print!("{}", table(["cache", "KV memory", "time of a token", "speed against F16"], rows));
    Ok(())
}

fn next_token(subject: &Subject, context: &mut LlamaContext) -> Result<()> {
    context.clear_kv_cache_seq(Some(0), Some(subject.prompt.len().try_into()?), None)?;
    decode(context, &subject.continuation[..1], 0..1).map(drop)
}
