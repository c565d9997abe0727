//! Keeps llama.cpp's log off the screen, and keeps its first error: that is the only account of a failed call.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::sync::Mutex;

use llama_paging::{LogOptions, send_logs_to_tracing};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::ui;

static FIRST_ERROR: Mutex<Option<String>> = Mutex::new(None);

pub fn install(verbose: bool) {
    send_logs_to_tracing(LogOptions::default());
    let _ = tracing::subscriber::set_global_default(Log { verbose, warned: Mutex::default() });
}

/// The first error that was logged since the last call.
pub fn take_error() -> Option<String> {
    FIRST_ERROR.lock().ok()?.take()
}

struct Log {
    verbose: bool,
    /// The pager warns about every unit that a bad file costs it. People need to hear it once.
    warned: Mutex<HashSet<String>>,
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= if self.verbose { Level::DEBUG } else { Level::WARN }
    }

    fn event(&self, event: &Event<'_>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let level = *event.metadata().level();
        if self.verbose {
            ui::note(format_args!("{level} {message}{fields}"));
        } else if level == Level::WARN
            && event.metadata().target().starts_with("llama_paging")
            && self.warned.lock().is_ok_and(|mut warned| warned.insert(message.clone()))
        {
            ui::note(format_args!("warning: {message}{fields}"));
        }
        if let (Level::ERROR, Ok(mut first)) = (level, FIRST_ERROR.lock()) {
            first.get_or_insert_with(|| message.trim_matches('"').to_owned());
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
