//! Results as tables and targets.

use llama_paging_harness::summary::mib;
use llama_paging_harness::table::table;

use super::streaming::Streaming;
use super::survival::{Run, Survival, label};
use super::{Ending, Results};
use crate::report::target::Bound::{AtLeast, AtMost};
use crate::report::target::Unit::{Count, Ratio, Share};
use crate::report::target::{Target, targets_table};

const STOCK: &str = "stock with mmap and no repacking";

pub(super) fn targets(results: &Results) -> Vec<Target> {
    let survival = results.survival.as_ref();
    let run = |paged, swap| survival?.runs.iter().find(|run| (run.paged, run.swap) == (paged, swap));
    // Surviving a pressure that stock survives too shows nothing.
    let kills_stock = run(false, false).is_some_and(|stock| stock.ending == Some(Ending::Killed));
    let survived = |swap| run(true, swap).filter(|_| kills_stock).map(|run| f64::from(run.survived));
    let rounds = AtLeast(survival.map_or(10, |survival| survival.rounds).into());

    let over = results
        .peak
        .as_ref()
        .map(|peak| peak.peak_bytes.saturating_sub(peak.fixed_bytes) as f64 / peak.budget_bytes as f64 - 1.0);
    let changed = results.streaming.as_ref().map(|both| f64::from(!(both.stock.same_logits && both.ours.same_logits)));
    let read =
        results.experts.as_ref().map(|experts| experts.routed.read_bytes as f64 / experts.routed.missing_bytes as f64);
    // A limit that kills stock too asks nothing of the pager.
    let no_budget = results.no_budget.as_ref().filter(|both| both.stock.ending.is_none());
    let failed = no_budget.map(|both| f64::from(both.ours.ending.is_some()));
    vec![
        Target::new("rounds survived at a pressure that kills stock", rounds, Count, survived(false)),
        Target::new("rounds survived at that pressure, with swap", rounds, Count, survived(true)),
        Target::new("peak over the budget, the fixed cost aside", AtMost(0.05), Share, over),
        speed(results.streaming.as_ref()),
        Target::new("streaming runs whose logits changed", AtMost(0.0), Count, changed),
        Target::new("runs with no budget that fail where stock runs", AtMost(0.0), Count, failed),
        Target::new("bytes read, against the missing experts picked", AtMost(1.2), Ratio, read),
    ]
}

/// Under a limit that was given, a mixture of experts has its own target, and a dense model has two ways to meet one.
fn speed(streaming: Option<&Streaming>) -> Target {
    let gain = streaming.map(|both| both.ours.tokens_per_second.median / both.stock.tokens_per_second.median);
    let Some(both) = streaming.filter(|both| both.is_limit_given) else {
        return Target::new("tokens/s with memory for half the model, against stock", AtLeast(2.0), Ratio, gain);
    };
    let what = format!("tokens/s in {}", mib(both.limit_bytes));
    if both.has_experts {
        return Target::new(format!("{what}, a mixture of experts, against stock"), AtLeast(6.0), Ratio, gain);
    }
    let over_stock =
        Target::new(format!("{what}, against stock (or 80% of what flash allows)"), AtLeast(4.0), Ratio, gain);
    let share = both.flash_bound.map(|bound| both.ours.tokens_per_second.median / bound);
    let of_flash = Target::new(format!("{what}, of what flash allows (or 4x stock)"), AtLeast(0.8), Share, share);
    if over_stock.met != Some(true) && of_flash.met == Some(true) { of_flash } else { over_stock }
}

pub(super) fn tables(results: &Results) -> String {
    let Results { model, conversation, processor, threads, .. } = results;
    let mut text = format!("{model}; {conversation}.\n{processor}, {threads} threads.\n");
    text += &results.survival.as_ref().map(survival).unwrap_or_default();

    let mut rows = Vec::new();
    if let Some(peak) = &results.peak {
        let what = format!("peak with a budget of {}", mib(peak.budget_bytes));
        rows.push([what, format!("{}, of which {} is fixed", mib(peak.peak_bytes), mib(peak.fixed_bytes))]);
    }
    if let Some(both) = &results.streaming {
        let ours = format!("ours with a budget of {}", mib(both.budget_bytes));
        for (who, pace) in [(STOCK, &both.stock), (&ours, &both.ours)] {
            let (rate, read) = (pace.tokens_per_second.rate(), mib(pace.read_bytes_per_token));
            let what = format!("{who}, under a limit of {}", mib(both.limit_bytes));
            rows.push([what, format!("{rate} tokens/s, {read} read a token")]);
        }
        if let Some(bound) = both.flash_bound {
            let what = format!("what flash allows ours, at {}/s", mib(both.read_rate.bytes_per_second as u64));
            let share = 100.0 * both.ours.tokens_per_second.median / bound;
            rows.push([what, format!("{bound:.2} tokens/s, of which ours reaches {share:.0}%")]);
        }
    }
    if let Some(both) = &results.no_budget {
        for (who, outcome) in [(STOCK, &both.stock), ("ours with no budget", &both.ours)] {
            let what = format!("{who}: {} of model under a limit of {}", mib(both.model_bytes), mib(both.limit_bytes));
            let rate = outcome.tokens_per_second.map(|rate| format!("{} tokens/s", rate.rate()));
            rows.push([what, outcome.ending.map(describe).map(str::to_owned).or(rate).unwrap_or_default()]);
        }
    }
    if let Some(experts) = &results.experts {
        let [picked, missing, read] =
            [experts.routed.picked_bytes, experts.routed.missing_bytes, experts.routed.read_bytes].map(mib);
        let what = format!("{} with a budget of {}", experts.model, mib(experts.budget_bytes));
        rows.push([what, format!("a token picks {picked}, misses {missing} and reads {read}")]);
    }
    text + &table(["what", "measured"], rows) + &targets_table(&results.targets)
}

