//! What `--hf` names, and which of a repository's files that means.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use percent_encoding::percent_decode_str;

/// What a GGUF holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Model,
    Projector,
}

impl Role {
    /// The quantisation taken when a repository has several and the user names none.
    fn usual_quantisation(self) -> &'static str {
        if self == Self::Model { "Q4_K_M" } else { "F16" }
    }

    /// Whether llama.cpp can be pointed at `file` for this, which it cannot at a later part of a split model.
    fn fits(self, file: &str) -> bool {
        let is_first = split_name(file).is_none_or(|(_, part, _)| part == 1);
        file.ends_with(".gguf") && file.contains("mmproj") == (self == Self::Projector) && is_first
    }
}

/// `OWNER/NAME[:FILE]`, where `FILE` is a file's name or a quantisation such as `Q8_0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub repo: String,
    pub file: Option<String>,
}

impl FromStr for Spec {
    type Err = String;

    /// Also takes the address of a repository or a file, as copied from a browser.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let text = text.strip_prefix("https://").unwrap_or(text);
        let text = ["huggingface.co/", "hf.co/"].iter().find_map(|host| text.strip_prefix(host)).unwrap_or(text);
        let text = text.split_once('?').map_or(text, |(address, _query)| address);
        let text = text.strip_suffix("/tree/main").unwrap_or(text).trim_end_matches('/');
        let in_address = ["/blob/main/", "/resolve/main/"].iter().find_map(|separator| text.split_once(separator));
        let (repo, file) = match (in_address, text.split_once(':')) {
            (Some((repo, file)), _) => (repo, Some(percent_decode_str(file).decode_utf8_lossy().into_owned())),
            (None, Some((repo, file))) => (repo, Some(file.to_owned())),
            (None, None) => (text, None),
        };

        let is_name =
            |part: &str| is_relative_path(part) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !repo.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
            || !file.as_deref().is_none_or(is_relative_path)
        {
            return Err("expected OWNER/NAME or OWNER/NAME:FILE, such as HuggingFaceTB/SmolLM2-360M-Instruct".into());
        }
        Ok(Self { repo: repo.to_owned(), file })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.file.iter().try_for_each(|file| write!(f, ":{file}"))
    }
}

impl Spec {
    /// Every part of the GGUF that this names among `files`, first part first. Empty if `files` has no GGUF and
    /// none was named.
    pub fn choose(&self, role: Role, files: &[String]) -> Result<Vec<String>> {
        let models: Vec<&str> = files.iter().map(String::as_str).filter(|file| role.fits(file)).collect();
        let tagged = |tag: &str| models.iter().copied().filter(|file| has_tag(file, tag)).collect::<Vec<_>>();
        let matches = match self.file.as_deref() {
            _ if models.is_empty() && files.iter().any(|file| Role::Model.fits(file)) => bail!("it has no projector"),
            None if models.is_empty() => return Ok(Vec::new()),
            None if models.len() == 1 => models.clone(),
            None => tagged(role.usual_quantisation()),
            Some(file) if models.contains(&file) => vec![file],
            Some(tag) => tagged(tag),
        };
        let repo = &self.repo;
        match (&matches[..], &self.file) {
            ([file], _) => Ok(parts_of(file)),
            ([], Some(_)) if models.is_empty() => bail!("{repo} has no GGUF files"),
            ([], Some(file)) => bail!("{repo} has no {file}; it has {}", models.join(", ")),
            ([], None) => bail!("name one of the files with --hf {repo}:FILE: {}", models.join(", ")),
            _ => bail!("name one of the files with --hf {repo}:FILE: {}", matches.join(", ")),
        }
    }
}

/// Whether `path` stays inside the folder that it is joined to.
pub fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|part| !(matches!(part, "" | "." | "..") || (cfg!(windows) && part.contains(['\\', ':']))))
}

fn has_tag(file: &str, tag: &str) -> bool {
    let stem = split_name(file).map_or(file.trim_end_matches(".gguf"), |(stem, _, _)| stem).to_lowercase();
    stem.strip_suffix(&tag.to_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
}

/// Takes `STEM-00002-of-00003.gguf` apart.
fn split_name(file: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let (part, count) = (part.parse().ok()?, count.parse().ok()?);
    (1..=count).contains(&part).then_some((stem, part, count))
}

/// Every file of the model that `file` belongs to.
pub fn parts_of(file: &str) -> Vec<String> {
    match split_name(file) {
        Some((stem, _, count)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
        None => vec![file.to_owned()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(spec: &str, files: &[&str]) -> Result<Vec<String>> {
        spec.parse::<Spec>().unwrap().choose(Role::Model, &files.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn addresses_from_a_browser_name_the_same_thing() {
        for text in ["hf.co/a/b:c.gguf", "https://huggingface.co/a/b/resolve/main/c.gguf?download=true"] {
            assert_eq!(text.parse::<Spec>().unwrap().to_string(), "a/b:c.gguf");
        }
        assert_eq!("https://huggingface.co/a/b/tree/main".parse::<Spec>().unwrap().to_string(), "a/b");
    }

    #[test]
    fn only_an_address_is_percent_decoded() {
        let file = |text: &str| text.parse::<Spec>().map(|spec| spec.file.unwrap());
        assert_eq!(file("hf.co/a/b/blob/main/caf%C3%A9%201.gguf").unwrap(), "café 1.gguf");
        assert_eq!(file("a/b:50%25.gguf").unwrap(), "50%25.gguf");
        assert!(file("hf.co/a/b/blob/main/%2E%2E%2Fc.gguf").is_err());
    }

    #[test]
    fn names_cannot_lead_outside_the_cache() {
        for text in ["", "a", "a/b/c", "../b", "a/..", "a/b:../c.gguf", "a/b:/c.gguf", "a/b:"] {
            assert!(text.parse::<Spec>().is_err(), "{text}");
        }
        for text in [r"a/b:..\c.gguf", "a/b:C:c.gguf"] {
            assert_eq!(text.parse::<Spec>().is_err(), cfg!(windows), "{text}");
        }
    }

    #[test]
    fn a_file_is_chosen_by_name_or_quantisation() {
        let files = ["README.md", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf"];
        assert_eq!(choose("a/b", &files).unwrap(), ["m-Q4_K_M.gguf"]);
        assert_eq!(choose("a/b:f16", &files).unwrap(), ["m-F16.gguf"]);
        assert_eq!(choose("a/b:m-BF16.gguf", &files).unwrap(), ["m-BF16.gguf"]);
        assert!(choose("a/b", &files[..3]).unwrap_err().to_string().contains("m-BF16.gguf, m-F16.gguf"));
    }

    #[test]
    fn a_projector_is_chosen_apart_from_the_model() {
        let files = ["m-F16.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"].map(String::from);
        let choose = |spec: &str, files| spec.parse::<Spec>().unwrap().choose(Role::Projector, files);
        assert_eq!(choose("a/b", &files).unwrap(), ["mmproj-m-f16.gguf"]);
        assert_eq!(choose("a/b:Q8_0", &files).unwrap(), ["mmproj-m-Q8_0.gguf"]);
        assert_eq!(choose("a/b", &files[..1]).unwrap_err().to_string(), "it has no projector");
    }

    #[test]
    fn a_split_model_needs_every_part() {
        let files = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
        assert_eq!(choose("a/b:Q8_0", &files[..1]).unwrap(), files);
        assert_eq!(choose("a/b", &files).unwrap(), files);
    }
}
