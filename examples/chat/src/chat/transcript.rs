//! What has been said, as text.

use serde::{Deserialize, Serialize};

use super::template::Message;

#[derive(Serialize, Deserialize)]
pub struct Transcript {
    /// When the conversation began, in Unix time.
    pub date: i64,
    pub system: Option<String>,
    /// The text of all `-f` files.
    pub document: Option<String>,
    /// The turns that are still in the context.
    pub turns: Vec<Turn>,
}

#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub question: String,
    pub reply: String,
}

impl Transcript {
    /// The messages that lead to the reply to `question`, without the `skip` oldest turns.
    ///
    /// The document opens whichever question comes first. It thus stays in place when turns are dropped, and needs
    /// no role that a template may lack.
    pub fn messages(&self, skip: usize, question: &str) -> Vec<Message> {
        let message = |role, content: &str| Message { role, content: content.to_owned() };
        // Mistral's templates refuse an empty reply, which would fail every later turn.
        let reply = |turn: &Turn| message("assistant", if turn.reply.trim().is_empty() { "..." } else { &turn.reply });
        let mut messages: Vec<_> = self.turns[skip..]
            .iter()
            .flat_map(|turn| [message("user", &turn.question), reply(turn)])
            .chain([message("user", question)])
            .collect();
        if let Some(document) = &self.document {
            messages[0].content.insert_str(0, &format!("{document}\n\n"));
        }
        if let Some(system) = &self.system {
            messages.insert(0, message("system", system));
        }
        messages
    }
}
