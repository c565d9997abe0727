//! File descriptors that become ready when memory is short.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux;

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use linux::is_of_another_cgroup;

/// What an event says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// Free memory may have changed.
    Look,
    /// This process or its cgroup waits for memory.
    Stall,
    /// Some process waits for memory, perhaps only under a limit of its own.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    SystemStall,
}

/// How an event is taken off its descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), expect(dead_code))]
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
    #[cfg(target_vendor = "apple")]
    level: Option<super::dispatch::PressureSource>,
}

impl Watch {
    fn stream(socket: UnixStream, meaning: Meaning) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            file: OwnedFd::from(socket).into(),
            kind: Kind::Stream,
            meaning,
            #[cfg(target_vendor = "apple")]
            level: None,
        })
    }

    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    pub fn low_memory() -> io::Result<Self> {
        #[cfg(target_vendor = "apple")]
        {
            let (bell, watch) = Bell::new()?;
            Ok(Self { level: Some(super::dispatch::PressureSource::new(bell)?), ..watch })
        }
        #[cfg(not(target_vendor = "apple"))]
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether it stands for a level of pressure, and that is raised now.
    pub fn is_raised(&self) -> bool {
        #[cfg(target_vendor = "apple")]
        {
            self.level.as_ref().is_some_and(|level| level.is_raised())
        }
        #[cfg(not(target_vendor = "apple"))]
        false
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
pub(crate) struct Bell {
    socket: UnixStream,
    /// A write to a socket whose other end has closed raises `SIGPIPE`, which an app that is not Rust's may not ignore.
    _other_end: UnixStream,
}

impl Bell {
    /// Also gives the watch that hears it.
    pub fn new() -> io::Result<(Self, Watch)> {
        let (bell, rung) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        Ok((Self { socket: bell, _other_end: rung.try_clone()? }, Watch::stream(rung, Meaning::Look)?))
    }

    pub fn ring(&self) {
        // A full socket means that it has been rung already.
        let _ = (&self.socket).write(&[0]);
    }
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
