//! Models in a file that is already open, as Android's file picker and assets give them.

use std::cell::Cell;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::rc::Rc;

use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{OpenFileError, load_from_open_file};
use llama_paging_tests::*;

use crate::small;

/// A file with no name that has the model at `offset`, and other bytes around it. Also gives the model's length.
fn archive(spec: Spec, offset: u64) -> (File, u64) {
    let (folder, model) = (data_folder(), std::fs::read(model_path(spec)).unwrap());
    // Windows does not let the first kind be opened again.
    let file = match offset {
        96 => tempfile::tempfile_in(folder).unwrap(),
        _ => tempfile::NamedTempFile::new_in(folder).unwrap().into_file(),
    };
    write_at(&file, &[&vec![0x55; offset as usize][..], &model, &[0xAA; 5000]].concat(), 0);
    (file, model.len() as u64)
}

fn load_range(file: &File, offset: u64, len: Option<u64>) -> Result<LlamaModel, OpenFileError> {
    load_from_open_file(backend(), file, offset, len, &LlamaModelParams::default())
}

#[test]
fn a_model_at_any_offset_is_paged_and_answers_as_one_by_path() {
    let _exclusive = exclusive();
    // Archives align their members to four bytes, or not at all.
    for (weights, offset) in
        [Weights::F16, Weights::Q4_0].into_iter().flat_map(|w| [0, 16384, 96, 1236, 7].map(|o| (w, o)))
    {
        let spec = small(Family::Llama).with_weights(weights);
        let talk = |model: &LlamaModel, evict: &dyn Fn()| converse(&mut context(model, context_params(256)), 40, evict);
        let by_path = talk(&load(spec), &|| ());
        assert_like_stock(format!("{weights:?} at {offset}"), |evict| {
            let (mut file, len) = archive(spec, offset);
            file.seek(SeekFrom::Start(3)).unwrap();
            let model = load_range(&file, offset, Some(len).filter(|_| offset != 96)).unwrap();
            assert_eq!(file.stream_position().unwrap(), 3);
            drop(file);
            let logits = talk(&model, evict);
            assert_identical(&by_path, &logits, "against the model by its path");
            logits
        });
        let (pager, (file, len)) = (pager(), archive(spec, offset));
        let _model = load_range(&file, offset, Some(len)).unwrap();
        assert!(pager.unpaged().is_empty() && pager.stats().working_set_bytes > spec.weight_bytes().unwrap() / 2);
    }
}

#[test]
fn the_parameters_reach_llama_cpp() {
    let _exclusive = exclusive();
    let (pager, (file, len)) = (pager(), archive(small(Family::Llama), 4));
    let load = |params| load_from_open_file(backend(), &file, 4, Some(len), &params);
    let _vocabulary = load(LlamaModelParams::default().with_vocab_only(true)).unwrap();
    assert_eq!(pager.stats().working_set_bytes, 0);

    let reports = Rc::new(Cell::new(0));
    let count = Rc::clone(&reports);
    let cancelled =
        load(LlamaModelParams::default().with_progress_callback(move |_| count.replace(count.get() + 1) < 2));
    assert!(matches!(cancelled, Err(OpenFileError::Load(_))) && reports.get() == 3);
}

#[test]
fn a_wrong_range_is_refused_with_its_cause() {
    let _exclusive = exclusive();
    let (file, len) = archive(small(Family::Llama), 64);
    let refusal = |offset, len| load_range(&file, offset, len).unwrap_err();
    for (offset, len) in [(64, Some(len + 5001)), (u64::MAX, Some(2)), (len + 6000, None)] {
        assert!(matches!(refusal(offset, len), OpenFileError::OutOfRange { .. }));
    }
    assert!(matches!(refusal(60, None), OpenFileError::NotGguf { offset: 60 }));
    for short in [0, 100, len - 1] {
        assert!(matches!(refusal(64, Some(short)), OpenFileError::Truncated { needed, .. } if needed == len));
    }
    let first_part = File::open(model_path(small(Family::Llama).with_splits(3))).unwrap();
    assert!(matches!(load_range(&first_part, 0, None), Err(OpenFileError::Split(3))));
}

#[cfg(unix)]
#[test]
fn a_pipe_is_refused_at_once() {
    let _exclusive = exclusive();
    let (reader, _writer) = std::io::pipe().unwrap();
    assert!(matches!(load_range(&std::os::fd::OwnedFd::from(reader).into(), 0, None), Err(OpenFileError::NotAFile)));
}

/// Android's file picker gives such a descriptor.
#[cfg(target_os = "linux")]
#[test]
fn a_file_that_the_process_may_not_open_again_is_paged_through_the_page_cache() {
    use std::os::unix::fs::PermissionsExt;
    in_own_process(|_| {
        let spec = small(Family::Llama);
        let expected = converse(&mut context(&load(spec), context_params(256)), 40, || ());
        let (pager, (mut file, len)) = (pager(), archive(spec, 4096));
        file.set_permissions(PermissionsExt::from_mode(0o000)).unwrap();
        // SAFETY: no preconditions. It takes root's right to any file from this thread, and does nothing to other users.
        unsafe { libc::setfsuid(65534) };
        file.seek(SeekFrom::Start(3)).unwrap();
        let model = load_range(&file, 4096, Some(len)).unwrap();
        let actual = converse(&mut context(&model, context_params(256)), 40, || drop(pager.evict_to(0).unwrap()));
        assert_identical(&expected, &actual, "a duplicated descriptor");
        assert_eq!(
            (file.stream_position().unwrap(), pager.unpaged(), pager.stats().buffered_files.len()),
            (3, Vec::new(), 1)
        );
    });
}
