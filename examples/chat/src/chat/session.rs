//! One conversation: fits it in the context, reads what is new, and writes the reply.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use llama_paging::sampling::LlamaSampler;
use llama_paging::token::LlamaToken;

use super::interrupt::Stoppable;
use super::printer::Printer;
use super::prompt::Prompter;
use super::sequence::Sequence;
use super::transcript::{Transcript, Turn};
use crate::args::{ChatArgs, SamplingArgs};
use crate::ui;

/// What a document must leave for a question and its reply.
const LEAST_ROOM: usize = 32;
/// Text with more bytes than this for each token of the context is refused without the seconds that counting takes.
const MOST_BYTES_PER_TOKEN: usize = 64;

/// Nobody reads the replies any more, so the chat is over.
#[derive(Debug)]
pub struct OutputClosed;

impl std::fmt::Display for OutputClosed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot write the reply")
    }
}

pub struct Session<'a> {
    pub transcript: Transcript,
    pub sequence: Sequence<'a>,
    prompter: Prompter<'a>,
    sampler: LlamaSampler,
    reply_limit: usize,
}

/// How a turn went.
pub struct Outcome {
    pub end: End,
    /// Tokens decoded before the reply began.
    pub read: usize,
    /// Old turns that had to leave the context.
    pub dropped: usize,
    pub first_token: Duration,
    /// `None` for a reply of one token.
    pub tokens_per_second: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Finished,
    Limit,
    ContextFull,
    Stopped,
}

impl<'a> Session<'a> {
    pub fn new(transcript: Transcript, sequence: Sequence<'a>, prompter: Prompter<'a>, args: &ChatArgs) -> Self {
        let sampler = sampler(&args.sampling, sequence.model.n_vocab(), sequence.capacity() as i32);
        Self { transcript, sequence, prompter, sampler, reply_limit: args.predict.try_into().unwrap_or(usize::MAX) }
    }

    /// Checks the template and that the document fits, and returns the tokens that come before any first question.
    pub fn opening(&mut self) -> Result<Vec<LlamaToken>> {
        let what = if self.transcript.document.is_some() { "the document" } else { "the system prompt" };
        let all = self.transcript.turns.len();
        self.ensure_plausible(what, self.transcript.document.as_deref().unwrap_or_default())?;
        let (mut one, other) = (self.prompt(all, "A")?, self.prompt(all, "1")?);
        self.ensure_fits(what, one.len(), LEAST_ROOM)?;
        one.truncate(one.iter().zip(&other).take_while(|(a, b)| a == b).count());
        Ok(one)
    }

    /// Decodes the opening now, so that the first question does not wait for it. Returns whether it got to the end.
    pub fn read_ahead(&mut self, opening: &[LlamaToken], work: &Stoppable) -> Result<bool> {
        self.sequence.apply(self.sequence.plan(opening))?;
        Ok(self.prefill(work)?.is_some())
    }

    /// Prints the reply to `question`, all but its [`end_line`].
    ///
    /// If it fails, or is stopped before the reply (`None`), the turn is not kept.
    pub fn ask(&mut self, question: &str, work: &Stoppable) -> Result<Option<Outcome>> {
        let started = Instant::now();
        self.ensure_plausible("the message", question)?;
        let turns = self.transcript.turns.len();
        self.make_room(question)?;
        let Some(read) = self.prefill(work)? else { return Ok(None) };
        let (first_token, mut tokens, mut printer) = (started.elapsed(), Vec::new(), Printer::new(io::stdout()));
        let end = self.generate(question, &mut tokens, &mut printer, work);
        let seconds = (started.elapsed() - first_token).as_secs_f64();
        let end = end.or_else(|error| end_line().and(Err(error)))?;
        let reply = printer.into_text();
        let dropped = turns - self.transcript.turns.len();
        self.transcript.turns.push(Turn { question: question.to_owned(), reply });
        let decodes = tokens.len().saturating_sub(usize::from(end != End::Finished));
        let tokens_per_second = (decodes > 0).then(|| decodes as f64 / seconds);
        Ok(Some(Outcome { end, read, dropped, first_token, tokens_per_second }))
    }

    /// Replaces the last reply. The old one stays unless there is a new one.
    pub fn ask_again(&mut self, work: &Stoppable) -> Result<Option<Outcome>> {
        let last = self.transcript.turns.pop().context("there is no reply yet to write again")?;
        let outcome = self.ask(&last.question, work);
        if !matches!(outcome, Ok(Some(_))) {
            self.transcript.turns.push(last);
        }
        outcome
    }

    /// Forgets the turns. A document stays in the cache.
    pub fn clear(&mut self) -> Result<()> {
        self.transcript.turns.clear();
        self.sampler.reset();
        if self.transcript.document.is_none() {
            self.sequence.clear();
            return Ok(());
        }
        let opening = self.opening()?;
        self.sequence.apply(self.sequence.plan(&opening))
    }

