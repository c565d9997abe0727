//! A pager holds its folder until it is dropped and no longer, and what it leaves evicted there stays safe.

use std::path::Path;

use llama_paging::{Pager, PagerError};
use llama_paging_tests::*;

use crate::conversations::config;

const SPEC: Spec = Spec::tiny(Family::Llama);

/// Deletes the first pager's conversation, and writes enough to reuse all the space that looks free.
fn take_over(folder: &Path) {
    let pager = Pager::new(config(folder)).expect("the folder is free");
    let (model, chats) = (load(SPEC), pager.conversations().unwrap());
    chats.delete("first").unwrap();
    let mut context = context(&model, context_params(1024));
    for (seed, name) in (10..).zip(["second", "third"]) {
        context.clear_kv_cache();
        decode(&mut context, &tokens(seed, 800));
        chats.save(&mut context, 0, name, &[], b"").unwrap();
    }
    chats.delete("second").unwrap();
}

/// Leaves one context with saved KV and one with unsaved KV evicted, drops their pager, and has `next` use the folder.
fn check(next: impl Fn(&Path)) {
    let folder = scratch();
    let talk = |meanwhile: &mut dyn FnMut(&mut llama_paging::context::LlamaContext)| {
        let model = load(SPEC);
        let mut contexts = [(); 2].map(|()| context(&model, context_params(1024)));
        (1..).zip(&mut contexts).for_each(|(seed, context)| drop(decode(context, &tokens(seed, 300))));
        meanwhile(&mut contexts[0]);
        contexts.map(|mut context| decode(&mut context, &tokens(3, 8))).concat()
    };
    let expected = talk(&mut |_| ());
    let third = {
        let model = load(SPEC);
        let mut context = context(&model, context_params(1024));
        decode(&mut context, &tokens(11, 800));
        decode(&mut context, &tokens(3, 8))
    };

    let mut pager = Some(Pager::new(config(folder.path())).unwrap());
    let actual = talk(&mut |context| {
        let pager = pager.take().unwrap();
        pager.conversations().unwrap().save(context, 0, "first", &[], b"").unwrap();
        pager.evict_to(0).unwrap();
        assert_eq!(pager.stats().kv_bytes, 0);
        drop(pager);
        next(folder.path());
    });
    assert_identical(&expected, &actual, "the contexts that lost their pager");

    // Those contexts have been dropped since, which must not have freed space that is now another's.
    let pager = Pager::new(config(folder.path())).unwrap();
    let (model, chats) = (load(SPEC), pager.conversations().unwrap());
    let mut context = context(&model, context_params(1024));
    assert!(matches!(chats.history("first"), Err(PagerError::NoSuchConversation(_))));
    chats.resume(&mut context, 0, "third").unwrap();
    assert_identical(&third, &decode(&mut context, &tokens(3, 8)), "the next owner's conversation");
}

#[test]
fn a_second_pager_takes_the_folder_while_evicted_contexts_live() {
    let _exclusive = exclusive();
    check(take_over);
}

#[test]
fn another_process_takes_the_folder_while_evicted_contexts_live() {
    let _exclusive = exclusive();
    if let Some((_, folder)) = child_case() {
        return take_over(&folder);
    }
    check(|folder| {
        let output = run_case("take over", folder, &[]);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    });
}
