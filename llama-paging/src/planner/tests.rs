use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const MIB: u64 = 1 << 20;
const TIERS: [Tier; 3] = [Tier::Resident, Tier::Compressed, Tier::Flash];

fn held(items: &[Item], tiers: &[Tier]) -> u64 {
    items.iter().zip(tiers).map(|(item, tier)| item.bytes_in(*tier)).sum()
}

fn random_costs(rng: &mut SmallRng, stages: usize, bytes: u64) -> Costs {
    let cores = rng.random_range(1..=8);
    let mut spread = |around: f64| around * 4_f64.powf(rng.random_range(-1.0..1.0));
    let stage = spread(bytes as f64 / 3e9) / stages as f64;
    Costs {
        read_rate: spread(1.5e9),
        fault_rate: spread(4e9),
        decode_rate: spread(3e9),
        cores,
        compute: (0..stages).map(|_| stage * rng.random_range(0.5..1.5)).collect(),
        compute_cores: if rng.random() { cores } else { 1 },
        ..Costs::default()
    }
}

fn random_item(rng: &mut SmallRng, stage: usize, bytes: u64) -> Item {
    let mut item = Item::new(stage, bytes);
    if rng.random() {
        let encoded = (bytes as f64 * rng.random_range(0.25..0.9)) as u64;
        item.compressed_bytes = Some(encoded);
        if rng.random() {
            (item.flash_bytes, item.flash_decodes) = (encoded, true);
        }
    }
    item
}

/// Tries every placement. Runs of `alike` items are interchangeable, so only their sorted placements are tried.
fn exhaustive(items: &[Item], model: &Model, target: u64, alike: usize, tiers: &mut Vec<Tier>) -> f64 {
    if held(items, tiers) > target {
        return f64::INFINITY;
    }
    let Some(item) = items.get(tiers.len()) else { return model.seconds(items, tiers) };
    let least = if tiers.len().is_multiple_of(alike) { item.now } else { tiers[tiers.len() - 1] };
    let allowed = |tier: &Tier| *tier >= least && (*tier != Tier::Compressed || item.compressed_bytes.is_some());
    TIERS.into_iter().filter(allowed).fold(f64::INFINITY, |best, tier| {
        tiers.push(tier);
        let seconds = exhaustive(items, model, target, alike, tiers);
        tiers.pop();
        best.min(seconds)
    })
}

/// The plan's time over the best possible, for a random machine and target.
fn regret(rng: &mut SmallRng, items: &[Item], alike: usize) -> f64 {
    let total: u64 = items.iter().map(|item| item.bytes_in(item.now)).sum();
    let costs = random_costs(rng, items[items.len() - 1].stage + 1, total);
    let target = rng.random_range(0..total);
    let plan = plan(items, &costs, target);
    assert!(held(items, &plan.tiers) <= target);
    for (item, tier) in items.iter().zip(&plan.tiers) {
        assert!(*tier >= item.now && (*tier != Tier::Compressed || item.compressed_bytes.is_some()));
    }
    plan.predicted.as_secs_f64() / exhaustive(items, &Model::new(&costs), target, alike, &mut Vec::new())
}

#[test]
fn small_cases_are_within_5_percent_of_exhaustive_search() {
    let mut rng = SmallRng::seed_from_u64(1);
    for case in 0..500 {
        let mut items: Vec<Item> = Vec::new();
        for index in 0..rng.random_range(1..=9) {
            let stage = items.last().map_or(0, |last| last.stage + rng.random_range(0..2));
            let bytes = rng.random_range(MIB..40 * MIB);
            let mut item = random_item(&mut rng, stage, bytes);
            if index > 0 && rng.random_ratio(1, 5) {
                item.now = item.compressed_bytes.map_or(Tier::Flash, |_| Tier::Compressed);
            }
            items.push(item);
        }
        let regret = regret(&mut rng, &items, 1);
        assert!((0.9999..=1.05).contains(&regret), "case {case}: {regret}");
    }
}

/// These have too many items for branch and bound, so they test the search that real models get.
#[test]
fn larger_cases_are_within_5_percent_of_exhaustive_search() {
    const ALIKE: usize = 14;
    let mut rng = SmallRng::seed_from_u64(2);
    for case in 0..40 {
        let kinds = [0, rng.random_range(0..2), 2].map(|stage| random_item(&mut rng, stage, 2 * MIB));
        let items: Vec<Item> = kinds.into_iter().flat_map(|item| [item; ALIKE]).collect();
        let regret = regret(&mut rng, &items, ALIKE);
        assert!((0.9999..=1.05).contains(&regret), "case {case}: {regret}");
    }
}

/// 28 layers, each with 16 items of weights and 16 of KV that compresses to about half.
fn transformer(read_rate: f64, decode_rate: f64, cores: usize) -> (Vec<Item>, Costs) {
    let items = (0..28 * 32_u64).map(|index| Item {
        compressed_bytes: (index % 32 >= 16).then_some(MIB + index * 7919 % 1000),
        ..Item::new(index as usize / 32, 2 * MIB)
    });
    let costs = Costs {
        read_rate,
        decode_rate,
        fault_rate: 4e9,
        cores,
        compute_cores: 2,
        compute: vec![0.01; 28],
        ..Costs::default()
    };
    (items.collect(), costs)
}