    fn generate(
        &mut self,
        question: &str,
        reply: &mut Vec<LlamaToken>,
        printer: &mut Printer<io::Stdout>,
        work: &Stoppable,
    ) -> Result<End> {
        while reply.len() < self.reply_limit {
            if self.sequence.len() >= self.sequence.capacity() {
                if self.transcript.turns.is_empty() {
                    return Ok(End::ContextFull);
                }
                self.drop_old_turns(question, reply)?;
            }
            while self.sequence.pending() > 0 {
                if work.is_stopped() {
                    return Ok(End::Stopped);
                }
                self.sequence.decode_batch()?;
            }
            let token = self.sampler.sample(&self.sequence.context, -1);
            if self.sequence.model.vocab().is_eog(token) {
                return Ok(End::Finished);
            }
            reply.push(token);
            self.sequence.push(token);
            printer.push(&self.sequence.spell(token)).context(OutputClosed)?;
        }
        Ok(End::Limit)
    }

    /// Decodes all pending tokens and returns how many that took, or `None` if it is stopped.
    fn prefill(&mut self, work: &Stoppable) -> Result<Option<usize>> {
        let (mut read, mut bar) = (0, None);
        while self.sequence.pending() > 0 && !work.is_stopped() {
            let total = read + self.sequence.pending();
            if total > self.sequence.context.n_batch() as usize {
                let bar = bar.get_or_insert_with(|| ui::tokens_bar("read", total as u64));
                bar.set_length(total as u64);
                bar.set_position(read as u64);
            }
            read += self.sequence.decode_batch()?;
        }
        Ok((!work.is_stopped()).then_some(read))
    }

    /// Makes the sequence the prompt for `question`, with room for at least one more token.
    fn make_room(&mut self, question: &str) -> Result<()> {
        let prompt = self.prompt(0, question)?;
        let plan = self.sequence.plan(&prompt);
        if plan.tokens.len() < self.sequence.capacity() {
            return self.sequence.apply(plan);
        }
        let alone = self.prompt(self.transcript.turns.len(), question)?.len();
        let what = if self.transcript.document.is_some() { "the document with the message" } else { "the message" };
        self.ensure_fits(what, alone, 1)?;
        self.drop_old_turns(question, &[])
    }

    /// Drops turns until the rest take at most half the room that they could have, so that this is seldom needed.
    fn drop_old_turns(&mut self, question: &str, reply: &[LlamaToken]) -> Result<()> {
        let (turns, capacity) = (self.transcript.turns.len(), self.sequence.capacity());
        let target = (self.prompt(turns, question)?.len() + reply.len()).midpoint(capacity);
        for skip in turns.min(1)..=turns {
            let prompt = [&self.prompt(skip, question)?, reply].concat();
            if prompt.len() > target && skip < turns {
                continue;
            }
            // The model's own spelling may be the longer one.
            let plan = self.sequence.plan_shift(&prompt);
            if plan.tokens.len() < capacity {
                self.transcript.turns.drain(..skip);
                return self.sequence.apply(plan);
            }
        }
        anyhow::bail!("the context of {capacity} tokens is full; use /clear or a larger -c")
    }

    fn prompt(&mut self, skip: usize, question: &str) -> Result<Vec<LlamaToken>> {
        self.prompter.tokens(self.transcript.messages(skip, question), self.transcript.date)
    }

    fn ensure_plausible(&self, what: &str, text: &str) -> Result<()> {
        let (bytes, capacity) = (text.len(), self.sequence.capacity());
        let fits = bytes <= capacity * MOST_BYTES_PER_TOKEN;
        ensure!(fits, "{what} has {bytes} bytes, too long for the context of {capacity} tokens; {}", self.advice());
        Ok(())
    }

    fn ensure_fits(&self, what: &str, tokens: usize, room: usize) -> Result<()> {
        let capacity = self.sequence.capacity();
        let fits = tokens + room <= capacity;
        ensure!(fits, "{what} takes {tokens} tokens, too long for the context of {capacity}; {}", self.advice());
        Ok(())
    }

    fn advice(&self) -> String {
        match self.sequence.model.n_ctx_train() as usize {
            most if most > self.sequence.capacity() => format!("shorten it, or raise -c (this model takes {most})"),
            _ => "shorten it, or use a model with a longer context".to_owned(),
        }
    }
}

/// Ends a reply.
pub fn end_line() -> Result<()> {
    writeln!(io::stdout()).context(OutputClosed)
}

/// In llama.cpp's order.
fn sampler(args: &SamplingArgs, vocabulary: i32, context: i32) -> LlamaSampler {
    let recent = if args.repeat_last_n < 0 { context } else { args.repeat_last_n };
    let penalties =
        LlamaSampler::penalties(vocabulary, recent, args.repeat_penalty, args.frequency_penalty, args.presence_penalty);
    if args.temp == 0.0 {
        return LlamaSampler::chain_simple([penalties, LlamaSampler::greedy()]);
    }
    LlamaSampler::chain_simple([
        penalties,
        LlamaSampler::top_k(args.top_k),
        LlamaSampler::top_p(args.top_p, 1),
        LlamaSampler::min_p(args.min_p, 1),
        LlamaSampler::temp(args.temp),
        // All ones asks llama.cpp for a random seed.
        LlamaSampler::dist(args.seed.try_into().unwrap_or(u32::MAX)),
    ])
}
