//! No fault gives a wrong token: the call fails, says why, and can be tried again.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use llama_paging::model::params::LlamaModelParams;
use llama_paging::{Pager, PagerConfig, PagerError};
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::disk::{Disk, Fault, Kind};
use crate::{conversations, try_decode};

/// Set `LLAMA_PAGING_FAULTS` for more than the quick subset.
fn fault_count() -> u32 {
    std::env::var("LLAMA_PAGING_FAULTS").map_or(120, |count| count.parse().expect("a number of faults"))
}

#[test]
fn seeded_faults_give_no_wrong_token_and_lose_no_turn() {
    const TURNS: u64 = 12;
    let _exclusive = exclusive();
    let families = [Family::Llama, Family::Gemma3, Family::Lfm2, Family::Qwen3Moe];
    let cases = families.into_iter().zip([Weights::F16, Weights::Q4_0, Weights::Q8_0, Weights::F16]).enumerate();
    let cases = cases.map(|(index, (family, weights))| {
        let spec = Spec::tiny(family).with_weights(weights);
        let params = flash_params(512, index % 2 == 1).with_swa_full(false);
        let model = load(spec);
        let mut stock = context(&model, params.clone());
        (spec, params, (0..TURNS).map(|turn| decode(&mut stock, &tokens(turn, 25))).collect::<Vec<_>>())
    });
    let cases: Vec<_> = cases.collect();

    let (faults, mut errors) = (Arc::new(AtomicU32::new(0)), 0);
    for seed in (0..).take_while(|_| faults.load(Relaxed) < fault_count()) {
        let (spec, params, expected) = &cases[seed as usize % cases.len()];
        let (folder, disk, mut rng) = (scratch(), Disk::new(), SmallRng::seed_from_u64(seed));
        let pager = Pager::new(conversations::config(folder.path()).with_file_system(disk.shared())).unwrap();
        let (model, chats) = (load(*spec), pager.conversations().unwrap());
        let mut context = context(&model, params.clone());
        pager.wait_until_restored().unwrap();

        for (turn, expected) in (0..TURNS).zip(expected) {
            let kind = [Kind::ReadModel, Kind::Read, Kind::Write, Kind::Other][rng.random_range(0..4)];
            let fault = match rng.random_range(0..3) {
                _ if kind == Kind::Other => Fault::Errno(libc::EIO),
                0 => Fault::Errno([libc::EIO, libc::ENOSPC, libc::EROFS][rng.random_range(0..3)]),
                // Not in the model: a first read, as of an embedding row, has no checksum to go by.
                1 if kind == Kind::Read => Fault::Flip,
                _ => Fault::Short(rng.random_range(0..6000)),
            };
            // From some operation on: once, or until the disk is healed.
            let (first, seen, faults) = (rng.random_range(0..6), AtomicU32::new(0), faults.clone());
            let failing = first..if rng.random() { first + 1 } else { u32::MAX };
            disk.set_rule(move |operation| {
                let number = (operation.kind == kind)
                    .then(|| seen.fetch_add(1, Relaxed))
                    .filter(|number| failing.contains(number))?;
                faults.fetch_add(u32::from(number == first), Relaxed);
                Some(fault)
            });

            let what = format!("seed {seed}, turn {turn}, {fault:?} on {kind:?}");
            pager.evict_to(pager.stats().resident_bytes / 4 * rng.random_range(0..3)).unwrap();
            let logits = try_decode(&pager, &mut context, &tokens(turn, 25)).or_else(|_| {
                errors += 1;
                disk.heal();
                try_decode(&pager, &mut context, &tokens(turn, 25))
            });
            assert_identical(expected, &logits.expect(&what), &what);

            let saved = chats.save(&mut context, 0, "chat", &[], &turn.to_le_bytes());
            disk.heal();
            if saved.is_err() {
                errors += 1;
                let on_disk = chats.history("chat").map(|found| u64::from_le_bytes(found.metadata.try_into().unwrap()));
                assert!(on_disk.map_or(turn == 0, |found| found == turn || found + 1 == turn), "{what}");
                chats.save(&mut context, 0, "chat", &[], &turn.to_le_bytes()).expect(&what);
            }
            if rng.random_ratio(1, 3) {
                chats.resume(&mut context, 0, "chat").expect(&what);
            }
        }
    }
    println!("{} faults, of which {errors} failed a call", faults.load(Relaxed));
    assert!(errors >= fault_count() / 4);
}

#[test]
fn on_a_full_disk_kv_stays_and_weights_still_go() {
    let (_exclusive, folder, disk) = (exclusive(), scratch(), Disk::new());
    let spec = Spec::tiny(Family::Llama);
    let stock = converse(&mut context(&load(spec), context_params(1024)), 600, || ());
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
    disk.set_rule(|operation| (operation.kind == Kind::Write).then_some(Fault::Errno(libc::ENOSPC)));
    let paged = converse(&mut context(&load(spec), context_params(1024)), 600, || {
        let (kv_bytes, report, after) = (pager.stats().kv_bytes, pager.evict_to(0).unwrap(), pager.stats());
        assert!(report.shortfall.unwrap().to_string().contains("No space left"));
        assert_eq!((after.kv_bytes, after.store_bytes, after.scratch_bytes), (kv_bytes, 0, 0));
        assert!(pager.memory_map().iter().all(|layer| layer.weights_resident == 0));
    });
    assert_identical(&stock, &paged, "a full disk");
}

