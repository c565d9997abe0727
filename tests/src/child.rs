//! Running a test in a process of its own, for what a process reads once or cannot undo.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::{exclusive, scratch};

const CASE: &str = "LLAMA_PAGING_TEST_CASE";
const FOLDER: &str = "LLAMA_PAGING_TEST_FOLDER";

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

/// Ends this process, on Unix with `SIGALRM`, unless it has ended long before. The limit only keeps a failure from being a hang.
pub(crate) fn guard_against_hanging() {
    #[cfg(unix)]
    // SAFETY: no preconditions.
    unsafe {
        libc::alarm(90)
    };
    #[cfg(windows)]
    std::thread::spawn(|| {
        std::thread::sleep(std::time::Duration::from_secs(300));
        std::process::abort()
    });
}

fn this_test_in_child(case: &str, folder: &Path) -> Command {
    // The harness names each test's thread after the test.
    let mut command = test_in_child(std::thread::current().name().expect("this is a test's own thread"));
    command.env(CASE, case).env(FOLDER, folder);
    command
}

/// Runs the calling test again in a child, where [`child_case`] gives `case` and `folder`.
pub fn run_case(case: &str, folder: &Path, variables: &[(&str, &str)]) -> Output {
    this_test_in_child(case, folder).envs(variables.iter().copied()).output().expect("the child starts")
}

/// The arguments of [`run_case`], if this process is its child. The child is then ended if it hangs.
pub fn child_case() -> Option<(String, PathBuf)> {
    let found = (std::env::var(CASE).ok()?, std::env::var_os(FOLDER)?.into());
    guard_against_hanging();
    Some(found)
}

/// Runs the body of a test in a child, with [`exclusive`] held and a scratch folder, so that a crash or a hang fails
/// this test alone.
#[track_caller]
pub fn in_own_process(test: impl FnOnce(&Path)) {
    let _exclusive = exclusive();
    in_child(test);
}

/// [`in_own_process`] for a test that holds [`exclusive`] already.
#[track_caller]
pub fn in_child(test: impl FnOnce(&Path)) {
    match child_case() {
        Some((_, folder)) => test(&folder),
        None => assert_passes(&mut this_test_in_child("all", scratch().path())),
    }
}
