//! Ways of loading a model, its progress, and cancelling it.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging_tests::*;

use crate::small;

/// Plain, repacked and split weights each take their own path through the loader, mapped or not.
fn sources() -> impl Iterator<Item = (Spec, bool)> {
    let plain = small(Family::Llama);
    let specs = [plain, plain.with_weights(Weights::Q4_K_M), plain.with_weights(Weights::Q4_0).with_splits(3)];
    specs.into_iter().flat_map(|spec| [(spec, true), (spec, false)])
}

/// Loads a model, cancels at the report with the index `cancel_at`, and returns the reports.
fn load_and_report(path: &Path, mmap: bool, cancel_at: Option<usize>) -> (Option<LlamaModel>, Vec<f32>) {
    let reports = Rc::new(RefCell::new(Vec::new()));
    let record = Rc::clone(&reports);
    let params = LlamaModelParams::default().with_use_mmap(mmap).with_progress_callback(move |share| {
        record.borrow_mut().push(share);
        cancel_at != Some(record.borrow().len() - 1)
    });
    (LlamaModel::load_from_file(backend(), path, &params).ok(), reports.take())
}

#[test]
fn progress_is_reported_about_once_a_tensor_and_rises_to_one() {
    let _exclusive = exclusive();
    for (spec, mmap) in sources() {
        let stock = load_and_report(&model_path(spec), mmap, None).1.len();
        let _pager = pager();
        let (model, mut reports) = load_and_report(&model_path(spec), mmap, None);
        let what = format!("{spec:?}, mmap {mmap}: {reports:?} against {stock} reports");
        assert!(model.is_some() && reports.len() <= stock * 2, "{what}");
        assert!(reports.is_sorted() && (0.0..0.5).contains(&reports[0]) && reports.last() == Some(&1.0), "{what}");
        reports.dedup();
        assert!(reports.len() >= stock * 3 / 4, "{what}");
    }
}

#[test]
fn cancelling_at_any_report_fails_the_load_and_leaks_nothing() {
    let _exclusive = exclusive();
    for (spec, mmap) in sources() {
        let path = model_path(spec);
        let answer = |model: &LlamaModel| decode(&mut context(model, context_params(256)), &tokens(1, 4));
        let expected = answer(&load(spec));
        let pager = pager();
        let count = load_and_report(&path, mmap, None).1.len();
        #[cfg(target_os = "linux")]
        let descriptors = entries("/proc/self/fd");
        for cancel_at in 0..count {
            let what = format!("{spec:?}, mmap {mmap}, report {cancel_at}");
            let (model, reports) = load_and_report(&path, mmap, Some(cancel_at));
            assert!(model.is_none() && reports.len() == cancel_at + 1, "{what}: the load went on");
            let stats = pager.stats();
            assert_eq!((stats.working_set_bytes, stats.weight_bytes, stats.unpaged_bytes), (0, 0, 0), "{what}");
        }
        #[cfg(target_os = "linux")]
        assert!(eventually(|| entries("/proc/self/fd") <= descriptors), "a model file is still open");
        assert_identical(&expected, &answer(&load(spec)), "the next load");
    }
}

/// A new mapping takes the first gap that fits it, which may be one that the loader has just made.
#[cfg(unix)]
#[test]
fn what_the_app_maps_during_a_load_stays_mapped() {
    const BYTES: usize = 64 << 10;
    in_own_process(|_| {
        let pager = pager();
        for ((spec, mmap), finishes) in sources().flat_map(|source| [(source, true), (source, false)]) {
            let mappings = Rc::new(RefCell::new(Vec::new()));
            let record = Rc::clone(&mappings);
            let params = LlamaModelParams::default().with_use_mmap(mmap).with_progress_callback(move |share| {
                for _ in 0..if share < 1.0 { 8 } else { 256 } {
                    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
                    // SAFETY: the mapping is new, and is written only once it is known to exist.
                    unsafe {
                        let start = libc::mmap(std::ptr::null_mut(), BYTES, access, kind, -1, 0);
                        assert_ne!(start, libc::MAP_FAILED);
                        start.cast::<usize>().write(start.addr());
                        record.borrow_mut().push(start);
                    }
                }
                finishes || share < 1.0
            });
            let model = LlamaModel::load_from_file(backend(), model_path(spec), &params);
            assert_eq!(model.is_ok(), finishes);
            pager.evict_to(0).unwrap();
            drop(model);
            for start in mappings.take() {
                // SAFETY: `msync` fails on a range that is not mapped, and only a mapped one is read and removed.
                unsafe {
                    assert_eq!(libc::msync(start, BYTES, libc::MS_ASYNC), 0, "{spec:?}, mmap {mmap}: it was unmapped");
                    assert_eq!(start.cast::<usize>().read(), start.addr(), "{spec:?}, mmap {mmap}: it was replaced");
                    libc::munmap(start, BYTES);
                }
            }
        }
    });
}

/// Android makes such a stream of an asset.
#[cfg(unix)]
#[test]
fn a_stream_with_no_descriptor_loads_unpaged_and_is_listed() {
    let _exclusive = exclusive();
    for weights in [Weights::F16, Weights::Q4_0] {
        let spec = small(Family::Llama).with_weights(weights);
        let open = || RawContext::from_memory(std::fs::read(model_path(spec)).unwrap());
        let talk = |context: &mut RawContext, between: &dyn Fn()| {
            [40, 8].map(|count| (between(), context.decode(&tokens(1, count))).1).concat()
        };
        let expected = talk(&mut open(), &|| ());

        let pager = pager();
        let mut context = open();
        assert_identical(&expected, &talk(&mut context, &|| drop(pager.evict_to(0).unwrap())), format!("{weights:?}"));
        let unpaged = pager.unpaged();
        assert!(unpaged.iter().map(|entry| entry.bytes).sum::<u64>() >= spec.weight_bytes().unwrap(), "{unpaged:?}");
        assert!(pager.stats().bytes_read > 0, "the KV cache is paged all the same");
        drop(context);
        assert_eq!((pager.unpaged(), pager.stats().working_set_bytes), (Vec::new(), 0));
    }
}

#[test]
fn loading_without_weights_pages_nothing() {
    let _exclusive = exclusive();
    let (pager, path) = (pager(), model_path(small(Family::Llama).with_weights(Weights::Q4_0)));
    let defaults = LlamaModelParams::default;
    for params in [defaults().with_vocab_only(true), defaults().with_use_mmap(false).with_no_alloc(true)] {
        let model = load_with(&path, &params);
        pager.wait_until_restored().unwrap();
        assert_eq!(model.vocab().tokenize(b"ab", false, false).len(), 1);
        assert_eq!((pager.stats().working_set_bytes, pager.stats().bytes_read), (0, 0));
    }
}

#[test]
fn a_truncated_model_fails_to_load() {
    let _exclusive = exclusive();
    let (pager, folder) = (pager(), scratch());
    let path = small(Family::Llama).write(&folder).unwrap();
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.set_len(file.metadata().unwrap().len() - 100).unwrap();
    assert!(LlamaModel::load_from_file(backend(), &path, &LlamaModelParams::default()).is_err());
    assert_eq!(pager.stats().working_set_bytes, 0);
}
