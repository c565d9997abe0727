//! `/memory`: one row for each layer, with its weights and its KV blocks by tier.

use console::{Term, style};
use llama_paging::{Layer, Tier};

use super::engine::Engine;

const WEIGHT_COLUMNS: u64 = 10;
/// What the label, the weights and the gaps between them take of a row.
const FIXED_COLUMNS: usize = 21;

pub fn draw(engine: &Engine) -> String {
    let layers = engine.pager.memory_map();
    let width = Term::stderr().size_checked().map_or(80, |(_, columns)| usize::from(columns));
    let blocks = layers.iter().map(|layer| layer.blocks.len()).max().unwrap_or(0);
    let per_column = blocks.div_ceil(width.saturating_sub(FIXED_COLUMNS).max(1)).max(1);

    let mut rows = vec![format!("{:>6}  {:10}  KV, {} tokens a column", "layer", "weights", 256 * per_column)];
    for layer in layers {
        let label = match layer.layer {
            Layer::Input => "input".to_owned(),
            Layer::Block(index) => index.to_string(),
            _ => "output".to_owned(),
        };
        // Rounded up, so that only a layer with nothing resident looks empty.
        let resident = (layer.weights_resident * WEIGHT_COLUMNS).div_ceil(layer.weights_total.max(1));
        let tier = |column| if column < resident { Tier::Resident } else { Tier::Flash };
        let weights: String = (0..WEIGHT_COLUMNS).map(|column| glyph(tier(column))).collect();
        let kv: String = layer.blocks.chunks(per_column).map(|blocks| glyph(commonest(blocks))).collect();
        rows.push(format!("{label:>6}  {weights}  {kv}").trim_end().to_owned());
    }
    let [resident, compressed, flash] = [Tier::Resident, Tier::Compressed, Tier::Flash].map(glyph);
    let held = if engine.device.gpu().is_some() { "kept" } else { "compressed" };
    rows.push(format!("{resident} resident   {compressed} {held} in RAM   {flash} on flash"));
    rows.join("\n")
}

fn commonest(tiers: &[Tier]) -> Tier {
    let count = |tier: &Tier| tiers.iter().filter(|&other| other == tier).count();
    tiers.iter().copied().max_by_key(count).unwrap_or(Tier::Flash)
}

/// The shapes differ as well as the colours, for `NO_COLOR`.
fn glyph(tier: Tier) -> String {
    let glyph = match tier {
        Tier::Resident => style('█').green(),
        Tier::Compressed => style('▒').yellow(),
        _ => style('·').dim(),
    };
    glyph.for_stderr().to_string()
}
