//! Progress, targets and plots.

pub(crate) mod plot;
mod svg;
pub(crate) mod target;
pub(crate) mod timeline;

use std::fs;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::args::Common;

/// A bar on a terminal, and a line for each step elsewhere.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}")?.progress_chars("=> ");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        // Seldom, so that drawing does not disturb what is timed.
        bar.enable_steady_tick(Duration::from_secs(1));
        Ok(Self(bar))
    }

    pub fn say(&self, doing: impl Into<String>) {
        let doing = doing.into();
        self.log(&doing);
        self.0.set_message(doing);
    }

    /// Prints a line, but only where there is no bar.
    pub fn log(&self, line: &str) {
        if self.0.is_hidden() {
            // Progress that nobody reads is no reason to stop.
            let _ = writeln!(io::stderr(), "{:>4} s  {line}", self.0.elapsed().as_secs());
        }
    }

    /// Prints a line, above the bar if there is one.
    pub fn show(&self, line: &str) {
        self.log(line);
        self.0.println(line);
    }

    pub fn advance(&self) {
        self.0.inc(1);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Prints the tables or the JSON, and writes both and the plots into `--out`.
pub(crate) fn publish(
    args: &Common,
    name: &str,
    tables: String,
    results: &impl Serialize,
    plots: Vec<(&str, String)>,
) -> Result<()> {
    let json = serde_json::to_string_pretty(results)? + "\n";
    let printed = io::stdout().write_all(if args.json { &json } else { &tables }.as_bytes());
    if let Some(folder) = &args.out {
        let plots = plots.into_iter().map(|(name, svg)| (format!("{name}.svg"), svg));
        for (file, text) in [(format!("{name}.md"), tables), (format!("{name}.json"), json)].into_iter().chain(plots) {
            let path = folder.join(file);
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    printed.context("cannot print the results")
}
