//! From messages to tokens, such that only the template can write a control token.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use llama_paging::model::LlamaModel;
use llama_paging::token::LlamaToken;
use llama_paging::token_type::LlamaTokenAttr;

use super::template::{Message, Template};

/// Says that the next character is text. Unicode keeps this code point for a program's internal use.
const ESCAPE: char = '\u{fdd0}';
/// How much text to remember the tokens of, so that a turn does not tokenize the whole conversation again.
const MEMO_BYTES: usize = 4 << 20;
/// In characters. llama.cpp splits text with `std::regex`, which recurses for each character of a match.
const LONGEST_RUN: usize = 2048;

pub struct Prompter<'a> {
    model: &'a LlamaModel,
    template: Template,
    controls: Controls,
    memo: HashMap<String, Vec<LlamaToken>>,
}

impl<'a> Prompter<'a> {
    pub fn new(model: &'a LlamaModel, template: &str) -> Result<Self> {
        let vocab = model.vocab();
        let text = |token: LlamaToken| (token.0 >= 0).then(|| vocab.text(token)?.to_str().ok()).flatten().unwrap_or("");
        let controls = vocab.tokens().filter(|&token| vocab.is_control(token)).map(|token| (text(token), token));
        let template = Template::new(template, text(vocab.bos()), text(vocab.eos()))?;
        Ok(Self { model, template, controls: Controls::new(controls), memo: HashMap::new() })
    }

    /// The tokens after which the model replies to `messages`.
    pub fn tokens(&mut self, mut messages: Vec<Message>, date: i64) -> Result<Vec<LlamaToken>> {
        for message in &mut messages {
            message.content = self.controls.escape(&message.content);
        }
        if self.memo.keys().map(String::len).sum::<usize>() > MEMO_BYTES {
            self.memo.clear();
        }
        let vocab = self.model.vocab();
        let has = |token: Option<LlamaToken>, attr| token.is_some_and(|token| vocab.attr(token).contains(attr));
        let (mut tokens, mut before) = (Vec::new(), None);
        for (text, after) in self.controls.split(&self.template.render(&messages, date)?) {
            // Some control tokens, such as Phi-3's, swallow the white space beside them.
            let text = if has(before, LlamaTokenAttr::RStrip) { text.trim_ascii_start() } else { &text };
            let text = if has(after, LlamaTokenAttr::LStrip) { text.trim_ascii_end() } else { text };
            let plain = self.memo.entry(text.to_owned());
            let tokenize = |piece: &str| vocab.tokenize(piece.as_bytes(), false, false);
            tokens.extend_from_slice(plain.or_insert_with(|| cut_long_runs(text).flat_map(tokenize).collect()));
            tokens.extend(after);
            before = after;
        }
        if vocab.should_add_bos() && tokens.first() != Some(&vocab.bos()) {
            tokens.insert(0, vocab.bos());
        }
        ensure!(!tokens.is_empty(), "the chat template gives an empty prompt");
        Ok(tokens)
    }
}

/// Cuts within any run of white space, or of anything else, that would overflow the tokenizer's stack.
fn cut_long_runs(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (mut is_space, mut run) = (false, 0);
        let cut = text.find(|character: char| {
            run = if character.is_whitespace() == is_space { run + 1 } else { 1 };
            is_space = character.is_whitespace();
            run > LONGEST_RUN
        });
        let piece;
        (piece, text) = text.split_at(cut.unwrap_or(text.len()));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// Finds the spellings of control tokens in text.
#[derive(Default)]
struct Controls {
    tokens: HashMap<String, LlamaToken>,
    first_characters: HashSet<char>,
    lengths: BTreeSet<usize>,
}

impl Controls {
    fn new<'a>(tokens: impl Iterator<Item = (&'a str, LlamaToken)>) -> Self {
        let mut controls = Self::default();
        for (text, token) in tokens.filter(|(text, _)| !text.is_empty()) {
            controls.tokens.insert(text.to_owned(), token);
            controls.first_characters.extend(text.chars().next());
            controls.lengths.insert(text.len());
        }
        controls
    }

    /// The longest control token that `text` starts with, and its length.
    fn at_start(&self, text: &str) -> Option<(LlamaToken, usize)> {
        text.chars().next().filter(|first| self.first_characters.contains(first))?;
        self.lengths.iter().rev().find_map(|&length| Some((*self.tokens.get(text.get(..length)?)?, length)))
    }

    fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            if character == ESCAPE || self.at_start(&text[at..]).is_some() {
                escaped.push(ESCAPE);
            }
            escaped.push(character);
        }
        escaped
    }

    /// Runs of text, no longer escaped, each with the control token that ends it.
    fn split(&self, rendered: &str) -> Vec<(String, Option<LlamaToken>)> {
        let (mut runs, mut run, mut rest) = (Vec::new(), String::new(), rendered.chars());
        while !rest.as_str().is_empty() {
            if let Some((token, length)) = self.at_start(rest.as_str()) {
                runs.push((std::mem::take(&mut run), Some(token)));
                rest = rest.as_str()[length..].chars();
            } else {
                run.extend(rest.next().filter(|&character| character != ESCAPE).or_else(|| rest.next()));
            }
        }
        runs.push((run, None));
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_runs_are_cut() {
        let text = format!("{}{}!", "many words ".repeat(1000), "é".repeat(LONGEST_RUN + 1));
        assert_eq!(cut_long_runs(&text).collect::<Vec<_>>(), [&text[..text.len() - 3], "é!"]);
    }

    #[test]
    fn no_message_can_spell_a_control_token() {
        let (end, short) = (LlamaToken(1), LlamaToken(2));
        let controls = Controls::new([("<|é|>", end), ("<|", short)].into_iter());
        let parts = ["", "<|é|>", "<", "|", "é|>", "\u{fdd0}", "a"];
        for index in 0..parts.len().pow(4) {
            let text: String = (0..4).map(|place| parts[index / parts.len().pow(place) % parts.len()]).collect();
            let runs = controls.split(&format!("<|user\n{}<|é|>", controls.escape(&text)));
            assert_eq!(runs, [("".into(), Some(short)), (format!("user\n{text}"), Some(end)), ("".into(), None)]);
        }
    }
}
