//! The pager's idle-time work hangs no call, and takes back no memory that an eviction has freed.

use std::time::Duration;

use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

use crate::disk::{Disk, Kind};

const MIB: u64 = 1 << 20;
const CALLS: [&str; 4] = ["save", "decode", "evict", "drop"];

/// Makes each call in a child of its own, once an idle pager has begun an operation of this kind.
///
/// `spare` is the budget's room past the least. The pager lends staging memory in proportion to that.
fn check(spec: Spec, prompt: usize, kind: Kind, cases: &[(&str, u64)]) {
    let _exclusive = exclusive();
    let params = || context_params(512).with_n_batch(prompt as u32);
    let Some((case, folder)) = child_case() else {
        let expected = {
            let model = load(spec);
            let mut context = context(&model, params());
            [prompt, 1, 1].map(|count| digest(&decode(&mut context, &tokens(1, count))))[2]
        };
        for (call, spare) in cases {
            let output = run_case(&format!("{call} {spare}"), scratch().path(), &[]);
            let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let is_right = output.status.success() && report.contains(&format!("logits {expected}"));
            assert!(is_right, "{call} with {spare} bytes to spare: {}\n{report}{errors}", output.status);
        }
        return;
    };
    let (call, spare) = case.split_once(' ').unwrap();
    let disk = Disk::new();
    let pager = Pager::new(PagerConfig::new(&folder).with_trap(true).with_file_system(disk.shared())).unwrap();
    let model = load(spec);
    let mut context = context(&model, params());
    decode(&mut context, &tokens(1, prompt));
    pager.set_budget(Some(pager.least_budget() + spare.parse::<u64>().unwrap())).unwrap();
    decode(&mut context, &tokens(1, 1));
    if kind == Kind::ReadModel {
        pager.evict_to(0).unwrap();
        // The survey would otherwise wait for the next call.
        pager.set_budget(pager.budget()).unwrap();
    }
    disk.slow_down(kind, Duration::from_millis(150))();
    // The operation that has begun stays slow.
    disk.heal();
    println!("\nthe idle-time work has begun");
    match call {
        "save" => drop(context.state_seq_save_file(folder.join("state"), 0, &[]).unwrap()),
        "evict" => drop(pager.evict_to(0).unwrap()),
        "drop" => drop(pager),
        _ => {}
    }
    println!("\nlogits {}", digest(&decode(&mut context, &tokens(1, 1))));
}

#[test]
fn during_the_survey_of_flash() {
    // With 127 MiB to spare, the survey leaves too little staging memory for one block of KV.
    check(LARGE, 4, Kind::ReadModel, &CALLS.map(|call| (call, 127 * MIB)));
}

#[test]
fn during_a_write_behind() {
    check(Spec::tiny(Family::Llama), 260, Kind::Write, &CALLS.map(|call| (call, 8 * MIB)));
}

#[test]
fn idle_time_work_stays_within_the_target_of_an_eviction_and_goes_on_after_the_next_call() {
    let _exclusive = exclusive();
    // The first has flash to measure, and the second a block to write.
    for (spec, prompt) in [(LARGE, 1), (Spec::tiny(Family::Llama), 260)] {
        let (folder, disk) = (scratch(), Disk::new());
        let pager = Pager::new(PagerConfig::new(folder.path()).with_file_system(disk.shared())).unwrap();
        let model = load(spec);
        let mut context = context(&model, context_params(512));
        decode(&mut context, &tokens(1, prompt));
        pager.wait_until_restored().unwrap();
        let target = pager.evict_to(pager.stats().resident_bytes - 1).unwrap().resident_after;
        pager.evict_to(target).unwrap();

        // Idle-time work begins well within this time, and a slow disk keeps its staging in sight.
        _ = disk.slow_down(if prompt == 1 { Kind::ReadModel } else { Kind::Write }, Duration::from_millis(150));
        for _ in 0..50 {
            assert!(pager.stats().resident_bytes <= target, "{}: {:?}", spec.name(), pager.stats());
            std::thread::sleep(Duration::from_millis(15));
        }
        disk.heal();
        decode(&mut context, &tokens(1, 1));
        assert!(prompt == 1 || eventually(|| pager.stats().bytes_written > 0), "the block was never written");
    }
}
