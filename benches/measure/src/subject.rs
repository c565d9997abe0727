//! A real model that has read a long text with a few facts planted early in it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use llama_paging::codec::BLOCK_TOKENS;
use llama_paging::context::LlamaContext;
use llama_paging::context::params::KvCacheType;
use llama_paging::llama_backend::LlamaBackend;
use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::token::LlamaToken;
use llama_paging_harness::inference::{append, context_params, cores, quiet_backend};

use crate::state::State;

/// Tokens of the text that follow the prompt.
const CONTINUATION: usize = 256;
const FACTS: [(&str, &str); 8] = [
    ("The secret password of the vault is", "purple walrus"),
    ("The lighthouse keeper's cat is named", "Captain Biscuit"),
    ("The pass key is", "58271"),
    ("Grandmother Olga hid her ring inside a", "rusty trumpet"),
    ("The ferry to Zembla leaves from pier", "463"),
    ("Professor Quill's favourite dessert is", "pickled mango"),
    ("The dragon of Mount Keth is afraid of", "wet socks"),
    ("The winner of the turnip contest was", "Boris Hatch"),
];
/// Tokens of the text between two facts.
const FACT_GAP: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF of a dense model
    #[arg(short, long)]
    model: PathBuf,
    /// The text to read
    #[arg(long, default_value = "/usr/share/common-licenses/GPL-3")]
    text: PathBuf,
    /// Tokens to prefill
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1536..=1 << 20))]
    tokens: u32,
    /// Where prefilled states are kept for the next run
    #[arg(long, default_value = "target/measure")]
    cache: PathBuf,
}

/// A sentence of the prompt, cut before what is to be recalled.
pub struct Fact {
    pub cue: Vec<LlamaToken>,
    pub answer: Vec<LlamaToken>,
}

pub struct Subject {
    pub model: LlamaModel,
    pub prompt: Vec<LlamaToken>,
    pub continuation: Vec<LlamaToken>,
    pub facts: [Fact; FACTS.len()],
    pub cache: PathBuf,
    /// Tells the saved states of different models and prompts apart.
    key: u64,
    backend: LlamaBackend,
}

impl Subject {
    pub fn load(args: Args) -> Result<Self> {
        let backend = quiet_backend()?;
        let file = args.model.metadata().with_context(|| format!("cannot read {}", args.model.display()))?;
        let model = LlamaModel::load_from_file(&backend, &args.model, &LlamaModelParams::default())?;
        let text =
            std::fs::read_to_string(&args.text).with_context(|| format!("cannot read {}", args.text.display()))?;
        let tokenize = |text: &str| model.vocab().tokenize(text.as_bytes(), false, false);

        let facts = FACTS
            .map(|(cue, answer)| Fact { cue: tokenize(&format!("\n{cue}")), answer: tokenize(&format!(" {answer}")) });
        let mut text = tokenize(&text.split_whitespace().collect::<Vec<_>>().join(" ")).into_iter();
        // The first block stays exact, so the facts come after it.
        let mut prompt: Vec<LlamaToken> = text.by_ref().take(BLOCK_TOKENS).collect();
        for fact in &facts {
            prompt.extend(text.by_ref().take(FACT_GAP));
            prompt.extend([&fact.cue[..], &fact.answer, &tokenize(".\n")].concat());
        }
        let len = args.tokens as usize;
        prompt.extend(text);
        ensure!(prompt.len() >= len + CONTINUATION, "{} is too short for {len} tokens", args.text.display());
        let continuation = prompt[len..len + CONTINUATION].to_vec();
        prompt.truncate(len);

        let mut hasher = DefaultHasher::new();
        (file.len(), file.modified()?, prompt.iter().map(|token| token.0).collect::<Vec<_>>()).hash(&mut hasher);
        std::fs::create_dir_all(&args.cache).with_context(|| format!("cannot create {}", args.cache.display()))?;
        Ok(Self { model, prompt, continuation, facts, cache: args.cache, key: hasher.finish(), backend })
    }

    /// The file with the F16 state after the prompt. Prefills if there is none yet.
    pub fn state(&self) -> Result<PathBuf> {
        let path = self.cache.join(format!("{:016x}-F16.state", self.key));
        if !path.exists() {
            eprintln!("prefilling {} tokens", self.prompt.len());
            let mut context = self.empty_context(KvCacheType::F16)?;
            let batch = context.n_batch() as usize;
            append(&mut context, &self.prompt, batch)?;
            let unfinished = path.with_extension("part");
            context.state_seq_save_file(&unfinished, 0, &self.prompt)?;
            std::fs::rename(unfinished, &path)?;
        }
        Ok(path)
    }

    /// A context that has read the prompt. A quantised cache is rounded from the F16 one, as the pager's blocks are.
    pub fn context(&self, kind: KvCacheType) -> Result<LlamaContext<'_>> {
        let mut path = self.state()?;
        if kind != KvCacheType::F16 {
            let file = State::parse(&std::fs::read(&path)?, &self.model, self.prompt.len())?.quantised(kind.into())?;
            path = self.cache.join(format!("{kind:?}.state"));
            std::fs::write(&path, file)?;
        }
        let mut context = self.empty_context(kind)?;
        context.state_seq_load_file(path, 0, self.prompt.len())?;
        Ok(context)
    }

    fn empty_context(&self, kind: KvCacheType) -> Result<LlamaContext<'_>> {
        let params = context_params((self.prompt.len() + CONTINUATION).try_into()?, cores())
            .with_flash_attention_policy(llama_cpp_sys_2::LLAMA_FLASH_ATTN_TYPE_ENABLED)
            .with_type_k(kind)
            .with_type_v(kind);
        Ok(self.model.new_context(&self.backend, params)?)
    }
}
