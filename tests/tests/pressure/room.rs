//! With no budget set, a pager stays within the room that the system has, and gives way within a pass.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, io, thread};

use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

/// A memory cgroup, v1 or v2, which is removed on drop.
struct Cgroup(PathBuf);

impl Cgroup {
    fn with_limit(bytes: u64) -> io::Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let own = |prefix: &str| memberships.lines().find_map(|line| Some(Path::new(line.split_once(prefix)?.1)));
        // Under v2 a group that has processes cannot have limited children, so the new one goes beside it.
        let (parent, limit, swap) = match (own(":memory:/"), own("0::/")) {
            (Some(own), _) => {
                (Path::new("/sys/fs/cgroup/memory").join(own), "memory.limit_in_bytes", "memory.swappiness")
            }
            (_, Some(own)) => {
                (Path::new("/sys/fs/cgroup").join(own.parent().unwrap_or(own)), "memory.max", "memory.swap.max")
            }
            _ => return Err(io::Error::other("there is no memory controller")),
        };
        let folder = parent.join(format!("llama-paging-test-{}", std::process::id()));
        fs::create_dir(&folder)?;
        let group = Self(folder);
        fs::File::options().write(true).open(group.0.join(limit))?.write_all(bytes.to_string().as_bytes())?;
        // A kernel can be built without the accounting of swap.
        _ = fs::write(group.0.join(swap), "0");
        Ok(group)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if !eventually(|| fs::remove_dir(&self.0).is_ok()) {
            eprintln!("cannot remove {}", self.0.display());
        }
    }
}

/// Runs `program` with no pager, and then under one with no budget in a child that has two thirds of the large model.
fn assert_lives_in_a_cgroup(program: impl Fn() -> Vec<f32>) {
    let _exclusive = exclusive();
    if let Some((group, folder)) = child_case() {
        fs::write(Path::new(&group).join("cgroup.procs"), "0").unwrap();
        let pager = Pager::new(PagerConfig::new(folder).with_trap(true)).unwrap();
        println!("\nlogits {}", digest(&program()));
        return assert!(pager.budget().is_none() && pager.stats().bytes_read > LARGE.weight_bytes().unwrap() * 5 / 4);
    }
    let group = match Cgroup::with_limit(LARGE.weight_bytes().unwrap() * 2 / 3) {
        Ok(group) => group,
        // The harness captures `eprintln`, and this has to be seen.
        Err(error) => {
            _ = writeln!(io::stderr(), "SKIPPED: this test needs the right to make a cgroup: {error}");
            return;
        }
    };
    let expected = format!("logits {}", digest(&program()));
    let output = run_case(group.0.to_str().unwrap(), scratch().path(), &[]);
    let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && report.contains(&expected), "{}\n{report}{errors}", output.status);
}

#[test]
fn in_a_cgroup_smaller_than_the_model_it_streams() {
    assert_lives_in_a_cgroup(|| converse(&mut context(&load(LARGE), context_params(512)), 8, || ()));
}

#[test]
fn weights_make_way_for_more_models_and_contexts() {
    assert_lives_in_a_cgroup(|| {
        let model = load(LARGE);
        let mut first = context(&model, context_params(512));
        decode(&mut first, &tokens(1, 2));
        let vocabularies: Vec<_> = (0..3).map(|_| load_with(real_model_path(), &Default::default())).collect();
        let _contexts: Vec<_> = (0..8).map(|_| context(&vocabularies[0], context_params(256))).collect();
        decode(&mut first, &tokens(2, 2))
    });
}

#[test]
fn blocks_that_are_mostly_unused_are_charged_for_as_they_are_counted() {
    in_own_process(|_| {
        let pager = pager();
        let model = load(Spec::tiny(Family::Llama));
        let mut context = context(&model, flash_params(64 * 256, true).with_n_seq_max(64));
        decode(&mut context, &tokens(1, 1));
        let (counted, charged) = (pager.stats().kv_bytes, anonymous_bytes());
        (1..64).for_each(|sequence| drop(decode_seq(&mut context, sequence, &tokens(1, 1))));
        assert!(anonymous_bytes() - charged > (pager.stats().kv_bytes - counted) * 9 / 10);
    });
}

/// A short batch is the hard case: it is tempting to pin all that it needs at once.
#[test]
fn an_eviction_returns_while_a_decode_is_still_running() {
    let _exclusive = exclusive();
    for count in [4, 64] {
        let expected = decode(&mut context(&load(LARGE), context_params(256)), &tokens(1, count));
        let pager = pager();
        let model = load(LARGE);
        let mut context = context(&model, context_params(256));
        decode(&mut context, &tokens(1, count));

        // On a busy machine the decode can end before this thread has had its turn, so one success is enough.
        let gave_way = (0..10).any(|_| {
            context.clear_kv_cache();
            pager.wait_until_restored().unwrap();
            let (ended, read) = (AtomicBool::new(false), pager.stats().bytes_read);
            let (logits, was_running) = thread::scope(|scope| {
                let decoding = scope.spawn(|| (decode(&mut context, &tokens(1, count)), ended.store(true, SeqCst)).0);
                assert!(eventually(|| pager.idle_for().is_zero() || ended.load(SeqCst)));
                // This lets the decode get past building its graph, when it has pinned nothing yet.
                thread::sleep(Duration::from_millis(10));
                let report = pager.evict_to(0).unwrap();
                let was_running = !ended.load(SeqCst) && report.resident_after < report.resident_before / 2;
                (decoding.join().unwrap(), was_running)
            });
            assert_identical(&expected, &logits, format!("{count} tokens"));
            // A decode that had only its last steps left would have had no layers to read back.
            was_running && pager.stats().bytes_read - read > LARGE.weight_bytes().unwrap() / 4
        });
        assert!(gave_way, "a batch of {count} tokens never gave way");
    }
}
