//! File descriptors that the kernel or systemd makes ready when memory is short.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// 150 ms of stall in 2 s. A process without privileges may only ask for multiples of 2 s.
const PSI_TRIGGER: &[u8] = b"some 150000 2000000\0";

/// What an event says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// Free memory may have changed.
    Look,
    /// This process or its cgroup waits for memory.
    Stall,
    /// Some process waits for memory, perhaps only under a limit of its own.
    SystemStall,
}

/// How an event is taken off its descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// A PSI trigger, which `poll` itself resets.
    Trigger,
    /// A file that is read again from its start.
    Counters,
    /// A socket, FIFO or eventfd, whose bytes are discarded.
    Stream,
}

#[derive(Debug)]
pub(crate) struct Watch {
    file: File,
    kind: Kind,
    pub meaning: Meaning,
}

impl Watch {
    pub fn psi(path: &Path, meaning: Meaning) -> io::Result<Self> {
        let mut file = open_both_ways(path)?;
        file.write_all(PSI_TRIGGER)?;
        Ok(Self { file, kind: Kind::Trigger, meaning })
    }

    /// Follows systemd's memory pressure protocol. `greeting` is the decoded `MEMORY_PRESSURE_WRITE`.
    pub fn systemd(path: &Path, greeting: &[u8]) -> io::Result<Self> {
        let file_type = fs::metadata(path)?.file_type();
        let mut watch = if file_type.is_socket() {
            Self::stream(UnixStream::connect(path)?, Meaning::Stall)?
        } else if file_type.is_fifo() {
            Self { file: open_both_ways(path)?, kind: Kind::Stream, meaning: Meaning::Stall }
        } else if !file_type.is_file() {
            return Err(io::Error::other("it is not a file, a FIFO or a socket"));
        } else if greeting.is_empty() {
            return Self::psi(path, Meaning::Stall);
        } else {
            Self { file: open_both_ways(path)?, kind: Kind::Trigger, meaning: Meaning::Stall }
        };
        watch.file.write_all(greeting)?;
        if file_type.is_fifo() {
            // Or the greeting would come back as the first event.
            watch.clear();
        }
        Ok(watch)
    }

    fn stream(socket: UnixStream, meaning: Meaning) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { file: OwnedFd::from(socket).into(), kind: Kind::Stream, meaning })
    }

    /// A cgroup v2 file such as `memory.events`.
    pub fn counters(path: &Path) -> io::Result<Self> {
        let mut watch = Self { file: File::open(path)?, kind: Kind::Counters, meaning: Meaning::Look };
        watch.clear();
        Ok(watch)
    }

    /// Subscribes to events of a cgroup v1, each given as a file of the cgroup and its argument.
    pub fn cgroup_events(cgroup: &Path, events: impl IntoIterator<Item = (&'static str, String)>) -> io::Result<Self> {
        let file = File::from(event_counter()?);
        let fd = file.as_raw_fd();
        let mut control = File::options().write(true).open(cgroup.join("cgroup.event_control"))?;
        for (name, argument) in events {
            let watched = File::open(cgroup.join(name))?;
            control.write_all(format!("{fd} {} {argument}\n", watched.as_raw_fd()).as_bytes())?;
        }
        Ok(Self { file, kind: Kind::Stream, meaning: Meaning::Look })
    }

    /// Takes what is waiting. Returns `false` if no event can come any more.
    fn clear(&mut self) -> bool {
        match self.kind {
            Kind::Trigger => true,
            Kind::Counters => self.file.rewind().and_then(|()| self.file.read_to_end(&mut Vec::new())).is_ok(),
            Kind::Stream => match self.file.read(&mut [0; 4096]) {
                Ok(count) => count > 0,
                Err(error) => matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted),
            },
        }
    }
}

/// Wakes a thread that is in [`wait`].
#[derive(Debug)]
pub(crate) struct Bell(UnixStream);

