//! The one place where bytes from files and pipes become text.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use content_inspector::ContentType;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use indicatif::HumanBytes;
use unicode_normalization::UnicodeNormalization;

use crate::ui;

/// The limit for a file, and for one line of a pipe.
const MAX_BYTES: u64 = 8 << 20;

/// chardetng takes its hint as a top-level domain. Without a Western one, it takes one in seven short Western lines for
/// another encoding.
const WESTERN_DOMAIN: &[u8] = b"fr";

/// Reads a text file, with `\n` between lines and no blank lines around it.
pub fn read_file(path: &Path) -> Result<String> {
    let read = || {
        let file = File::open(path)?;
        ensure_within_limit(file.metadata()?.len())?;
        // A pipe or a device has no size to check beforehand.
        let mut bytes = Vec::new();
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure_within_limit(bytes.len() as u64)?;
        let (text, encoding) = decode(&bytes, sniff(&bytes)?)?;
        if encoding == WINDOWS_1252 {
            ui::note(format_args!("{} is not UTF-8; reading it as Windows-1252", path.display()));
        }
        ensure!(!text.is_empty(), "it is empty");
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The lines of a pipe, each as soon as it is complete.
pub struct Lines<R> {
    input: R,
    encoding: Option<&'static Encoding>,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, encoding: None }
    }

    pub fn next(&mut self) -> Result<Option<String>> {
        let encoding = match self.encoding {
            Some(encoding) => encoding,
            None => *self.encoding.insert(sniff(self.input.fill_buf()?)?),
        };
        let ends: [&[u8]; 2] = match encoding {
            _ if encoding == UTF_16LE => [b"\n\0", b"\r\0"],
            _ if encoding == UTF_16BE => [b"\0\n", b"\0\r"],
            _ => [b"\n", b"\r"],
        };
        let (mut line, unit) = (Vec::new(), &mut [0; 2][..ends[0].len()]);
        loop {
            match self.input.read_exact(unit) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && line.is_empty() => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                result => result?,
            }
            // CRLF gives an empty line as well, which is no turn.
            if ends.contains(&&*unit) {
                break;
            }
            line.extend_from_slice(unit);
            ensure_within_limit(line.len() as u64).context("a line is too long")?;
        }
        let (text, used) = decode(&line, encoding)?;
        if used == WINDOWS_1252 {
            ui::note("this line is not UTF-8; reading it as Windows-1252");
        }
        Ok(Some(text))
    }
}

fn ensure_within_limit(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_BYTES, "it is larger than the limit of {}", HumanBytes(MAX_BYTES));
    Ok(())
}

/// Returns the form of Unicode that an input with this start has. Single-byte text counts as UTF-8 here.
fn sniff(bytes: &[u8]) -> Result<&'static Encoding> {
    // A PDF can be valid UTF-8 throughout, so nothing below would refuse it.
    ensure!(!bytes.starts_with(b"%PDF-"), "it is a PDF; save it as plain text in UTF-8");
    Ok(match content_inspector::inspect(bytes) {
        ContentType::UTF_8_BOM => UTF_8,
        ContentType::UTF_16LE => UTF_16LE,
        ContentType::UTF_16BE => UTF_16BE,
        ContentType::UTF_32LE | ContentType::UTF_32BE => bail!("it is UTF-32; save it as plain text in UTF-8"),
        ContentType::UTF_8 | ContentType::BINARY => match (unmarked_utf16(bytes), infer::get(bytes)) {
            (Some(encoding), _) => encoding,
            // Text can start with a signature such as "BM", but it has no zero bytes.
            (None, Some(kind)) if bytes.contains(&0) => {
                bail!("it is binary data ({}); save it as plain text in UTF-8", kind.extension())
            }
            _ => UTF_8,
        },
    })
}

/// The libraries know UTF-16 only by its mark. Without one, its ASCII shows as zero bytes on one side of the pairs.
fn unmarked_utf16(bytes: &[u8]) -> Option<&'static Encoding> {
    let zeros = |side| bytes.iter().skip(side).step_by(2).filter(|&&byte| byte == 0).count();
    let is_high_byte = |side: usize| zeros(side) > 8 * zeros(1 - side) && zeros(side) > bytes.len() / 20;
    [UTF_16BE, UTF_16LE].into_iter().enumerate().find_map(|(side, encoding)| is_high_byte(side).then_some(encoding))
}

