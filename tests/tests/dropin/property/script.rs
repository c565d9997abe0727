//! A seeded sequence of llama-cpp-2 calls. It knows nothing of the pager, so both sides run the very same code.

use std::fmt::Debug;
use std::num::NonZeroU8;
use std::path::{Path, PathBuf};

use llama_paging::context::LlamaContext;
use llama_paging::context::session::{LlamaStateSeqFlags, SeqState};
use llama_paging::llama_batch::LlamaBatch;
use llama_paging::model::LlamaLoraAdapter;
use llama_paging_tests::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::pick;
use super::setup::Setup;
use crate::state;

const CALLS: usize = 40;

/// All that a program can see of one call.
#[derive(Default)]
pub struct Step {
    /// The call, its result, and the positions that each sequence holds afterwards.
    pub summary: String,
    pub logits: Vec<f32>,
    pub saved: Vec<u8>,
}

impl Step {
    fn new(call: String, result: impl Debug) -> Self {
        Self { summary: format!("{call} -> {result:?}"), ..Self::default() }
    }
}

/// Saved state, in each of the forms that llama-cpp-2 has.
enum Snapshot {
    File(PathBuf),
    SequenceFile(PathBuf),
    Bytes(Vec<u8>),
    SequenceBytes(SeqState, Vec<u8>),
}

/// Loads the model, makes the calls, and passes each to `after`. Files go in `folder`. A decode that
/// fails is made again for as long as `retry` says so.
pub fn run(setup: Setup, folder: &Path, retry: &dyn Fn() -> bool, mut after: impl FnMut(Step)) {
    let mut model = load_with(setup.spec.write(folder).unwrap(), &setup.model_params());
    let lora = model.lora_adapter_init(setup.spec.write_lora(folder).unwrap()).unwrap();
    let context = context(&model, setup.context_params());
    let rng = SmallRng::seed_from_u64(!setup.spec.seed);
    let mut script = Script { setup, folder, retry, context, lora, rng, snapshots: Vec::new(), copy_pending: false };
    after(Step::new("load".into(), ()));
    for index in 0..CALLS {
        let mut step = if index == 0 || index == CALLS - 1 { script.decode() } else { script.call() };
        let held = |seq| script.context.kv_cache_seq_pos_min(seq)..=script.context.kv_cache_seq_pos_max(seq);
        step.summary += &format!(" {:?}", (0..setup.sequences).map(held).collect::<Vec<_>>());
        after(step);
    }
}

struct Script<'a> {
    setup: Setup,
    folder: &'a Path,
    retry: &'a dyn Fn() -> bool,
    context: LlamaContext<'a>,
    lora: LlamaLoraAdapter,
    rng: SmallRng,
    snapshots: Vec<Snapshot>,
    /// A copy between streams moves its bytes at the next decode. Until then stock saves whatever the target's dead
    /// cells held, and overwrites what is loaded, so there is no right answer to compare with.
    copy_pending: bool,
}