impl Bell {
    /// Also gives the watch that hears it.
    pub fn new() -> io::Result<(Self, Watch)> {
        let (bell, rung) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        Ok((Self(bell), Watch::stream(rung, Meaning::Look)?))
    }

    pub fn ring(&self) {
        // A full socket means that it has been rung already.
        let _ = (&self.0).write(&[0]);
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn event_counter() -> io::Result<OwnedFd> {
    use rustix::event::{EventfdFlags, eventfd};
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn event_counter() -> io::Result<OwnedFd> {
    Err(io::ErrorKind::Unsupported.into())
}

fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

fn poll_entry(fd: RawFd, kind: Kind) -> libc::pollfd {
    libc::pollfd { fd, events: if kind == Kind::Stream { libc::POLLIN } else { libc::POLLPRI }, revents: 0 }
}

/// Sleeps until `bell` rings, a watch fires or `timeout` passes. Returns what the watches said, and
/// removes those that have ended, which would else be ready for ever.
pub(crate) fn wait(bell: &mut Watch, watches: &mut Vec<Watch>, timeout: Option<Duration>) -> io::Result<Vec<Meaning>> {
    let all = watches.iter().chain([&*bell]);
    let mut entries: Vec<_> = all.map(|watch| poll_entry(watch.file.as_raw_fd(), watch.kind)).collect();
    let millis = timeout.map_or(-1, |timeout| timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX));
    // SAFETY: the pointer and the count are those of `entries`.
    if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, millis) } < 0 {
        let error = io::Error::last_os_error();
        return if error.kind() == io::ErrorKind::Interrupted { Ok(Vec::new()) } else { Err(error) };
    }
    bell.clear();

    let (mut events, mut meanings) = (entries.iter().map(|entry| entry.revents), Vec::new());
    watches.retain_mut(|watch| {
        let Some(events) = events.next().filter(|&events| events != 0) else { return true };
        // A changed cgroup file reports POLLERR, but a trigger does so only when its cgroup is gone.
        let alive = watch.clear() && (watch.kind != Kind::Trigger || events & libc::POLLERR == 0);
        if alive {
            meanings.push(watch.meaning);
        } else {
            tracing::debug!(?watch, "a source of memory pressure events has ended");
        }
        alive
    });
    Ok(meanings)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::process::Command;

    use super::*;

    fn ready(watches: &mut Vec<Watch>) -> Vec<Meaning> {
        let (_bell, rung) = UnixStream::pair().unwrap();
        wait(&mut Watch::stream(rung, Meaning::Look).unwrap(), watches, Some(Duration::ZERO)).unwrap()
    }

    #[test]
    fn a_socket_is_greeted_and_heard_until_it_closes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let mut watches = vec![Watch::systemd(&path, b"hello").unwrap()];
        let (mut manager, mut greeting) = (listener.accept().unwrap().0, [0; 5]);
        manager.read_exact(&mut greeting).unwrap();
        assert_eq!(&greeting, b"hello");

        assert_eq!(ready(&mut watches), []);
        manager.write_all(b"xx").unwrap();
        assert_eq!(ready(&mut watches), [Meaning::Stall]);
        assert_eq!(ready(&mut watches), []);
        manager.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!((ready(&mut watches), watches.len()), (vec![], 0));
    }

    #[test]
    fn a_fifo_outlives_its_writers_and_does_not_echo() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        let mut watches = vec![Watch::systemd(&path, b"hello").unwrap()];
        for _ in 0..2 {
            assert_eq!(ready(&mut watches), []);
            fs::write(&path, "x").unwrap();
            assert_eq!(ready(&mut watches), [Meaning::Stall]);
        }
    }

    #[test]
    fn a_file_gets_the_trigger_and_a_folder_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(ready(&mut vec![Watch::systemd(file.path(), b"").unwrap()]), []);
        assert_eq!(fs::read(file.path()).unwrap(), PSI_TRIGGER);
        let folder = tempfile::tempdir().unwrap();
        assert!(Watch::systemd(folder.path(), b"").unwrap_err().to_string().contains("not a file"));
    }
}
