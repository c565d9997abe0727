//! Under a limit on address space, calls fail or give the right logits, and work again once it is lifted.

use std::path::Path;
use std::process::Output;

use llama_paging::model::LlamaModel;
use llama_paging::model::params::LlamaModelParams;
use llama_paging::{Pager, PagerConfig};
use llama_paging_tests::*;

const SPEC: Spec = Spec::tiny(Family::Lfm2).with_weights(Weights::Q4_0);
const STEPS: [&str; 5] = ["pager", "model", "context", "prompt", "question"];

/// Sets the limit before one step, and lifts it at the first that fails, which then has to work.
struct Limit<'a> {
    from: &'a str,
    room: u64,
    failures: u32,
}

impl Limit<'_> {
    fn step<T, E: std::fmt::Debug>(&mut self, name: &str, mut step: impl FnMut() -> Result<T, E>) -> T {
        if name == self.from {
            // A thread that is just starting maps an arena of 64 MiB, which would leave less room than none.
            let mut size = 0;
            while std::mem::replace(&mut size, status_bytes("VmSize")) != size {
                std::thread::sleep(std::time::Duration::from_millis(30));
            }
            set_limit(libc::RLIMIT_AS, Some(size + self.room));
        }
        step().unwrap_or_else(|_| {
            set_limit(libc::RLIMIT_AS, None);
            self.failures += 1;
            step().unwrap_or_else(|error| panic!("{name} fails with no limit: {error:?}"))
        })
    }
}

/// The child's side. It allocates nothing of its own under the limit.
fn talk(paged: bool, mut limit: Limit, folder: &Path) {
    let (path, config) = (model_path(SPEC), PagerConfig::new(folder).with_trap(true));
    let mut batches = [0..40, 40..48].map(|positions| {
        let mut batch = llama_paging::llama_batch::LlamaBatch::new(positions.len(), 1);
        for (token, position) in tokens(1, positions.len()).into_iter().zip(positions.clone()) {
            batch.add(token, position, &[0], position + 1 == positions.end).unwrap();
        }
        batch
    });
    let mut configs = vec![config.clone(), config];

    let pager = limit.step("pager", || paged.then(|| Pager::new(configs.pop().unwrap())).transpose());
    let model = limit.step("model", || LlamaModel::load_from_file(backend(), &path, &LlamaModelParams::default()));
    let mut context = limit.step("context", || model.new_context(backend(), context_params(512).with_n_batch(64)));
    limit.step("prompt", || context.decode(&mut batches[0]));
    limit.step("question", || {
        // An eviction that gets no memory may fail too.
        pager.as_ref().map(|pager| pager.evict_to(0)).transpose().map_err(drop)?;
        context.decode(&mut batches[1]).map_err(drop)
    });
    let logits = digest(context.get_logits_ith(7));
    drop(context);
    drop((model, pager));
    set_limit(libc::RLIMIT_AS, None);
    println!("\nlogits {logits}, failures {}", limit.failures);
}

#[test]
fn where_stock_does_not_abort_a_pager_does_not() {
    let _exclusive = exclusive();
    if let Some((case, folder)) = child_case() {
        let [side, from, room] = case.split(' ').collect::<Vec<_>>()[..] else { panic!("{case}") };
        return talk(side == "paged", Limit { from, room: room.parse().unwrap(), failures: 0 }, &folder);
    }
    let (folder, model) = (scratch(), load(SPEC));
    let mut context = context(&model, context_params(512).with_n_batch(64));
    decode(&mut context, &tokens(1, 40));
    let expected = format!("logits {}, ", digest(&decode(&mut context, &tokens(1, 8))));

    let printed = |output: &Output, text: &str| String::from_utf8_lossy(&output.stdout).contains(text);
    let (mut with_errors, mut without, mut stock_aborts, mut wrong) = (0, 0, 0, Vec::new());
    // From 64 KiB to 1 GiB, in 15 steps, each of which starts a little later for the next call.
    for (index, from) in STEPS.into_iter().enumerate() {
        for doublings in 0..15 {
            let room = ((64 << 10) << doublings) * (STEPS.len() + index) / STEPS.len();
            // With one arena the test's thread allocates as a main thread does, and not from space reserved earlier.
            let arenas = [("MALLOC_ARENA_MAX", if (index + doublings) % 3 == 0 { "8" } else { "1" })];
            let run = |side| run_case(&format!("{side} {from} {room}"), folder.path(), &arenas);
            let paged = run("paged");
            if paged.status.success() && printed(&paged, &expected) {
                *(if printed(&paged, "failures 0") { &mut without } else { &mut with_errors }) += 1;
            } else if paged.status.code().is_none() && !run("stock").status.success() {
                stock_aborts += 1;
            } else {
                let errors = String::from_utf8_lossy(&paged.stderr);
                wrong.push(format!("{room} bytes from the {from} on, {arenas:?}: {}: {}", paged.status, errors.trim()));
            }
        }
    }
    println!("{with_errors} runs had errors, {without} had none, and in {stock_aborts} stock aborts too");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(with_errors >= 10 && without >= 5, "the limits miss the range that matters");
}