#[test]
fn fast_storage_takes_the_late_layers_and_nothing_is_compressed() {
    let (items, costs) = transformer(8e9, 1e9, 2);
    let tiers = plan(&items, &costs, 14 * 64 * MIB).tiers;
    assert_eq!(tiers, [[Tier::Resident; 14 * 32], [Tier::Flash; 14 * 32]].concat());
}

#[test]
fn slow_storage_is_relieved_by_compression_in_long_runs() {
    let (mut items, costs) = transformer(1e9, 8e9, 8);
    let with = plan(&items, &costs, 14 * 64 * MIB);
    assert!(with.tiers.chunk_by(|a, b| a == b).count() <= 2 * 28 + 2);
    items.iter_mut().for_each(|item| item.compressed_bytes = None);
    assert!(with.predicted < plan(&items, &costs, 14 * 64 * MIB).predicted.mul_f64(0.6));
}

#[test]
fn lower_targets_refine_the_placement() {
    let (mut items, costs) = transformer(1e9, 8e9, 8);
    for target in [2000 * MIB, 1500 * MIB, 900 * MIB, 1200 * MIB, 100 * MIB, 0] {
        let before: Vec<Tier> = items.iter().map(|item| item.now).collect();
        let tiers = plan(&items, &costs, target).tiers;
        let expected = target.min(held(&items, &before));
        assert!((expected.saturating_sub(2 * MIB)..=expected).contains(&held(&items, &tiers)));
        assert!(tiers.iter().zip(&before).all(|(after, before)| after >= before));
        items.iter_mut().zip(tiers).for_each(|(item, tier)| item.now = tier);
    }
}

#[test]
fn predictions_match_worked_examples() {
    use Tier::{Compressed, Flash, Resident};
    let items = [0, 1].map(|stage| Item { compressed_bytes: Some(500), ..Item::new(stage, 1000) });
    let costs = Costs {
        read_rate: 250.0,
        fault_rate: 1e3,
        decode_rate: 200.0,
        cores: 2,
        compute_cores: 1,
        compute: vec![3.0, 2.0],
        ..Costs::default()
    };
    let seconds = |costs: &Costs, tiers: [Tier; 2]| predict(&items, costs, &tiers).as_secs_f64();
    assert_eq!(seconds(&costs, [Resident, Resident]), 5.0);
    // The read takes 4 s, of which the first stage hides 3 s.
    assert_eq!(seconds(&costs, [Resident, Flash]), 6.0);
    assert_eq!(seconds(&costs, [Flash, Flash]), 10.0);
    // Two cores decode for 3 s while storage reads.
    assert_eq!(seconds(&costs, [Compressed, Flash]), 8.0);
    // Decoding hides behind compute only if compute leaves it a core.
    assert_eq!(seconds(&costs, [Resident, Compressed]), 5.5);
    assert_eq!(seconds(&Costs { compute_cores: 2, ..costs.clone() }, [Resident, Compressed]), 8.0);

    // The driver takes 1 s to allocate for an item and 5 s to upload it, from either tier.
    let costs = Costs { upload_rate: 200.0, allocation_seconds: 1.0, ..costs };
    let on_device = items.map(|item| Item { upload_bytes: 1000, ..item });
    assert_eq!(seconds(&costs, [Compressed, Flash]), 8.0);
    assert_eq!(predict(&on_device, &costs, &[Compressed, Flash]).as_secs_f64(), 14.0);
}

#[test]
fn a_slow_driver_makes_fewer_and_larger_items_leave() {
    let item = |index: usize| {
        let bytes = if index.is_multiple_of(2) { 16 * MIB } else { 2 * MIB };
        Item { compressed_bytes: Some(bytes / 2), upload_bytes: bytes, ..Item::new(0, bytes) }
    };
    let items: Vec<_> = (0..100).map(item).collect();
    let moved = |costs: &Costs| -> Vec<_> {
        let tiers = items.iter().zip(plan(&items, costs, 740 * MIB).tiers);
        tiers.filter(|(_, tier)| *tier != Tier::Resident).map(|(item, tier)| (item.bytes, tier)).collect()
    };
    let costs = Costs { read_rate: 3e9, cores: 16, ..Costs::default() };
    assert!(moved(&costs).iter().any(|(_, tier)| *tier == Tier::Compressed));
    // Compressing would make twice the bytes cross the bus, and small items would take more allocations.
    assert_eq!(moved(&Costs { upload_rate: 3e9, allocation_seconds: 1e-3, ..costs }), [(16 * MIB, Tier::Flash); 10]);
}

#[test]
fn senseless_input_still_gives_a_plan_that_fits() {
    let items = [Item::new(usize::MAX, u64::MAX), Item::new(0, 0), Item::new(1, u64::MAX), Item::new(0, 5)]
        .map(|item| Item { upload_bytes: item.bytes, ..item });
    for number in [0.0, -1.0, f64::NAN, f64::INFINITY, f64::MIN_POSITIVE, f64::MAX] {
        let (read_rate, fault_rate, decode_rate) = (number, number, number);
        let costs = Costs {
            read_rate,
            fault_rate,
            decode_rate,
            upload_rate: number,
            allocation_seconds: number,
            cores: 0,
            compute_cores: 9,
            compute: vec![number; 2],
        };
        assert!(held(&items, &plan(&items, &costs, 5).tiers) <= 5);
        assert_eq!(plan(&[], &costs, 0).tiers, []);
    }
}
