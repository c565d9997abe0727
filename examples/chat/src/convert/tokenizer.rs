//! SmolLM's tokenizer, from `tokenizer.json` and `tokenizer_config.json`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use llama_paging_models::Metadata;
use serde::Deserialize;
use serde_json::{Value, json};

/// GGUF's token types.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

#[derive(Deserialize)]
pub struct TokenizerFile {
    added_tokens: Vec<AddedToken>,
    normalizer: Value,
    pre_tokenizer: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

/// Older files join a merge's halves with a space, as GGUF does.
#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
pub struct TokenizerConfig {
    chat_template: Option<String>,
}

impl TokenizerFile {
    /// Adds the tokenizer to `metadata`. `size` is the number of rows in the embedding table, which may be padded.
    pub fn describe(self, config: TokenizerConfig, size: usize, metadata: &mut Metadata) -> Result<()> {
        // llama.cpp knows ways to split text by name only, so any other would give wrong tokens without a word.
        let smollm = json!([
            { "type": "Digits", "individual_digits": true },
            { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true },
        ]);
        ensure!(
            self.normalizer.is_null() && self.pre_tokenizer["pretokenizers"] == smollm,
            "only SmolLM2's tokenizer can be converted; name a GGUF repository"
        );

        let mut table: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        let plain = self.model.vocab.into_iter().map(|(text, id)| (id, text, NORMAL));
        let added = self
            .added_tokens
            .into_iter()
            .map(|token| (token.id, token.content, if token.special { CONTROL } else { USER_DEFINED }));
        for (id, text, kind) in plain.chain(added) {
            *table.get_mut(id).with_context(|| format!("token {id} is past the model's {size} tokens"))? = (text, kind);
        }
        let (tokens, types): (Vec<String>, Vec<i32>) = table.into_iter().unzip();
        let merges = self.model.merges.into_iter().map(|merge| match merge {
            Merge::Joined(merge) => merge,
            Merge::Pair(left, right) => format!("{left} {right}"),
        });
        metadata
            .set("tokenizer.ggml.model", "gpt2")
            .set("tokenizer.ggml.pre", "smollm")
            .set("tokenizer.ggml.tokens", tokens)
            .set("tokenizer.ggml.token_type", types)
            .set("tokenizer.ggml.merges", merges.collect::<Vec<_>>())
            .set("tokenizer.ggml.add_bos_token", false);
        if let Some(template) = config.chat_template {
            metadata.set("tokenizer.chat_template", template);
        }
        Ok(())
    }
}
