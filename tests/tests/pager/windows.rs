//! What Windows charges the process for.

use llama_paging::model::params::LlamaModelParams;
use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;
use windows_sys::Win32::System::Memory::{MEM_COMMIT, MEM_PRIVATE, MEMORY_BASIC_INFORMATION, VirtualQuery};

/// The process's share of the system's commit limit.
fn committed_bytes() -> u64 {
    let (mut region, mut total) = (MEMORY_BASIC_INFORMATION::default(), 0);
    // SAFETY: the call only fills in the structure, and fails past the last address.
    while unsafe {
        VirtualQuery(region.BaseAddress.wrapping_byte_add(region.RegionSize), &raw mut region, size_of_val(&region))
    } > 0
    {
        total += if region.State == MEM_COMMIT && region.Type == MEM_PRIVATE { region.RegionSize as u64 } else { 0 };
    }
    total
}

fn working_set_bytes() -> u64 {
    memory_stats::memory_stats().unwrap().physical_mem as u64
}

#[test]
fn a_scratch_file_that_a_crash_of_the_system_has_left_is_removed() {
    let (_exclusive, folder) = (exclusive(), scratch());
    let left = folder.path().join(".llama-paging-scratch-abc");
    std::fs::write(&left, "KV").unwrap();
    let (pager, model) = (Pager::new(PagerConfig::new(&folder)).unwrap(), load(Spec::tiny(Family::Llama)));
    converse(&mut context(&model, context_params(256)), 8, || drop(pager.evict_to(0).unwrap()));
    assert!(!left.exists() && entries(&folder) == 1);
}

#[test]
fn a_conversation_that_a_scanner_holds_for_a_moment_is_waited_for() {
    use std::os::windows::fs::OpenOptionsExt;
    let (_exclusive, folder) = (exclusive(), scratch());
    let (pager, model) =
        (Pager::new(crate::conversations::config(folder.path())).unwrap(), load(Spec::tiny(Family::Llama)));
    let (conversations, mut context) = (pager.conversations().unwrap(), context(&model, context_params(256)));
    decode(&mut context, &tokens(1, 3));
    conversations.save(&mut context, 0, "a", &tokens(1, 3), b"").unwrap();
    let scan = || {
        let file =
            std::fs::File::options().read(true).share_mode(0).open(folder.path().join("chats/a.conversation")).unwrap();
        std::thread::spawn(move || (std::thread::sleep(std::time::Duration::from_millis(50)), drop(file)));
    };
    scan();
    assert_eq!(conversations.history("a").unwrap().tokens, tokens(1, 3));
    scan();
    conversations.save(&mut context, 0, "a", &tokens(1, 3), b"again").unwrap();
    scan();
    conversations.delete("a").unwrap();
}

#[test]
fn eviction_gives_back_ram_and_the_commit_charge() {
    in_own_process(|folder| {
        let pager = Pager::new(PagerConfig::new(folder)).unwrap();
        let model = load_with(real_model_path(), &LlamaModelParams::default());
        let mut context = context(&model, context_params(8192).with_n_threads_batch(2));
        decode(&mut context, &tokens(0, 100));
        let (stats, before) = (pager.stats(), [working_set_bytes(), committed_bytes()]);
        assert!(stats.kv_bytes < 8 << 20 && stats.buffered_files.is_empty(), "{stats:?}");

        pager.evict_to(0).unwrap();
        let after = [working_set_bytes(), committed_bytes()];
        println!("the working set and the commit charge fell from {before:?} to {after:?}");
        for (before, after) in before.into_iter().zip(after) {
            assert!(before.saturating_sub(after) > (stats.weight_bytes + stats.kv_bytes) / 100 * 95, "{stats:?}");
        }
    });
}
