//! The build script's compile commands, for generators that this machine's own build does not use.

// The build script's modules, of which these tests need only a part.
#![allow(dead_code)]

#[path = "../build/commands.rs"]
mod commands;
#[path = "../build/compile.rs"]
mod compile;
#[path = "../build/file_api.rs"]
mod file_api;
#[path = "../build/upstream.rs"]
mod upstream;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use commands::{Commands, Quoting};
use compile::Job;
use upstream::{Upstream, read};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The file of llama.cpp that each patch changes.
fn patched_files() -> Vec<String> {
    let target = |text: String| text.lines().find_map(|line| line.strip_prefix("+++ b/")).unwrap().to_owned();
    let patches = Path::new(ROOT).join("../patches").read_dir().unwrap();
    patches.map(|entry| target(read(&entry.unwrap().path()).unwrap())).collect()
}

fn words(upstream: &Upstream, commands: &Commands, file: &str) -> Vec<String> {
    let job = Job { source: "out dir/copy".into(), like: upstream.source.join(file) };
    let command = job.command(upstream, commands, "hooks".as_ref(), "out dir/copy.o".as_ref()).unwrap();
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_str().unwrap().to_owned()).collect()
}

/// `visual-studio/record` makes the recording.
#[test]
fn visual_studio_gives_each_patched_file_the_flags_of_its_release_build() {
    let upstream = Upstream::at(Path::new(ROOT).join("tests/visual-studio/build")).unwrap();
    upstream.check_options().unwrap();
    assert!(upstream.setting("CMAKE_CONFIGURATION_TYPES").is_some(), "the file API would not be asked");
    let commands = file_api::commands(&upstream, Quoting::Windows).unwrap();
    assert!(patched_files().len() >= 8);
    for file in patched_files() {
        assert!(upstream.builds(&upstream.source.join(&file)));
        let words = words(&upstream, &commands, &file);
        let has = |word: &str| words.iter().any(|found| found == word);
        assert!(words[0].starts_with("C:/Program Files/Microsoft Visual Studio/") && words[0].ends_with("/cl.exe"));
        assert_eq!(words[1..3], ["-I", &format!("C:/My Apps/Zoë/llama.cpp/{}", file.rsplit_once('/').unwrap().0)]);
        assert_eq!(words[words.len() - 4..], ["-EHsc-", "-Foout dir/copy.o", "-c", "out dir/copy"]);
        assert!(
            ["/O2", "-MD", "/utf-8", "-IC:/My Apps/Zoë/llama.cpp/ggml/src/../include"].map(has) == [true; 4],
            "{words:?}"
        );
        assert!(has(if file.ends_with(".c") { "-std:c11" } else { "-std:c++17" }), "{words:?}");
        assert!(words[words.len() - 5].replace('\\', "/").ends_with("/MSVC/14.44.35207/include"), "{words:?}");
        assert!(!has("-MDd") && !has("-o") && !has("-iquote"), "{words:?}");
        assert_eq!([has("/arch:AVX2"), has("-DGGML_AVX2")], [file.contains("ggml-cpu"); 2], "{words:?}");
    }
}

#[test]
fn ninja_with_microsofts_compiler_loses_its_outputs_and_link_time_optimisation_is_noticed() {
    let like = |flags: &str| {
        let command =
            format!(r#""C:\V S\CL.EXE" /nologo /TP -DNAME=\"a\" {flags} /FoCMakeFiles\a.obj /Fda.pdb -c C:\a.cpp"#);
        let list = serde_json::json!([{ "directory": "C:/build", "file": "C:/a.cpp", "command": command }]);
        Commands::from_list(&list.to_string(), Quoting::Windows).unwrap().like("C:/a.cpp".as_ref())
    };
    let compile = like(r#"-I"C:\My Apps" -MD /Zi /showIncludes"#).unwrap();
    assert_eq!(compile.compiler, r"C:\V S\CL.EXE");
    assert_eq!(compile.flags, ["/nologo", "/TP", "-DNAME=\"a\"", r"-IC:\My Apps", "-MD", "-Z7"]);
    assert!(like("/GL").unwrap_err().to_string().contains("link-time optimisation"));
}

#[test]
fn the_file_api_and_the_list_of_commands_agree_on_one_build() {
    let folder = tempfile::Builder::new().prefix("a b").tempdir().unwrap();
    let options =
        ["APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS"].map(|part| format!("-DLLAMA_BUILD_{part}=OFF"));
    let mut cmake = Command::new("cmake");
    cmake
        .args(["-S", env!("LLAMA_CPP_SOURCE"), "-DLLAMA_BUILD_MTMD=ON", "-DBUILD_SHARED_LIBS=OFF", "-B"])
        .arg(folder.path());
    let output = cmake.args(options).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let upstream = Upstream::at(folder.path().into()).unwrap();
    let listed = Commands::of(&upstream).unwrap();
    file_api::ask(&upstream).unwrap();
    let asked = file_api::commands(&upstream, Quoting::Posix).unwrap();
    for file in patched_files() {
        let [listed, asked] = [&listed, &asked].map(|commands| BTreeSet::from_iter(words(&upstream, commands, &file)));
        assert_eq!(listed, asked, "{file}");
    }
}
