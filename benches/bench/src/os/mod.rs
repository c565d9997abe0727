//! What the operating system says, without asking the pager.

pub(crate) mod cgroup;
pub(crate) mod clock;
pub(crate) mod files;
pub(crate) mod free_pages;
pub(crate) mod memory;
pub(crate) mod read_rate;

use std::fs;

/// The first number after `key` at the start of a line, as in `/proc/meminfo`.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next()?.parse().ok())?
    })
}

/// The processor's name and the number of cores.
pub(crate) fn processor() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let cores = llama_paging_harness::inference::cores();
    format!("{}, {cores} cores", name.unwrap_or(std::env::consts::ARCH))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_field_is_matched_by_its_whole_name() {
        let text = "RssAnonymous: 1 kB\nRssAnon:\t  20 kB\noom_kill 3\n";
        assert_eq!(super::field(text, "RssAnon"), Some(20));
        assert_eq!(super::field(text, "oom_kill"), Some(3));
        assert_eq!(super::field(text, "Rss"), None);
    }
}