impl Script<'_> {
    fn call(&mut self) -> Step {
        match self.rng.random_range(0..100) {
            0..14 => self.remove(),
            14..23 if self.setup.sequences > 1 => self.copy(),
            23..25 => self.keep(),
            25..31 if self.can_shift() => self.shift(),
            31..33 if self.can_shift() => self.divide(),
            33..35 => {
                self.context.clear_kv_cache();
                Step::new("clear".into(), ())
            }
            35..45 if !self.copy_pending => self.save(),
            45..55 if !self.copy_pending && !self.snapshots.is_empty() => self.load(),
            55..58 => self.adapt(),
            _ => self.decode(),
        }
    }

    /// Stock aborts when it shifts a quantised latent cache.
    fn can_shift(&self) -> bool {
        use llama_paging::context::params::KvCacheType::F16;
        self.setup.spec.family != Family::DeepSeek2 || self.setup.kv_types[0] == F16
    }

    fn sequence(&mut self) -> i32 {
        self.rng.random_range(0..self.setup.sequences)
    }

    fn end_of(&self, sequence: i32) -> u32 {
        (self.context.kv_cache_seq_pos_max(sequence) + 1) as u32
    }

    /// Two positions in order, often on or beside the edge of a block.
    fn span(&mut self, sequence: i32) -> (u32, u32) {
        let end = self.end_of(sequence);
        let [a, b] = [(); 2].map(|()| match self.rng.random_range(0..3) {
            0 => pick(&mut self.rng, &[0, 1, 255, 256, 257, 512]).min(end),
            _ => self.rng.random_range(0..=end),
        });
        (a.min(b), a.max(b))
    }

    fn decode(&mut self) -> Step {
        let first = self.sequence();
        let mixing = if self.setup.slides() && !self.setup.unified { 0.0 } else { 0.3 };
        let sequences: Vec<_> =
            (0..self.setup.sequences).filter(|&seq| seq == first || self.rng.random_bool(mixing)).collect();
        let (mut batch, mut outputs, mut parts) = (LlamaBatch::new(1024, 1), Vec::new(), Vec::new());
        let most = if self.setup.slides() { self.setup.ubatch as usize / sequences.len() } else { usize::MAX };
        for sequence in sequences {
            let start = self.end_of(sequence) as usize;
            if self.setup.spec.family == Family::Lfm2 {
                // Some calls leave stock's attention cells past the recurrent state's end. A failed decode drops those.
                self.context.clear_kv_cache_seq(Some(sequence as u32), Some(start as u32), None).unwrap();
            }
            let count = match self.rng.random_range(0..8) {
                0..2 => 1,
                2..5 => self.rng.random_range(2..12),
                5 => 256 - start % 256,
                _ => self.rng.random_range(60..300),
            };
            let count = count.min(most);
            for (index, token) in tokens(self.rng.random(), count).into_iter().enumerate() {
                let wanted = index + 1 == count || self.rng.random_bool(0.02);
                outputs.extend(wanted.then_some(batch.n_tokens()));
                batch.add(token, (start + index) as i32, &[sequence], wanted).unwrap();
            }
            parts.push((sequence, count));
        }
        let mut result = self.context.decode(&mut batch);
        while result.is_err() && (self.retry)() {
            result = self.context.decode(&mut batch);
        }
        let mut step = Step::new(format!("decode {parts:?}"), &result);
        if result.is_ok() {
            self.copy_pending = false;
            step.logits = outputs.iter().flat_map(|&index| self.context.get_logits_ith(index)).copied().collect();
        }
        step
    }

    fn remove(&mut self) -> Step {
        let sequence = self.sequence();
        let (from, to) = self.span(sequence);
        let (from, to) =
            pick(&mut self.rng, &[(None, None), (Some(to), None), (None, Some(to)), (Some(from), Some(to))]);
        let sequence = self.rng.random_bool(0.9).then_some(sequence as u32);
        Step::new(format!("remove {sequence:?} {from:?} {to:?}"), self.context.clear_kv_cache_seq(sequence, from, to))
    }

    fn copy(&mut self) -> Step {
        let source = self.sequence();
        let target = (source + self.rng.random_range(1..self.setup.sequences)) % self.setup.sequences;
        let partial = self.setup.unified && self.setup.spec.family != Family::Lfm2 && self.rng.random();
        let end = partial.then(|| self.span(source).1);
        self.context.kv_cache_seq_rm(target, None, None).unwrap();
        self.copy_pending = !self.setup.unified;
        let result = self.context.kv_cache_seq_cp(source, target, None, end);
        Step::new(format!("copy {source} to {target} up to {end:?}"), result)
    }

    fn keep(&mut self) -> Step {
        let sequence = self.sequence();
        self.context.llama_kv_cache_seq_keep(sequence);
        Step::new(format!("keep {sequence}"), ())
    }

    /// Either a context shift, which closes a gap, or a move of the tail to later positions.
    fn shift(&mut self) -> Step {
        let sequence = self.sequence();
        let (from, to) = self.span(sequence);
        let closes = self.rng.random_bool(0.7) && self.context.kv_cache_seq_rm(sequence, Some(from), Some(to)).is_ok();
        let delta = if closes { from as i32 - to as i32 } else { self.rng.random_range(1..40) };
        let result = self.context.kv_cache_seq_add(sequence, Some(to), None, delta);
        Step::new(format!("shift {sequence} from {to} by {delta}"), result)
    }

    fn divide(&mut self) -> Step {
        let sequence = self.sequence();
        let result = self.context.kv_cache_seq_div(sequence, None, None, NonZeroU8::new(2).unwrap());
        Step::new(format!("divide {sequence}"), result)
    }

    fn adapt(&mut self) -> Step {
        match self.rng.random_bool(0.7) {
            true => Step::new("set LoRA".into(), self.context.lora_adapter_set(&mut self.lora, 0.5)),
            false => Step::new("remove LoRA".into(), self.context.lora_adapter_remove(&mut self.lora)),
        }
    }

    fn save(&mut self) -> Step {
        let (sequence, path) = (self.sequence(), self.folder.join(format!("state-{}", self.snapshots.len())));
        let (call, saved, snapshot) = match self.rng.random_range(0..4) {
            0 => {
                self.context.state_save_file(&path, &tokens(0, 3)).unwrap();
                ("save all to a file".into(), std::fs::read(&path).unwrap(), Snapshot::File(path))
            }
            1 => {
                self.context.state_seq_save_file(&path, sequence, &tokens(0, 3)).unwrap();
                (format!("save {sequence} to a file"), std::fs::read(&path).unwrap(), Snapshot::SequenceFile(path))
            }
            2 => {
                let bytes = state::bytes(&self.context);
                ("save all".into(), bytes.clone(), Snapshot::Bytes(bytes))
            }
            _ => {
                let state = self.context.state_seq_get(sequence, LlamaStateSeqFlags::empty()).unwrap();
                let bytes = state::sequence_bytes(&self.context, sequence, LlamaStateSeqFlags::empty());
                (format!("save {sequence}"), bytes.clone(), Snapshot::SequenceBytes(state, bytes))
            }
        };
        self.snapshots.push(snapshot);
        Step { saved: saved.clone(), ..Step::new(call, saved.len()) }
    }

    /// Loads an earlier snapshot. Now and then a sequence's bytes are cut short, and the load fails half-way. The other
    /// forms are left whole, because stock reads past their end.
    fn load(&mut self) -> Step {
        let (sequence, index) = (self.sequence(), self.rng.random_range(0..self.snapshots.len()));
        let percent = if self.rng.random_bool(0.3) { self.rng.random_range(20..100) } else { 100 };
        let context = &mut self.context;
        let loaded = match &self.snapshots[index] {
            Snapshot::File(path) => context.state_load_file(path, 3).is_ok(),
            Snapshot::SequenceFile(path) => context.state_seq_load_file(path, sequence, 3).is_ok(),
            Snapshot::Bytes(bytes) => state::set(context, bytes),
            Snapshot::SequenceBytes(state, _) if percent == 100 => context.state_seq_set(state, sequence).is_ok(),
            Snapshot::SequenceBytes(_, bytes) => {
                state::set_sequence(context, sequence, &bytes[..bytes.len() * percent / 100])
            }
        };
        if !loaded {
            // Where a model has two caches, stock leaves the first one's cells marked and unwritten.
            context.kv_cache_seq_rm(sequence, None, None).unwrap();
        }
        Step::new(format!("load snapshot {index} (as {sequence}, {percent}%)"), loaded)
    }
}
