//! Amounts of memory, as people type them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A size such as `512M` or `40%`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Size {
    /// An absolute size.
    Bytes(u64),
    /// A share, from 0 to 100, of a whole that the flag or the command defines.
    Percent(f64),
}

impl Size {
    /// In bytes, where 100% is `whole`.
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Size {
    type Err = &'static str;

    /// Units are those of coreutils, in either case: `M` and `MiB` count in 1024s, `MB` in 1000s.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        if text.contains(',') {
            return Err("a comma is ambiguous in a size; write 1.5G or 1500M");
        }
        if let Some(percent) = text.strip_suffix('%') {
            let percent = percent.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
            return percent.map(Self::Percent).ok_or("expected a share from 0% to 100%");
        }
        let units = parse_size::Config::new();
        let units = if text.ends_with(['b', 'B']) { units.with_decimal() } else { units.with_binary() };
        let zero = if text.starts_with('.') { "0" } else { "" };
        let bytes = units.parse_size(format!("{zero}{text}"));
        bytes.map(Self::Bytes).map_err(|_| "expected a size such as 512M, 1.5GiB, 2 GB or 40%")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        let sizes = [
            ("0", 0),
            ("512M", 512 << 20),
            ("1.5GiB", 3 << 29),
            (".5g", 1 << 29),
            ("2 gb", 2_000_000_000),
            (" 64\u{a0}kib ", 64 << 10),
            ("40%", 400),
            ("12.5 %", 125),
        ];
        for (text, bytes) in sizes {
            assert_eq!(text.parse::<Size>().map(|size| size.of(1000)), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "G", "-1M", "1,5G", "101%", "nan%", "12 apples", "99999999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
