//! What a line of input asks for.

use anyhow::{Result, anyhow, bail};

use crate::size::Size;

/// Each command's name, argument and purpose, for `/help` and completion.
pub const COMMANDS: [(&str, &str, &str); 7] = [
    ("/evict", "[SIZE]", "give memory back, keeping SIZE (512M, 1.5GiB, 40%) or nothing"),
    ("/stats", "", "show where the memory is"),
    ("/memory", "", "draw layers against KV blocks, by tier"),
    ("/regen", "", "write the last reply again"),
    ("/clear", "", "forget the conversation, but not the document or the system prompt"),
    ("/help", "", "show this"),
    ("/exit", "", "leave, as Ctrl-D does"),
];

const KEYS: &str = "\
Ctrl-C stops a reply. Up, Down and Ctrl-R go through earlier lines.
For several lines, paste them, press Alt-Enter, or put them between \"\"\" and \"\"\".
To send a message that looks like a command, start it with a space.";

#[derive(Debug, PartialEq)]
pub enum Request<'a> {
    Nothing,
    Say(&'a str),
    Evict(Size),
    Stats,
    Memory,
    Regen,
    Clear,
    Help,
    Exit,
}

impl<'a> Request<'a> {
    pub fn parse(line: &'a str) -> Result<Self> {
        let line = line.trim_end();
        let (word, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        // "/usr/bin is what?" and pasted code are messages.
        let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphabetic() || c == '?');
        let Some(name) = word.strip_prefix('/').filter(is_name).filter(|_| !line.contains('\n')) else {
            let text = if line.contains('\n') { line.trim_start_matches('\n') } else { line.trim_start() };
            return Ok(if text.is_empty() { Self::Nothing } else { Self::Say(text) });
        };
        let request = match &*name.to_lowercase() {
            "evict" if argument.is_empty() => Self::Evict(Size::Bytes(0)),
            "evict" => return argument.parse().map(Self::Evict).map_err(|error| anyhow!("{line}: {error}")),
            "stats" => Self::Stats,
            "memory" => Self::Memory,
            "regen" => Self::Regen,
            "clear" => Self::Clear,
            "help" | "?" | "" => Self::Help,
            "exit" | "quit" | "bye" => Self::Exit,
            _ => bail!("there is no command {word}; /help lists them"),
        };
        if !argument.is_empty() {
            bail!("{word} takes no argument");
        }
        Ok(request)
    }
}

pub fn help() -> String {
    let lines = COMMANDS.map(|(name, argument, purpose)| format!("{:15}{purpose}\n", format!("{name} {argument}")));
    format!("{}\n{KEYS}", lines.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_told_from_messages() {
        let requests = [
            (" \t", Request::Nothing),
            ("/evict", Request::Evict(Size::Bytes(0))),
            ("/Evict  2 gb ", Request::Evict(Size::Bytes(2_000_000_000))),
            ("/usr/bin is what?", Request::Say("/usr/bin is what?")),
            (" /clear", Request::Say("/clear")),
            ("/clear\nthe table", Request::Say("/clear\nthe table")),
            ("  indented\n  code", Request::Say("  indented\n  code")),
        ];
        for (line, request) in requests {
            assert_eq!(Request::parse(line).unwrap(), request);
        }
        assert!(["/evcit", "/evict lots", "/clear all"].iter().all(|line| Request::parse(line).is_err()));
    }

    #[test]
    fn every_listed_command_exists() {
        for (name, _, _) in COMMANDS {
            assert!(!matches!(Request::parse(name).unwrap(), Request::Say(_)), "{name}");
        }
    }
}
