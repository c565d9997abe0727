//! `llama-paging chat`: sets everything up, then answers line by line.

mod command;
mod engine;
mod input;
mod interrupt;
mod limits;
mod memory_map;
mod printer;
mod prompt;
mod report;
mod reuse;
mod saved;
mod sequence;
mod session;
mod template;
mod transcript;

use std::ops::ControlFlow;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use llama_paging::model::LlamaModel;
use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging::token::LlamaToken;
use llama_paging::{Conversations, Pager};

use self::command::Request;
use self::engine::Engine;
use self::input::Input;
use self::interrupt::Interrupt;
use self::prompt::Prompter;
use self::sequence::Sequence;
use self::session::{End, Outcome, OutputClosed, Session};
use self::transcript::Transcript;
use crate::args::{ChatArgs, MemoryArgs};
use crate::{logs, text, ui};

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub fn run(args: &ChatArgs) -> Result<ExitCode> {
    logs::install(args.verbose);
    // Files come first: a mistyped name should not have to wait for a download.
    let documents = args.file.iter().map(|path| text::read_file(path)).collect::<Result<Vec<_>>>()?;
    let template = args.model.chat_template_file.as_deref().map(text::read_file).transpose()?;
    let transcript = Transcript {
        date: chrono::Utc::now().timestamp(),
        system: args.system_prompt.clone(),
        document: (!documents.is_empty()).then(|| documents.join("\n\n")),
        turns: Vec::new(),
    };

    let engine = Engine::load(&args.model, &args.device, &args.memory)?;
    let _monitor = monitor(&engine.pager, &args.memory)?;
    let prompter = Prompter::new(&engine.model, &template.unwrap_or_else(|| own_template(&engine.model)))?;
    let sequence = Sequence::new(&engine, engine.new_context(&args.model)?);
    let mut session = Session::new(transcript, sequence, prompter, args);
    ui::note(format_args!("{}, context of {} tokens", engine.description, session.sequence.capacity()));
    let store = args.memory.conversation.is_some().then(|| engine.pager.conversations()).transpose()?;
    let is_resumed = store.map_or(Ok(false), |store| saved::resume(store, &mut session))?;
    let opening = session.opening()?;

    let input = Input::open(&engine.pager, !args.no_history)?;
    if input.is_terminal() && !is_resumed {
        engine.wait_for_weights()?;
    }
    let interrupt = Interrupt::install(!input.is_terminal())?;
    let mut chat = Chat { engine: &engine, store, session, input, interrupt, stops: 0 };
    chat.start(&opening)?;
    chat.converse()
}

struct Chat<'a> {
    engine: &'a Engine,
    store: Option<Conversations<'a>>,
    session: Session<'a>,
    input: Input,
    interrupt: Interrupt,
    /// How many replies in a row Ctrl-C has stopped.
    stops: u32,
}

impl Chat<'_> {
    fn start(&mut self, opening: &[LlamaToken]) -> Result<()> {
        if self.session.transcript.document.is_some() && self.session.sequence.len() == 0 {
            let started = Instant::now();
            if self.session.read_ahead(opening, &self.interrupt.begin())? {
                let time = report::seconds(started.elapsed());
                ui::note(format_args!("read the document: {} tokens in {time}", opening.len()));
            } else {
                ensure!(self.input.is_terminal(), "stopped while reading the document");
                ui::note("stopped; the rest of the document is read with your first message");
            }
            self.save().unwrap_or_else(|error| ui::error(&error));
        }
        if self.input.is_terminal() {
            ui::note("type a message, or /help");
        }
        Ok(())
    }

    /// A line that fails does not end the chat, but a script can tell from the exit status.
    fn converse(&mut self) -> Result<ExitCode> {
        let mut status = ExitCode::SUCCESS;
        while let Some(line) = self.input.next()? {
            match Request::parse(&line).and_then(|request| self.serve(request)) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => break,
                Err(error) if error.is::<OutputClosed>() => return Err(error),
                Err(error) => {
                    ui::error(&error);
                    status = if self.input.is_terminal() { status } else { ExitCode::FAILURE };
                }
            }
            // A pipe may never leave a pause in which Ctrl-C would end the program.
            if self.stops > 1 && !self.input.is_terminal() {
                return Ok(ExitCode::from(INTERRUPTED));
            }
        }
        Ok(status)
    }

    fn serve(&mut self, request: Request) -> Result<ControlFlow<()>> {
        // Only what is logged from here on can explain a failure.
        logs::take_error();
        match request {
            Request::Nothing => {}
            Request::Say(text) => {
                let outcome = self.session.ask(text, &self.interrupt.begin())?;
                self.end_turn(outcome.as_ref())?;
            }
            Request::Regen => {
                let outcome = self.session.ask_again(&self.interrupt.begin())?;
                self.end_turn(outcome.as_ref())?;
            }
            Request::Clear => {
                self.session.clear()?;
                self.save()?;
                ui::note("the conversation is cleared");
            }
            Request::Evict(scope, keep) => limits::evict(self.engine, scope, keep)?,
            Request::ShowBudget(scope) => limits::show_budget(self.engine, scope)?,
            Request::SetBudget(scope, budget) => limits::set_budget(self.engine, scope, budget)?,
            Request::Stats => ui::show(report::stats(self.engine, &self.session.sequence)),
            Request::Memory => ui::show(memory_map::draw(self.engine)),
            Request::Help => ui::show(command::help()),
            Request::Exit => return Ok(ControlFlow::Break(())),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn end_turn(&mut self, outcome: Option<&Outcome>) -> Result<()> {
        self.stops = if outcome.is_none_or(|outcome| outcome.end == End::Stopped) { self.stops + 1 } else { 0 };
        let Some(outcome) = outcome else {
            ui::note("[stopped before the reply; the conversation is as it was]");
            return Ok(());
        };
        // In this order, a script that has seen the end of a reply knows that the turn is on flash.
        let saved = self.save();
        session::end_line()?;
        ui::note(report::turn(outcome, &self.session.sequence, self.engine));
        saved
    }

    fn save(&mut self) -> Result<()> {
        self.store.map_or(Ok(()), |store| saved::save(store, &mut self.session))
    }
}

fn own_template(model: &LlamaModel) -> String {
    model.chat_template(None).ok().and_then(|template| template.to_string().ok()).unwrap_or_else(|| {
        ui::note("this model has no chat template, so it gets ChatML; --chat-template-file gives another");
        template::CHATML.to_owned()
    })
}

fn monitor(pager: &Pager, args: &MemoryArgs) -> Result<Option<Monitor>> {
    let config = args.idle.map_or_else(MonitorConfig::new, |idle| MonitorConfig::new().with_idle_timeout(idle));
    let monitor = (!args.no_monitor).then(|| Monitor::start(pager, config));
    monitor.transpose().context("cannot watch for memory pressure (--no-monitor does without)")
}
