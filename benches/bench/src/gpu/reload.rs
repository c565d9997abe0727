//! Stock's ways back, after it has saved its state and freed its model and context.

use std::fs;

use anyhow::Result;
use llama_paging_harness::summary::Summary;

use super::pair::{Pair, QUESTION, Side};
use super::results::{Case, Reload};
use crate::os::files;
use crate::worker::{Decoded, LoadMode, Request};

const MODES: [LoadMode; 4] = [LoadMode::Mmap, LoadMode::NoMmap, LoadMode::DirectIo, LoadMode::ReadAhead];

/// Each sample reads every byte. So each mode is tried once, and only the fastest is repeated.
pub(super) fn measure(pair: &mut Pair, case: &mut Case) -> Result<()> {
    let (model, state) = (&pair.workload.model, pair.workload.scratch("stock.state"));
    let (expected, repeats) = (pair.stock_answer()?, pair.job.common.repeats);
    // This process has run the model, as an app's has, so its driver has started and its shaders are compiled.
    let stock = pair.conversation(Side::Stock)?;
    stock.call::<f64>(&Request::Save(state.clone()))?;
    stock.call::<()>(&Request::Close)?;
    let mut sample = |mode, is_cold| {
        let prepare = if is_cold { files::make_cold } else { files::read_ahead };
        prepare(model)?;
        prepare(&state)?;
        stock.call::<Decoded>(&Request::Reload { mode, state: state.clone(), question: QUESTION })
    };
    let summarise = |mode, samples: &[Decoded]| Reload {
        mode,
        first_token: Summary::of(samples.iter().map(|sample| sample.seconds)),
        same_logits: samples.iter().all(|sample| sample.logits == expected),
    };

    let mut tried = Vec::new();
    for mode in MODES {
        tried.push((mode, vec![sample(mode, true)?]));
    }
    tried.sort_by(|a, b| a.1[0].seconds.total_cmp(&b.1[0].seconds));
    let (fastest, samples) = &mut tried[0];
    for _ in 1..repeats {
        samples.push(sample(*fastest, true)?);
    }
    case.reloads = tried.iter().map(|(mode, samples)| summarise(*mode, samples)).collect();
    case.cached_reload = Some(summarise(LoadMode::Mmap, &[sample(LoadMode::Mmap, false)?]));
    pair.close_stock();
    Ok(fs::remove_file(state)?)
}
