//! Figures about turns and memory, in words.

use std::fmt::Write;
use std::fs;
use std::time::Duration;

use indicatif::HumanBytes;
use llama_paging::{EvictReport, Pager};

use super::sequence::Sequence;
use super::session::{End, Outcome};

/// The line after a reply.
pub fn turn(outcome: &Outcome, sequence: &Sequence, pager: &Pager) -> String {
    let mut parts = vec![format!("first token {}", seconds(outcome.first_token))];
    parts.extend(outcome.tokens_per_second.map(|speed| format!("{speed:.1} tokens/s")));
    parts.push(format!("read {}", outcome.read));
    parts.push(format!("context {}/{}", sequence.len(), sequence.capacity()));
    parts.push(format!("memory {}", HumanBytes(pager.stats().resident_bytes)));
    match outcome.dropped {
        0 => {}
        1 => parts.push("dropped the oldest turn".to_owned()),
        turns => parts.push(format!("dropped the oldest {turns} turns")),
    }
    let end = match outcome.end {
        End::Finished => None,
        End::Limit => Some("cut off by -n"),
        End::ContextFull => Some("cut off: this turn fills the context"),
        End::Stopped => Some("stopped"),
    };
    parts.extend(end.map(str::to_owned));
    format!("[{}]", parts.join(", "))
}

/// `process_before` is [`process_bytes`] from before the eviction.
pub fn eviction(report: &EvictReport, process_before: Option<u64>) -> String {
    let change = |before, after| format!("{} -> {}", HumanBytes(before), HumanBytes(after));
    let mut line = format!("memory {}", change(report.resident_before, report.resident_after));
    if let Some((before, after)) = process_before.zip(process_bytes()) {
        let _ = write!(line, " (whole process {})", change(before, after));
    }
    format!("{line}, wrote {} in {}", HumanBytes(report.written_bytes), seconds(report.elapsed))
}

pub fn stats(pager: &Pager, sequence: &Sequence) -> String {
    let stats = pager.stats();
    let sizes = [
        ("resident", Some(stats.resident_bytes)),
        ("  weights", Some(stats.weight_bytes)),
        ("  KV cache", Some(stats.kv_bytes)),
        ("  compressed KV", Some(stats.compressed_bytes)),
        ("  scratch", Some(stats.scratch_bytes)),
        ("  page cache", Some(stats.page_cache_bytes)),
        ("on the device", Some(stats.device_bytes).filter(|&bytes| bytes > 0)),
        ("only on flash", Some(stats.flash_bytes)),
        ("working set", Some(stats.working_set_bytes)),
        ("budget", pager.budget()),
        ("whole process", process_bytes()),
        ("KV store", Some(stats.store_bytes)),
        ("read", Some(stats.bytes_read)),
        ("written", Some(stats.bytes_written)),
    ];
    let row = |name: &str, value: String| format!("{name:16}{value:>12}");
    let size = |name, bytes| row(name, HumanBytes(bytes).to_string());
    let mut rows: Vec<_> = sizes.into_iter().filter_map(|(name, bytes)| Some(size(name, bytes?))).collect();
    rows.push(row("stalled", seconds(stats.stalled)));
    rows.push(row("context", format!("{}/{}", sequence.len(), sequence.capacity())));
    rows.extend(pager.unpaged().iter().map(|part| format!("{}  {}", size("not paged", part.bytes), part.reason)));
    rows.join("\n")
}

/// The resident set, as the kernel counts it.
pub fn process_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

pub fn seconds(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.2} s", duration.as_secs_f64()),
    }
}