/// Returns the text and the encoding that it turned out to have.
fn decode(bytes: &[u8], mut encoding: &'static Encoding) -> Result<(String, &'static Encoding)> {
    if encoding == UTF_8 {
        ensure!(!bytes.contains(&0), "it is binary data, not text");
        if let Err(error) = str::from_utf8(bytes) {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            let is_western = guess(bytes) == WINDOWS_1252 && !is_damaged_utf8(bytes);
            ensure!(is_western, "line {line} is neither UTF-8 nor Windows-1252; save it as UTF-8");
            encoding = WINDOWS_1252;
        }
    }
    let text = encoding.decode_without_bom_handling_and_without_replacement(bytes);
    let text = text.with_context(|| format!("it is not valid {}", encoding.name()))?;
    ensure!(!text.contains('\0'), "it is binary data, not text");
    // Joined files have marks in the middle, and DOS ends a file with Ctrl-Z.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    // Text from macOS may have its accents as separate characters, which models have seen far less of.
    Ok((text.trim_end_matches('\u{1a}').trim_end().trim_start_matches('\n').nfc().collect(), encoding))
}

fn guess(bytes: &[u8]) -> &'static Encoding {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Deny)
}

/// chardetng rules UTF-8 out at its first bad byte, and Windows-1252 would then garble every whole character.
fn is_damaged_utf8(bytes: &[u8]) -> bool {
    let whole: usize = bytes.utf8_chunks().map(|chunk| chunk.valid().chars().filter(|c| !c.is_ascii()).count()).sum();
    let stray: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    // A few pairs, such as "É”", are valid UTF-8 by chance.
    whole * 20 >= stray
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "Café “Ünï”\ncosts 5 €";

    fn saved_forms() -> Vec<Vec<u8>> {
        let windows = format!("{}\r\n", CLEAN.replace('\n', "\r\n"));
        let marked = format!("\u{feff}{windows}");
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        vec![
            CLEAN.into(),
            CLEAN.replace('\n', "\r").into(),
            CLEAN.nfd().collect::<String>().into(),
            marked.clone().into(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            WINDOWS_1252.encode(&windows).0.into(),
        ]
    }

    fn read(bytes: &[u8]) -> Result<String> {
        Ok(decode(bytes, sniff(bytes)?)?.0)
    }

    #[test]
    fn every_saved_form_of_a_file_is_the_same_text() {
        for bytes in saved_forms() {
            assert_eq!(read(&bytes).unwrap(), CLEAN, "{bytes:?}");
        }
    }

    #[test]
    fn every_saved_form_of_a_pipe_has_the_same_lines() {
        for bytes in saved_forms() {
            let mut lines = Lines::new(&bytes[..]);
            let lines = std::iter::from_fn(|| lines.next().unwrap()).filter(|line| !line.is_empty());
            assert_eq!(lines.collect::<Vec<_>>(), CLEAN.lines().collect::<Vec<_>>(), "{bytes:?}");
        }
    }

    #[test]
    fn what_would_be_misread_is_refused_by_name() {
        let russian = encoding_rs::WINDOWS_1251.encode("Здравствуйте").0;
        let cases: [(&[u8], &str); 6] = [
            (b"%PDF-1.7", "PDF"),
            (b"\xFF\xFE\0\0a\0\0\0", "UTF-32"),
            (b"\x7FELF\x02\x01\0\0\0\0", "binary"),
            (b"\xFF\xFEa\0b", "UTF-16LE"),
            (b"caf\xC3\xA9\ncaf\xE9", "line 2"),
            (&russian, "Windows-1252"),
        ];
        for (bytes, cause) in cases {
            assert!(read(bytes).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }

    #[test]
    fn short_western_lines_are_read_as_windows_1252() {
        for text in ["£5", "naïve", "¿Qué?", "Größe", "Þórður á Íslandi", "It’s 20°C", "AÇÃO"] {
            assert_eq!(read(&WINDOWS_1252.encode(text).0).unwrap(), text);
        }
    }

    #[test]
    fn short_lines_of_other_scripts_are_refused() {
        for (encoding, text) in [(encoding_rs::WINDOWS_1251, "Как дела"), (encoding_rs::SHIFT_JIS, "使い方を表示する")]
        {
            assert!(read(&encoding.encode(text).0).is_err(), "{text}");
        }
    }

    #[test]
    fn a_signature_names_binary_data_and_does_not_refuse_text() {
        assert!(read(b"PK\x03\x04\x14\0\0\0").unwrap_err().to_string().contains("(zip)"));
        for text in ["BMW makes cars", "ID3 tags", "%PDF of a Gaussian", "A PDF starts with %PDF-1.7"] {
            assert_eq!(read(text.as_bytes()).unwrap(), text);
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = Lines::new(io::BufReader::new(io::repeat(b'a'))).next().unwrap_err();
        assert!(format!("{error:#}").contains("limit of 8.00 MiB"));
    }
}
