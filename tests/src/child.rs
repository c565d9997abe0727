//! Running a test in a process of its own, for what a process reads once or cannot undo.

use std::process::Command;

/// The command that runs one test of this binary. The caller sets a variable by which the test knows the child.
pub fn test_in_child(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the test binary has a path"));
    command.args(["--exact", name, "--nocapture"]);
    command
}

/// Runs a command from [`test_in_child`], and panics unless its test was found and passed.
#[track_caller]
pub fn assert_passes(command: &mut Command) {
    let output = command.output().expect("the child starts");
    let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && report.contains("1 passed"), "{}\n{report}{errors}", output.status);
}
