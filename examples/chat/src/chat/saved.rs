//! `--conversation`: the chat on flash, saved after every change and resumed at the start.

use anyhow::{Context, Result};
use llama_paging::{Conversations, PagerError};
use serde::{Deserialize, Serialize};

use super::session::Session;
use super::transcript::Transcript;
use crate::ui;

/// A folder has one chat.
pub const NAME: &str = "chat";
const UNREADABLE: &str = "cannot resume the conversation (another folder starts a new one)";

/// What is saved beside the cache. The text is enough to rebuild that, for any model.
#[derive(Serialize, Deserialize)]
struct Metadata<T> {
    transcript: T,
    /// How many of the saved tokens the cache holds.
    decoded: usize,
}

pub fn save(store: Conversations, session: &mut Session) -> Result<()> {
    let metadata = Metadata { transcript: &session.transcript, decoded: session.sequence.decoded() };
    let (metadata, tokens) = (serde_json::to_vec(&metadata)?, session.sequence.tokens().to_vec());
    let saved = store.save(&mut session.sequence.context, 0, NAME, &tokens, &metadata);
    saved.map(drop).context("cannot save the conversation")
}

/// Returns whether a cache was resumed. A document or a system prompt that `session` has replaces the saved one.
pub fn resume(store: Conversations, session: &mut Session) -> Result<bool> {
    let (conversation, cache_error) = match store.resume(&mut session.sequence.context, 0, NAME) {
        Ok(conversation) => (conversation, None),
        Err(PagerError::NoSuchConversation(_)) => return Ok(false),
        // The next save would overwrite what a later release wrote.
        Err(error @ PagerError::NewerVersion { .. }) => return Err(error).context(UNREADABLE),
        Err(error) => (store.history(NAME).context(UNREADABLE)?, Some(error)),
    };
    let Metadata::<Transcript> { transcript: saved, decoded } =
        serde_json::from_slice(&conversation.metadata).context("another program saved it").context(UNREADABLE)?;

    let given = &mut session.transcript;
    let parts = [("document", &mut given.document, saved.document), ("system prompt", &mut given.system, saved.system)];
    for (what, given, saved) in parts {
        match given {
            None => *given = saved,
            Some(_) if *given == saved => {}
            Some(_) => ui::note(format_args!("the {what} has changed, so the conversation will be read again")),
        }
    }
    (given.date, given.turns) = (saved.date, saved.turns);

    let turns = match given.turns.len() {
        1 => "1 turn".to_owned(),
        turns => format!("{turns} turns"),
    };
    match &cache_error {
        None => {
            ui::note(format_args!("resumed {turns}, {} tokens", conversation.tokens.len()));
            session.sequence.adopt(conversation.tokens, decoded);
        }
        Some(error) => ui::note(format_args!("resumed {turns}; rebuilding the cache from the text, because {error}")),
    }
    Ok(cache_error.is_none())
}
