//! A forked child gets errors, can drop everything and end, and never harms its parent.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use llama_paging::Pager;
use llama_paging::context::LlamaContext;
use llama_paging::pressure::{Monitor, MonitorConfig};
use llama_paging_tests::*;

use crate::conversations::config;
use crate::disk::{Disk, Kind};

const SPEC: Spec = Spec::tiny(Family::Lfm2).with_weights(Weights::Q4_0);

/// What the parent's other threads are doing at the fork.
#[derive(Clone, Copy, Debug)]
enum Moment {
    Idle,
    Evicted,
    Restoring,
    Evicting,
    Decoding,
}

/// The orders in which the context, the model, the monitor and the pager can go. A model outlives its context.
const ORDERS: [&str; 12] =
    ["cmop", "cmpo", "comp", "copm", "cpmo", "cpom", "ocmp", "ocpm", "opcm", "pcmo", "pcom", "pocm"];

/// Makes every call that a child might. Each has to return, and with an error if it can give one.
pub fn assert_calls_fail(pager: &Pager, context: &mut LlamaContext) {
    let mut batch = batch(context, &[(0, &tokens(3, 1))]);
    assert!(context.decode(&mut batch).is_err(), "the child decoded");
    assert!(pager.take_error().is_some(), "the pager does not say why");
    assert!(pager.evict_to(0).is_err() && pager.set_budget(None).is_err(), "the child evicted");
    assert!(pager.flush().is_err() && pager.wait_until_restored().is_err(), "the child moved KV");
    if let Ok(chats) = pager.conversations() {
        assert!(chats.save(context, 0, "chat", &[], b"child").is_err(), "the child saved");
        assert!(
            chats.resume(context, 0, "chat").is_err() && chats.delete("chat").is_err(),
            "the child resumed or deleted"
        );
    }
    pager.prefetch();
    _ = (pager.stats(), pager.budget(), pager.least_budget(), pager.idle_for());
    _ = (pager.unpaged(), pager.memory_map(), pager.timeline());
    context.clear_kv_cache();
}

fn check(moment: Moment) {
    let _exclusive = exclusive();
    let params = || context_params(512);
    let (history, more, question) = (tokens(1, 260), tokens(2, 10), tokens(3, 4));
    let [if_resumed, expected, beside] =
        [&[&history, &question][..], &[&history, &more, &question], &[&question]].map(|turns| {
            let model = load(SPEC);
            let mut context = context(&model, params());
            turns.iter().map(|turn| decode(&mut context, turn)).last().unwrap()
        });

    let (folder, disk) = (scratch(), Disk::new());
    let pager = Pager::new(config(folder.path()).with_write_behind(false).with_file_system(disk.shared())).unwrap();
    let monitor = Monitor::start(&pager, MonitorConfig::new().with_system_signals(false)).unwrap();
    let model = load(SPEC);
    let mut context = context(&model, params());
    decode(&mut context, &history);
    pager.conversations().unwrap().save(&mut context, 0, "chat", &history, b"parent").unwrap();
    // A thread that is not in the child still holds these there, as it would in an app.
    let other_model = std::sync::Arc::new(load(SPEC));

    for (index, order) in ORDERS.into_iter().enumerate() {
        let what = format!("{moment:?}, order {order}");
        decode(&mut context, &more);
        let busy = make_busy(moment, &pager, &disk, &other_model, &beside);
        let Some(child) = fork() else {
            if index % 3 > 0 {
                monitor.on_trim_memory(15);
                monitor.on_foreground();
                assert_calls_fail(&pager, &mut context);
            }
            let (mut monitor, mut pager) = (Some(monitor), Some(pager));
            let mut drop_others = |letters: &str| {
                letters.chars().for_each(|letter| if letter == 'o' { monitor = None } else { pager = None });
            };
            let mut between = order.split(['c', 'm']);
            drop_others(between.next().unwrap());
            drop(context);
            drop_others(between.next().unwrap());
            drop(model);
            drop_others(between.next().unwrap());
            end_child(index % 2 == 0);
        };
        disk.heal();
        child.assert_succeeds(&what);
        busy.into_iter().for_each(|thread| thread.join().unwrap());

        assert_identical(&expected, &decode(&mut context, &question), &what);
        let chats = pager.conversations().unwrap();
        assert_eq!(chats.resume(&mut context, 0, "chat").unwrap().metadata, b"parent", "{what}");
    }
    // The saved blocks are read from flash again, and not from this pager's memory.
    drop((monitor, context, pager));
    let pager = Pager::new(config(folder.path())).unwrap();
    let mut context = llama_paging_tests::context(&model, params());
    pager.conversations().unwrap().resume(&mut context, 0, "chat").unwrap();
    assert_identical(&if_resumed, &decode(&mut context, &question), "the saved conversation");
}

/// Returns once `moment` has come, with the thread that brings it about, if it takes one.
fn make_busy(
    moment: Moment,
    pager: &Pager,
    disk: &Disk,
    model: &std::sync::Arc<llama_paging::model::LlamaModel>,
    expected: &[f32],
) -> Option<thread::JoinHandle<()>> {
    let kind = if matches!(moment, Moment::Evicting) { Kind::Write } else { Kind::ReadModel };
    match moment {
        Moment::Idle => return pager.wait_until_restored().map(|()| None).unwrap(),
        Moment::Evicted => return pager.evict_to(0).map(|_| None).unwrap(),
        Moment::Restoring | Moment::Decoding => drop(pager.evict_to(0).unwrap()),
        Moment::Evicting => {}
    }
    let begun = disk.slow_down(kind, Duration::from_millis(20));
    let thread = match moment {
        Moment::Evicting => {
            let pager = pager.clone();
            Some(thread::spawn(move || drop(pager.evict_to(0).unwrap())))
        }
        Moment::Decoding => {
            let (model, expected) = (model.clone(), expected.to_vec());
            let ask = move || decode(&mut context(&model, context_params(512)), &tokens(3, 4));
            Some(thread::spawn(move || assert_identical(&expected, &ask(), "beside the fork")))
        }
        _ => {
            pager.prefetch();
            None
        }
    };
    begun();
    thread
}

#[test]
fn when_all_is_resident() {
    check(Moment::Idle);
}

#[test]
fn when_all_is_evicted() {
    check(Moment::Evicted);
}

#[test]
fn during_a_restore() {
    check(Moment::Restoring);
}

#[test]
fn during_an_eviction() {
    check(Moment::Evicting);
}

#[test]
fn during_a_decode() {
    check(Moment::Decoding);
}

#[test]
fn a_living_child_does_not_keep_the_folder_locked() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let pager = Pager::new(config(folder.path())).unwrap();
    let (mut parent_end, mut child_end) = std::os::unix::net::UnixStream::pair().unwrap();
    let Some(child) = fork() else {
        drop(parent_end);
        child_end.write_all(b"x").unwrap();
        _ = child_end.read(&mut [0]);
        end_child(false);
    };
    drop(child_end);
    parent_end.read_exact(&mut [0]).unwrap();
    drop(pager);
    let next = Pager::new(config(folder.path()));
    drop(parent_end);
    child.assert_succeeds("the waiting child");
    next.expect("the folder is free");
}
