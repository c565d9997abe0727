//! PSI, systemd's protocol, and the events of control groups.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};

use super::{Kind, Meaning, Watch};

/// 150 ms of stall in 2 s. A process without privileges may only ask for multiples of 2 s.
const PSI_TRIGGER: &[u8] = b"some 150000 2000000\0";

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

    /// A cgroup v2 file such as `memory.events`.
    pub fn counters(path: &Path) -> io::Result<Self> {
        let mut watch = Self { file: File::open(path)?, kind: Kind::Counters, meaning: Meaning::Look };
        watch.clear();
        Ok(watch)
    }

    /// Subscribes to events of a cgroup v1, each given as a file of the cgroup and its argument.
    pub fn cgroup_events(cgroup: &Path, events: impl IntoIterator<Item = (&'static str, String)>) -> io::Result<Self> {
        let file = File::from(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let fd = file.as_raw_fd();
        let mut control = File::options().write(true).open(cgroup.join("cgroup.event_control"))?;
        for (name, argument) in events {
            let watched = File::open(cgroup.join(name))?;
            control.write_all(format!("{fd} {} {argument}\n", watched.as_raw_fd()).as_bytes())?;
        }
        Ok(Self { file, kind: Kind::Stream, meaning: Meaning::Look })
    }
}

/// Whether `path` is a file of a cgroup v2 that this process is not in, where `root` is `/`.
pub(crate) fn is_of_another_cgroup(root: &Path, path: &Path) -> bool {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
    let watched = path.parent().and_then(|folder| folder.strip_prefix(root.join("sys/fs/cgroup")).ok());
    own.zip(watched).is_some_and(|(own, watched)| !Path::new(own).starts_with(watched))
}

fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixListener;
    use std::process::Command;
    use std::time::Duration;

    use super::*;
    use crate::os::watch::wait;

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
