//! The command with which CMake compiled each file of llama.cpp.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::upstream::{Upstream, read};
use crate::{Result, file_api};

/// How a command line is quoted, which follows the system that CMake ran on.
#[derive(Clone, Copy)]
pub enum Quoting {
    Posix,
    Windows,
}

impl Quoting {
    const HOST: Self = if cfg!(windows) { Self::Windows } else { Self::Posix };

    pub fn split(self, line: &str) -> Result<Vec<String>> {
        match self {
            Self::Posix => Ok(shlex::split(line).ok_or(format!("cannot parse `{line}`"))?),
            Self::Windows => Ok(winsplit::split(line)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Compile {
    pub compiler: String,
    pub flags: Vec<String>,
    /// Where it runs. Makefiles for Windows name files of further flags from there.
    pub folder: PathBuf,
}

impl Compile {
    /// Whether it takes flags as Microsoft's compiler does.
    pub fn is_cl(&self) -> bool {
        let name = self.compiler.rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
        ["cl", "clang-cl"].contains(&name.trim_end_matches(".exe"))
    }

    /// Leaves out the flags that name the input or any output.
    fn for_any_file(&self) -> Result<Self> {
        let (mut words, mut flags) = (self.flags.iter(), Vec::new());
        while let Some(word) = words.next() {
            match (self.is_cl(), word.strip_prefix(['-', '/']).unwrap_or_default()) {
                // Only the input follows.
                (_, "c") => break,
                (false, "o" | "MT" | "MF") => drop(words.next()),
                (false, "MD") | (true, "showIncludes") => {}
                (true, flag) if flag.starts_with("Fo") || flag.starts_with("Fd") => {}
                // The debug information then stays in the object, and not in a file that compilers would share.
                (true, "Zi" | "ZI") => flags.push("-Z7".to_owned()),
                (cl, flag) if flag.starts_with("flto") || (cl && flag == "GL") => {
                    return Err(format!("link-time optimisation of llama.cpp ({word}) inlines the stock code").into());
                }
                _ => flags.push(word.clone()),
            }
        }
        Ok(Self { flags, ..self.clone() })
    }
}

pub struct Commands(pub HashMap<PathBuf, Compile>);

impl Commands {
    pub fn of(upstream: &Upstream) -> Result<Self> {
        // Generators with several configurations write no such list, or one that has them all.
        if upstream.setting("CMAKE_CONFIGURATION_TYPES").is_some() {
            file_api::ask(upstream)?;
            file_api::commands(upstream, Quoting::HOST)
        } else {
            Self::from_list(&read(&upstream.build.join("compile_commands.json"))?, Quoting::HOST)
        }
    }

    /// Reads the text of a `compile_commands.json`.
    pub fn from_list(json: &str, quoting: Quoting) -> Result<Self> {
        let entry = |entry: &Value| {
            let mut flags = quoting.split(text(&entry["command"])?)?;
            let compiler = flags.drain(..flags.len().min(1)).next().ok_or("an empty compile command")?;
            Ok((text(&entry["file"])?.into(), Compile { compiler, flags, folder: text(&entry["directory"])?.into() }))
        };
        serde_json::from_str::<Vec<Value>>(json)?.iter().map(entry).collect::<Result<_>>().map(Self)
    }

    /// The command that built `file`, without its input and output.
    pub fn like(&self, file: &Path) -> Result<Compile> {
        self.0.get(file).ok_or(format!("{} was not compiled on its own", file.display()))?.for_any_file()
    }
}

pub fn text(value: &Value) -> Result<&str> {
    Ok(value.as_str().ok_or(format!("CMake gave {value} where a string belongs"))?)
}
