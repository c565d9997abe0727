//! Hugging Face's HTTP interface for one repository, on loopback, with faults to order.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA256, digest};
use serde_json::json;

pub const REPO: &str = "some/model";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    files: Vec<(String, Vec<u8>)>,
    /// The file and the offset of every download.
    pub downloads: Vec<(String, usize)>,
    /// Answer everything with this status.
    pub status: Option<u16>,
    /// Hang up at this offset of a file.
    pub break_at: Option<usize>,
    pub ignore_range: bool,
    pub flip_a_bit: bool,
    /// Refuse whoever lacks this token.
    pub token: Option<&'static str>,
}

impl MockHub {
    pub fn new(files: Vec<(&str, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let files = files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::clone(&state) };
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| state.lock().unwrap().serve(stream)));
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let (status, headers, body) = self.answer(&head);
        let _ = write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
        let _ = stream.write_all(&body);
    }

    fn answer(&mut self, head: &[String]) -> (u16, String, Vec<u8>) {
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let empty = |status, headers: String| (status, headers + "content-length: 0\r\n", Vec::new());
        let refusal = (header("authorization: Bearer ") != self.token).then_some(401);
        if let Some(status) = self.status.or(refusal) {
            return empty(status, String::new());
        }
        let path = head[0].split(' ').nth(1).unwrap().replace("%20", " ");
        if path == format!("/api/models/{REPO}/revision/main") {
            let siblings: Vec<_> = self.files.iter().map(|(name, _)| json!({ "rfilename": name })).collect();
            return (200, String::new(), json!({ "sha": COMMIT, "siblings": siblings }).to_string().into());
        }
        let Some((name, bytes)) = self.files.iter().find(|(name, _)| path.ends_with(&format!("/{name}"))) else {
            return empty(404, String::new());
        };
        // As on the real hub, a redirect to storage carries the size and the checksum.
        if path.starts_with(&format!("/{REPO}/resolve/{COMMIT}/")) {
            let etag: String = digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            let location = format!("http://{}/storage/{}", header("host: ").unwrap(), name.replace(' ', "%20"));
            let size = bytes.len();
            return empty(
                302,
                format!("location: {location}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n"),
            );
        }
        let range = header("range: bytes=").filter(|_| !self.ignore_range);
        let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        let mut body = bytes[start..self.break_at.unwrap_or(bytes.len())].to_vec();
        if self.flip_a_bit {
            body[0] ^= 1;
        }
        self.downloads.push((name.clone(), start));
        (if start > 0 { 206 } else { 200 }, format!("content-length: {}\r\n", bytes.len() - start), body)
    }
}
