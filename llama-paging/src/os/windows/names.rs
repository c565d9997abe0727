//! Names that Windows gives no file.
//!
//! As in Cygwin and WSL, a character that is not allowed is moved to the private use area, from U+F000.

use std::borrow::Cow;

const PRIVATE: u32 = 0xf000;

/// A device has such a name in every folder, whatever extension follows.
fn is_device(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&&*stem)
        || port.is_some_and(|number| number.chars().count() == 1 && "0123456789¹²³".contains(number))
}

/// What stands for a name in the name of a file. It is followed by an extension, so it may end in a dot or a space.
pub(crate) fn escape_name(name: &str) -> Cow<'_, str> {
    let escape = |(index, character): (usize, char)| {
        let is_forbidden = r#"<>:"|?*"#.contains(character) || (index == 0 && is_device(name));
        char::from_u32(PRIVATE + u32::from(character)).filter(|_| is_forbidden).unwrap_or(character)
    };
    name.char_indices().map(escape).collect()
}

pub(crate) fn unescape_name(name: &str) -> Cow<'_, str> {
    let original = |character| char::from_u32(u32::from(character).checked_sub(PRIVATE)?).filter(char::is_ascii);
    let unescaped: String = name.chars().map(|character| original(character).unwrap_or(character)).collect();
    if escape_name(&unescaped) == name { unescaped.into() } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_windows_refuses_is_escaped_and_all_comes_back() {
        for name in ["chat", "console", "COM10", "会話 1.", "100%", "\u{f041}"] {
            assert_eq!((escape_name(name), unescape_name(name)), (name.into(), name.into()));
        }
        for (name, escaped) in [("a:b?", "a\u{f03a}b\u{f03f}"), ("nul", "\u{f06e}ul"), ("Com1 .x", "\u{f043}om1 .x")] {
            assert_eq!((escape_name(name), unescape_name(escaped)), (escaped.into(), name.into()));
        }
    }
}
