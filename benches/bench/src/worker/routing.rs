//! Counts the experts that each token needs and lacks, without asking the pager.
//!
//! A stock run shows which experts the router picks. The same tokens then run under the pager, and
//! before each the kernel says which of its picks are in memory. llama-cpp-2 has no way to watch a
//! graph, so this uses llama.cpp's C interface.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};
use llama_cpp_sys_2 as llama;
use llama_paging::Pager;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::protocol::{Routed, Setup};
use super::session::pager_config;
use crate::os::{files, memory};

/// Tokens that fill the pager's cache of experts, and tokens that are counted.
const WARM_UP: usize = 16;
const COUNTED: usize = 48;

type Name = [std::ffi::c_char; 64];

/// What the callback has seen.
#[derive(Default)]
struct Seen {
    record_picks: bool,
    /// The address of each tensor of experts, and the size of one expert in it.
    tensors: HashMap<Name, (usize, usize)>,
    picks: Vec<(Name, usize)>,
}

/// Needs an initialised back end and no pager.
pub(super) fn route(setup: &Setup) -> Result<Routed> {
    let (tokens, picks) = stock_picks(setup)?;
    ensure!(!picks[0].is_empty(), "{} is not a mixture of experts", setup.model.display());
    files::make_cold(&setup.model)?;

    let pager = Pager::new(pager_config(setup, setup.paging.unwrap_or_default()))?;
    let explain = |error| pager.take_error().map_or(error, anyhow::Error::from);
    let model = Model::load(setup).map_err(explain)?;
    let mut seen = Seen::default();
    model.decode(setup, &tokens[..1], Some(&mut seen), |_, _| Ok(())).map_err(explain)?;

    let read = || memory::traffic(std::process::id()).map(|io| io.read).context("the system does not count reads");
    let (mut total, mut read_before) = (Routed::default(), 0);
    let before_token = |index: usize, _: Option<&mut Seen>| {
        if index == WARM_UP {
            (total, read_before) = (Routed::default(), read()?);
        }
        for (name, expert) in &picks[index] {
            let &(address, size) = seen.tensors.get(name).context("a tensor of experts was not in the graph")?;
            total.picked_bytes += size as u64;
            total.missing_bytes += if memory::is_resident(address + expert * size, size)? { 0 } else { size as u64 };
        }
        Ok(())
    };
    model.decode(setup, &tokens, None, before_token).map_err(explain)?;
    let [picked_bytes, missing_bytes, read_bytes] =
        [total.picked_bytes, total.missing_bytes, read()? - read_before].map(|bytes| bytes / COUNTED as u64);
    Ok(Routed { picked_bytes, missing_bytes, read_bytes })
}

type Picks = Vec<Vec<(Name, usize)>>;

/// Seeded tokens, and the experts that each picks.
fn stock_picks(setup: &Setup) -> Result<(Vec<i32>, Picks)> {
    let model = Model::load(setup)?;
    // SAFETY: the model is alive, and so is its vocabulary.
    let vocabulary = unsafe { llama::llama_vocab_n_tokens(llama::llama_model_get_vocab(model.0.as_ptr())) };
    let mut rng = SmallRng::seed_from_u64(0);
    let tokens: Vec<i32> = (0..WARM_UP + COUNTED).map(|_| rng.random_range(0..vocabulary)).collect();

    let (mut seen, mut starts) = (Seen { record_picks: true, ..Seen::default() }, Vec::new());
    model.decode(setup, &tokens, Some(&mut seen), |_, seen| {
        starts.extend(seen.map(|seen| seen.picks.len()));
        Ok(())
    })?;
    starts.push(seen.picks.len());
    Ok((tokens, starts.windows(2).map(|range| seen.picks[range[0]..range[1]].to_vec()).collect()))
}

struct Model(NonNull<llama::llama_model>);

impl Model {
    fn load(setup: &Setup) -> Result<Self> {
        let path = CString::new(setup.model.as_os_str().as_bytes())?;
        // SAFETY: the path is a C string, and the parameters are the defaults but for a number.
        let model = unsafe {
            let params = llama::llama_model_params { n_gpu_layers: 0, ..llama::llama_model_default_params() };
            llama::llama_model_load_from_file(path.as_ptr(), params)
        };
        NonNull::new(model).map(Self).with_context(|| format!("cannot load {}", setup.model.display()))
    }

    /// Decodes `tokens` one at a time in a new context, whose graphs are watched if `seen` is given.
    fn decode(
        &self,
        setup: &Setup,
        tokens: &[i32],
        seen: Option<&mut Seen>,
        mut before_token: impl FnMut(usize, Option<&mut Seen>) -> Result<()>,
    ) -> Result<()> {
        let seen = seen.map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the model is alive, and `seen` outlives the context, which is freed below.
        let context = unsafe {
            let params = llama::llama_context_params {
                n_ctx: 256,
                n_threads: setup.threads.into(),
                cb_eval: if seen.is_null() { None } else { Some(watch) },
                cb_eval_user_data: seen.cast(),
                ..llama::llama_context_default_params()
            };
            llama::llama_init_from_model(self.0.as_ptr(), params)
        };
        ensure!(!context.is_null(), "cannot make a context");
        let result = tokens.iter().copied().enumerate().try_for_each(|(index, mut token)| {
            // SAFETY: the callback holds `seen` only during a decode.
            before_token(index, unsafe { seen.as_mut() })?;
            // SAFETY: the context is alive, and the batch points at one token that outlives the call.
            let status = unsafe { llama::llama_decode(context, llama::llama_batch_get_one(&raw mut token, 1)) };
            ensure!(status == 0, "a decode failed with status {status}");
            Ok(())
        });
        // SAFETY: the context is not used again.
        unsafe { llama::llama_free(context) };
        result
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: its contexts are gone, since `decode` frees each.
        unsafe { llama::llama_model_free(self.0.as_ptr()) };
    }
}

/// ggml asks first whether a node is of interest, and calls again once such a node is computed.
unsafe extern "C" fn watch(node: *mut llama::ggml_tensor, asking: bool, seen: *mut c_void) -> bool {
    // SAFETY: ggml passes a live node, and the pointer that `Model::decode` gave it.
    let (node, seen) = unsafe { (&*node, &mut *seen.cast::<Seen>()) };
    if node.op != llama::GGML_OP_MUL_MAT_ID {
        return !asking;
    }
    // SAFETY: this operation has the experts as its first source and the picks as its third.
    let (experts, ids) = unsafe { (&*node.src[0], &*node.src[2]) };
    if asking {
        seen.tensors.insert(experts.name, (experts.data as usize, experts.nb[2]));
        return seen.record_picks;
    }
    // SAFETY: the picks of the one token are a row of 32-bit integers in host memory, just used.
    let ids = unsafe { std::slice::from_raw_parts(ids.data.cast::<i32>(), ids.ne[0] as usize) };
    seen.picks.extend(ids.iter().map(|&id| (experts.name, id as usize)));
    true
}
