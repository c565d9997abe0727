//! What tests share: the back end, the right to the pager, models and scratch folders.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use llama_paging::llama_backend::LlamaBackend;
use llama_paging_models::{Family, Shape, Spec};
use tempfile::TempDir;

/// A model of 220 MB, nearly all of it in its 16 layers. The pager measures flash only on files over 192 MiB.
pub const LARGE: Spec =
    Spec::tiny(Family::Llama).with_shape(Shape { layers: 16, width: 1024, ffn: 2048, ..Shape::TINY });

/// The process's back end. llama.cpp's log is silent unless `LLAMA_PAGING_TEST_LOG` is set.
pub fn backend() -> &'static LlamaBackend {
    static BACKEND: LazyLock<LlamaBackend> = LazyLock::new(|| {
        let mut backend = LlamaBackend::init().expect("only this function starts the back end");
        if std::env::var_os("LLAMA_PAGING_TEST_LOG").is_none() {
            backend.void_logs();
        }
        backend
    });
    &BACKEND
}

/// The right to load models and to make the process's pager. Declare it first, so that it is dropped last.
#[must_use = "the right ends when this is dropped"]
pub struct Exclusive {
    _guard: MutexGuard<'static, ()>,
}

/// Waits until no other test has a pager or a model. Stock runs need it too: a pager takes every model that loads.
pub fn exclusive() -> Exclusive {
    static LOCK: Mutex<()> = Mutex::new(());
    backend();
    Exclusive { _guard: LOCK.lock().unwrap_or_else(PoisonError::into_inner) }
}

/// A folder beside the test binary. `/tmp` will not do: it is often in RAM, where nothing can be evicted to.
pub fn data_folder() -> PathBuf {
    let binary = std::env::current_exe().expect("the test binary has a path");
    let folder = binary.ancestors().nth(2).unwrap_or(Path::new(".")).join("test-data");
    std::fs::create_dir_all(&folder).unwrap_or_else(|error| panic!("cannot create {}: {error}", folder.display()));
    folder
}

/// An empty folder on disk, removed on drop.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(data_folder()).expect("cannot create a scratch folder")
}

/// The path of a seeded model, which is generated on first use and kept for later runs.
pub fn model_path(spec: Spec) -> PathBuf {
    spec.write(data_folder()).unwrap_or_else(|error| panic!("cannot generate {spec:?}: {error:#}"))
}

/// The path of a seeded LoRA adapter for that model.
pub fn lora_path(spec: Spec) -> PathBuf {
    spec.write_lora(data_folder()).unwrap_or_else(|error| panic!("cannot generate a LoRA for {spec:?}: {error:#}"))
}

/// The path of SmolLM2-135M-Instruct in GGUF, from `LLAMA_PAGING_TEST_MODEL`.
pub fn real_model_path() -> PathBuf {
    let path = std::env::var_os("LLAMA_PAGING_TEST_MODEL").map(PathBuf::from);
    let path = path.expect("set LLAMA_PAGING_TEST_MODEL to a GGUF of SmolLM2-135M-Instruct, or run `make test`");
    assert!(path.is_file(), "LLAMA_PAGING_TEST_MODEL names {}, which is not a file", path.display());
    path
}

/// The seeds of a property test: those of `LLAMA_PAGING_TEST_SEEDS` if it is set, or else `default`.
pub fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("LLAMA_PAGING_TEST_SEEDS") else { return default };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("LLAMA_PAGING_TEST_SEEDS is a range such as 100..900")
}
