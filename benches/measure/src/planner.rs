//! The planner's own time, as the number of items grows.

use std::hint::black_box;

use anyhow::Result;
use llama_paging::planner::{self, Costs, Item};
use llama_paging_harness::summary::median_seconds;
use llama_paging_harness::table::table;

const STAGES: usize = 28;
const ITEM_BYTES: u64 = 2 << 20;

pub fn run() -> Result<()> {
    let mut rows = Vec::new();
    for count in [1_000, 10_000, 100_000] {
        // Half of each stage is KV, which compresses to between 50 and 90%. Storage is slow, so that it pays to.
        let items: Vec<Item> = (0..count)
            .map(|index| {
                let mut item = Item::new(index * STAGES / count, ITEM_BYTES);
                let percent = 50 + index as u64 * 7919 % 41;
                item.compressed_bytes = (index * 2 * STAGES / count % 2 == 1).then_some(ITEM_BYTES * percent / 100);
                item
            })
            .collect();
        let total = count as u64 * ITEM_BYTES;
        let mut costs = Costs::default();
        (costs.cores, costs.compute_cores) = (8, 4);
        costs.compute = vec![total as f64 / 20e9 / STAGES as f64; STAGES];

        let seconds = median_seconds(21, || {
            black_box(planner::plan(&items, &costs, total / 2));
            Ok(())
        })?;
        let per_step = seconds * 1e9 / (count as f64 * (count as f64).log2());
        let (memory, time) = (format!("{} GiB", total.div_ceil(1 << 30)), format!("{:.2} ms", seconds * 1e3));
        rows.push([count.to_string(), memory, time, format!("{per_step:.0}")]);
    }
    print!("{}", table(["items", "memory", "time to plan", "ns / (n log2 n)"], rows));
    Ok(())
}