fn survival(survival: &Survival) -> String {
    let [limit, hog, rate, swap] =
        [survival.limit_bytes, survival.hog_bytes, survival.hog_bytes_per_second, survival.swap_bytes].map(mib);
    let swap = if survival.runs.iter().any(|run| run.swap) {
        format!("Runs with swap may use {swap} of it.")
    } else {
        format!("No run had swap. One needs {swap} of it free.")
    };
    let when = if survival.generating { " while the chat generates" } else { "" };
    let row = |run: &Run| {
        let if_any = |text: String| if run.survived > 0 { text } else { String::new() };
        let ending = run.ending.map(|ending| format!(", then {}", describe(ending))).unwrap_or_default();
        [
            label(run.paged, run.swap),
            format!("{} of {}{ending}", run.survived, survival.rounds),
            if run.hog_rate.median.is_nan() { String::new() } else { run.hog_rate.rate() },
            if_any(run.first_token.time()),
            if_any(mib(run.memory_before_bytes)),
            if run.zram_bytes > 0 { mib(run.zram_bytes) } else { String::new() },
        ]
    };
    let header = [
        "chat",
        "rounds survived",
        "hog's MiB/s",
        "next token under pressure",
        "memory between rounds",
        "zram, uncharged",
    ];
    format!(
        "A cgroup (v{}) of {limit}, and a hog that grows to {hog} at {rate}/s{when}. {swap}\n",
        survival.cgroup_version
    ) + &table(header, survival.runs.iter().map(row))
}

fn describe(ending: Ending) -> &'static str {
    match ending {
        Ending::Killed => "killed",
        Ending::WrongLogits => "WRONG LOGITS",
    }
}

#[cfg(test)]
mod tests {
    use llama_paging_harness::summary::Summary;

    use super::super::no_budget::{NoBudget, Outcome};
    use super::super::streaming::Pace;
    use super::*;
    use crate::os::read_rate::ReadRate;

    #[test]
    fn a_dense_model_can_meet_its_target_by_the_flash_bound_and_experts_cannot() {
        let met = |ours, bound, has_experts, is_limit_given| {
            let pace =
                |rate| Pace { tokens_per_second: Summary::of([rate]), read_bytes_per_token: 1, same_logits: true };
            let both = Streaming {
                limit_bytes: 1,
                is_limit_given,
                budget_bytes: 1,
                has_experts,
                stock: pace(1.0),
                ours: pace(ours),
                read_rate: ReadRate { bytes_per_second: bound, request_bytes: 0, depth: 0, direct: true },
                flash_bound: Some(bound),
            };
            speed(Some(&both)).met.unwrap()
        };
        assert!(met(4.0, 10.0, false, true) && met(3.0, 3.5, false, true) && !met(3.0, 4.0, false, true));
        assert!(met(6.0, 10.0, true, true) && !met(5.0, 5.0, true, true));
        assert!(met(2.0, 10.0, false, false) && !met(1.9, 1.9, false, false));
    }

    #[test]
    fn a_run_with_no_budget_is_judged_only_where_stock_lives() {
        let met = |stock, ours| {
            let [stock, ours] = [stock, ours].map(|ending| Outcome { ending, tokens_per_second: None });
            let no_budget = Some(NoBudget { model_bytes: 4, limit_bytes: 3, stock, ours });
            let targets = targets(&Results { no_budget, ..Results::default() });
            targets.iter().find(|target| target.what.contains("no budget")).unwrap().met
        };
        assert_eq!(met(None, None), Some(true));
        assert_eq!(met(None, Some(Ending::Killed)), Some(false));
        assert_eq!(met(None, Some(Ending::WrongLogits)), Some(false));
        assert_eq!(met(Some(Ending::Killed), Some(Ending::Killed)), None);
    }
}