#[test]
fn a_model_file_that_changes_gives_the_right_logits_or_an_error() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let (spec, path) = (Spec::tiny(Family::Llama), folder.path().join("model.gguf"));
    let (original, other) = (fs::read(model_path(spec)).unwrap(), fs::read(model_path(spec.with_seed(99))).unwrap());
    let stock = decode(&mut context(&load(spec), context_params(256)), &tokens(0, 8));
    let open = || fs::OpenOptions::new().write(true).open(&path).unwrap();
    let flip_unseen = || {
        let modified = open().metadata().unwrap().modified().unwrap();
        let at = original.len() * 2 / 3;
        open().write_all_at(&[original[at] ^ 1], at as u64).unwrap();
        open().set_modified(modified).unwrap();
    };
    let changes: [(&str, &dyn Fn(), bool); 5] = [
        ("deleted", &|| fs::remove_file(&path).unwrap(), true),
        (
            "renamed over",
            &|| {
                fs::write(folder.path().join("new"), &other)
                    .and_then(|()| fs::rename(folder.path().join("new"), &path))
                    .unwrap()
            },
            true,
        ),
        ("overwritten", &|| open().write_all_at(&other, 0).unwrap(), false),
        ("truncated", &|| open().set_len(original.len() as u64 / 2).unwrap(), false),
        ("one bit flipped", &flip_unseen, false),
    ];

    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true)).unwrap();
    for (what, change, survives) in changes {
        fs::write(&path, &original).unwrap();
        let model = load_with(&path, &LlamaModelParams::default());
        let mut context = context(&model, context_params(256));
        decode(&mut context, &tokens(0, 8));
        context.clear_kv_cache();
        pager.evict_to(0).unwrap();
        change();
        let mut outcome = try_decode(&pager, &mut context, &tokens(0, 8));
        if !survives {
            assert!(outcome.unwrap_err().to_string().contains("model.gguf"), "{what}");
            assert!(pager.wait_until_restored().is_err(), "{what}");
            open().write_all_at(&original, 0).unwrap();
            outcome = try_decode(&pager, &mut context, &tokens(0, 8));
        }
        assert_identical(&stock, &outcome.unwrap(), what);
    }
}

#[test]
fn weights_that_were_never_read_are_not_taken_from_a_changed_file() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let (spec, path) = (Spec::tiny(Family::Llama).with_tied(false), folder.path().join("model.gguf"));
    fs::copy(model_path(spec), &path).unwrap();
    // Otherwise the change could fall in the same tick of the file system's clock.
    fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let pager = Pager::new(PagerConfig::new(&folder)).unwrap();
    let model = load_with(&path, &LlamaModelParams::default());
    pager.wait_until_restored().unwrap();
    fs::write(&path, fs::read(model_path(spec.with_seed(99))).unwrap()).unwrap();
    let outcome = try_decode(&pager, &mut context(&model, context_params(256)), &tokens(0, 8));
    assert!(matches!(outcome, Err(PagerError::ModelChanged { .. })));
}

#[test]
fn a_restore_that_is_refused_memory_fails_and_a_retry_succeeds() {
    // The limit on memory holds for the whole process.
    const CHILD: &str = "LLAMA_PAGING_TEST_CHILD";
    let _exclusive = exclusive();
    let Some(folder) = std::env::var_os(CHILD) else {
        let mut child = test_in_child("faults::a_restore_that_is_refused_memory_fails_and_a_retry_succeeds");
        return assert_passes(child.env(CHILD, scratch().path()));
    };
    let spec = Spec::tiny(Family::Llama).with_shape(Shape { ffn: 8192, ..Shape::TINY });
    let stock = decode(&mut context(&load(spec), context_params(256)), &tokens(0, 8));
    // Trapped pages do not count as data, so the system refuses to make them writable again.
    let pager = Pager::new(PagerConfig::new(folder).with_trap(true)).unwrap();
    let model = load(spec);
    let mut context = context(&model, context_params(256));
    decode(&mut context, &tokens(0, 8));
    context.clear_kv_cache();
    pager.evict_to(0).unwrap();

    let limit_data = |bytes| {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the structure is valid for the call.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let data_kib: u64 = status.split("VmData:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    // Enough for threads and staging, and not for the weights.
    limit_data((data_kib << 10) + (15 << 20));
    let refused = try_decode(&pager, &mut context, &tokens(0, 8));
    limit_data(libc::RLIM_INFINITY);
    assert!(matches!(refused, Err(PagerError::OutOfMemory { .. })), "{:?}", refused.err());
    assert_identical(&stock, &decode(&mut context, &tokens(0, 8)), "the retry");
}
