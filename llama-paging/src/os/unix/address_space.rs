//! Staying clear of `RLIMIT_AS` and `RLIMIT_DATA`.
//!
//! Rust and ggml abort when a small allocation fails. So each large one is refused while there is still a margin.

use std::io::Read;

use rustix::process::{Resource, getrlimit};

use super::pages::page_size;
use crate::error::{PagerError, Result};

/// What stays free for the allocations that nobody checks.
const MARGIN: u64 = 8 << 20;

pub(crate) fn is_limited() -> bool {
    limits().iter().any(Option::is_some)
}

/// Fails unless `bytes` more can be mapped with the margin left.
pub(crate) fn check(bytes: u64) -> Result<()> {
    match spare() {
        Some(spare) if spare < bytes.saturating_add(MARGIN) => Err(PagerError::OutOfMemory {
            bytes,
            cause: format!("the process's limit on address space leaves {spare} bytes"),
        }),
        _ => Ok(()),
    }
}

fn limits() -> [Option<u64>; 2] {
    [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current)
}

/// `None` without a limit, or where the system does not say what is mapped.
fn spare() -> Option<u64> {
    let [all_limit, data_limit] = Some(limits()).filter(|limits| limits.iter().any(Option::is_some))?;
    // On the stack, since there may be no memory to allocate.
    let mut text = [0; 256];
    let len = std::fs::File::open("/proc/self/statm").and_then(|mut file| file.read(&mut text)).ok()?;
    let field = |index| str::from_utf8(&text[..len]).ok()?.split_whitespace().nth(index)?.parse::<u64>().ok();
    let left = |limit: Option<u64>, index| Some(limit?.saturating_sub(field(index)? * page_size() as u64));
    left(all_limit, 0).into_iter().chain(left(data_limit, 5)).min()
}
