//! The chat on a pseudo-terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use llama_paging_models::Family;
use llama_paging_tests::real_model_path;
use nix::pty::{Winsize, openpty};

use crate::user::{User, figure, stat, tiny};

const PATIENCE: Duration = Duration::from_secs(60);
/// The editor turns bracketed paste on once it is ready for keys.
const READY: &str = "\x1b[?2004h";

struct Terminal {
    child: Child,
    keys: File,
    output: Receiver<u8>,
}

impl Terminal {
    /// Runs `chat` with a terminal that controls it, so that Ctrl-C is a signal.
    fn open(user: &User, chat: &Command, environment: &[(&str, &str)]) -> Self {
        let pty = openpty(&Winsize { ws_row: 50, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut command = user.command("setsid");
        command.arg("--ctty").arg(chat.get_program()).args(chat.get_args());
        command.env("TERM", "xterm").envs(environment.iter().copied()).stdin(end()).stdout(end()).stderr(end());
        let (keys, (sender, output)) = (File::from(pty.master), mpsc::channel());
        let screen = std::io::BufReader::new(keys.try_clone().unwrap());
        thread::spawn(move || screen.bytes().map_while(Result::ok).try_for_each(|byte| sender.send(byte)));
        Self { child: command.spawn().unwrap(), keys, output }
    }

    /// Types `keys` and returns what appears, up to `text`.
    #[track_caller]
    fn type_until(&mut self, keys: &str, text: &str) -> String {
        self.keys.write_all(keys.as_bytes()).unwrap();
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            let byte = self.output.recv_timeout(PATIENCE);
            assert!(byte.is_ok(), "no {text:?} after {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
        String::from_utf8(seen).unwrap()
    }

    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.type_until(&format!("{keys}\r"), READY)
    }

    /// Asks for `/stats` until the resident weights are as wanted.
    #[track_caller]
    fn wait_for_weights(&mut self, wanted: impl Fn(f64) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !wanted(stat(&self.enter("/stats"), "weights", 0)) {
            assert!(Instant::now() < deadline, "{}", self.enter("/stats"));
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn ready(user: &User, chat: &Command) -> Terminal {
    let mut terminal = Terminal::open(user, chat, &[]);
    terminal.type_until("", READY);
    terminal
}

#[test]
fn ctrl_c_stops_the_reply_and_keeps_the_conversation() {
    let user = User::new();
    // Tokens drawn almost evenly make a reply that does not end by itself.
    let endless = user.chat_with(&real_model_path(), "--temp 100 --top-k 0 --top-p 1 --min-p 0 --seed 1");
    let mut terminal = ready(&user, &endless);
    let [first, second] = [(); 2].map(|()| {
        terminal.type_until("half a line\x03", READY);
        terminal.type_until("Go\r", "Go");
        terminal.type_until("", " ");
        let line = terminal.type_until("\x03", READY);
        assert!(line.contains("stopped]"), "{line}");
        (figure(&line, "read"), figure(&line, "context"))
    });
    assert!(second.0 < 16 && second.1 > first.1, "{first:?}, then {second:?}");
    terminal.keys.write_all(b"\x04").unwrap();
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn several_lines_are_one_turn_and_are_remembered() {
    let user = User::new();
    let chat = user.chat_with(&tiny(Family::Llama), "-n 0");
    let mut terminal = ready(&user, &chat);
    let mut read = |keys| {
        terminal.enter("/cl\t");
        figure(&terminal.enter(keys), "read")
    };
    let pasted = read("\x1b[200~one\rtwo\x1b[201~");
    assert_eq!([read("\"\"\"one\rtwo\"\"\""), read("one\x1b\rtwo")], [pasted; 2]);
    assert_ne!(read("two"), pasted);
    drop(terminal);

    let history = fs::metadata(user.path(".local/state/llama-paging/history")).unwrap();
    assert_eq!(history.permissions().mode() & 0o777, 0o600);
    assert!(ready(&user, &chat).enter("\x1b[A").contains("two"));
}

#[test]
fn typing_brings_the_model_back() {
    let user = User::new();
    let mut terminal = ready(&user, &user.chat_with(&tiny(Family::Llama), "--no-monitor"));
    let loaded = stat(&terminal.enter("/stats"), "weights", 0);
    terminal.enter("/evict");
    assert!(stat(&terminal.enter("/stats"), "weights", 0) < loaded / 10.0);
    terminal.type_until("Hello\x03", READY);
    terminal.wait_for_weights(|bytes| bytes >= loaded);
}

#[test]
fn an_idle_chat_gives_its_memory_back() {
    let user = User::new();
    let mut terminal = ready(&user, &user.chat_with(&tiny(Family::Llama), "-n 2 --idle 200ms"));
    terminal.enter("Hello");
    terminal.wait_for_weights(|bytes| bytes < 100_000.0);
    assert!(terminal.enter("Again").contains("first token"));
}

#[test]
fn no_color_is_respected() {
    let user = User::new();
    let has_styles = |environment| {
        let mut terminal = Terminal::open(&user, &user.chat_with(&tiny(Family::Llama), "-n 0"), environment);
        let screen = [terminal.type_until("", READY), terminal.enter("Hi"), terminal.enter("/memory")].concat();
        screen.split("\x1b[").skip(1).any(|code| code.trim_start_matches(|c: char| c.is_numeric()).starts_with('m'))
    };
    assert!(has_styles(&[]) && !has_styles(&[("NO_COLOR", "1")]));
}
