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
