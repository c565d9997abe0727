//! Compile commands from CMake's file API, for Visual Studio and Xcode, which write no `compile_commands.json`.
//!
//! See `cmake-file-api(7)`.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::Result;
use crate::commands::{Commands, Compile, Quoting, text};
use crate::upstream::{Upstream, read};

const CLIENT: &str = "client-llama-paging";
const CODE_MODEL: &str = "codemodel-v2";
const TOOLCHAINS: &str = "toolchains-v1";

/// Has CMake generate the build again, with its cached settings, and describe it. Nothing is compiled.
pub fn ask(upstream: &Upstream) -> Result<()> {
    let query = upstream.build.join(".cmake/api/v1/query").join(CLIENT);
    fs::create_dir_all(&query)?;
    [CODE_MODEL, TOOLCHAINS].iter().try_for_each(|kind| fs::write(query.join(kind), ""))?;
    let output = Command::new(upstream.setting("CMAKE_COMMAND").unwrap_or("cmake")).arg(&upstream.build).output()?;
    if !output.status.success() {
        return Err(format!("CMake cannot describe its build: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(())
}

/// Reads the answer to [`ask`].
pub fn commands(upstream: &Upstream, quoting: Quoting) -> Result<Commands> {
    let folder = upstream.build.join(".cmake/api/v1/reply");
    let load = |name: &str| -> Result<Value> { Ok(serde_json::from_str(&read(&folder.join(name))?)?) };
    let names = fs::read_dir(&folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let index = load(&names.filter(|name| name.starts_with("index-")).max().ok_or("CMake's file API gave no reply")?)?;
    let reply = |kind: &str| match &index["reply"][CLIENT][kind]["jsonFile"] {
        Value::String(name) => load(name),
        _ => Err(format!("CMake's file API gave no {kind}, which takes CMake 3.20 or later").into()),
    };
    let (model, toolchains) = (reply(CODE_MODEL)?, reply(TOOLCHAINS)?);

    let wanted = upstream.setting("CMAKE_BUILD_TYPE").unwrap_or("Release");
    let is_wanted = |found: &&Value| found["name"].as_str().is_some_and(|name| name.eq_ignore_ascii_case(wanted));
    let configuration = list(&model["configurations"]).find(is_wanted);
    let mut commands = HashMap::new();
    for target in list(&configuration.ok_or(format!("CMake has no configuration {wanted}"))?["targets"]) {
        let target = load(text(&target["jsonFile"])?)?;
        for group in list(&target["compileGroups"]) {
            let toolchain = list(&toolchains["toolchains"]).find(|found| found["language"] == group["language"]);
            let Some(compiler) = toolchain.and_then(|found| found["compiler"]["path"].as_str()) else { continue };
            let compile = Compile {
                compiler: compiler.to_owned(),
                flags: flags(group, quoting)?,
                folder: upstream.build.clone(),
            };
            for index in list(&group["sourceIndexes"]).filter_map(Value::as_u64) {
                let path = text(&target["sources"][index as usize]["path"])?;
                commands.insert(upstream.source.join(path), compile.clone());
            }
        }
    }
    Ok(Commands(commands))
}

fn flags(group: &Value, quoting: Quoting) -> Result<Vec<String>> {
    let mut flags: Vec<_> =
        group["sysroot"]["path"].as_str().map(|path| format!("--sysroot={path}")).into_iter().collect();
    for (items, key, flag) in [("defines", "define", "-D"), ("includes", "path", "-I")] {
        for item in list(&group[items]) {
            flags.push(format!("{flag}{}", text(&item[key])?));
        }
    }
    for fragment in list(&group["compileCommandFragments"]) {
        flags.extend(quoting.split(text(&fragment["fragment"])?)?);
    }
    Ok(flags)
}

/// CMake leaves out a list that is empty.
fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
