//! A C stream over an open file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::sync::Mutex;

use crate::os::files;
use crate::sync::lock;

/// Runs `work` on a stream that stands at `offset`, and leaves the file's own position as it was.
pub(super) fn with_stream<T>(mut file: &File, offset: u64, work: impl FnOnce(*mut libc::FILE) -> T) -> io::Result<T> {
    if let Some(own) = files::reopen(files::borrow(file)) {
        return run(own, offset, work);
    }
    // Duplicates share one position, as do all the assets of an app.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let position = file.stream_position()?;
    let result = run(file.try_clone()?, offset, work);
    file.seek(SeekFrom::Start(position))?;
    result
}

fn run<T>(mut file: File, offset: u64, work: impl FnOnce(*mut libc::FILE) -> T) -> io::Result<T> {
    file.seek(SeekFrom::Start(offset))?;
    let descriptor = files::into_descriptor(file)?;
    // SAFETY: the descriptor is ours, and is closed once: by itself, or with the stream.
    unsafe {
        let stream = libc::fdopen(descriptor, c"rb".as_ptr());
        if stream.is_null() {
            let error = io::Error::last_os_error();
            libc::close(descriptor);
            return Err(error);
        }
        let result = work(stream);
        libc::fclose(stream);
        Ok(result)
    }
}
