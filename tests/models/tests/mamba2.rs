//! Generated Mamba2 models load in llama.cpp, and behave as recurrent models do.

use llama_paging_models::{Family, Shape, Spec, Weights};
use llama_paging_tests::{context, context_params, decode, load, lora_path, tokens};

const TINY: Spec = Spec::tiny(Family::Mamba2);

fn distance(a: &[f32], b: &[f32]) -> f32 {
    (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32).sqrt()
}

#[test]
fn logits_are_finite_and_varied_and_depend_on_early_tokens() {
    let odd = Shape { layers: 3, width: 96, heads: 6, head_size: 16, ..Shape::TINY };
    for shape in [Shape::TINY, odd] {
        for weights in [Weights::F32, Weights::F16, Weights::Q8_0, Weights::Q4_0] {
            let model = load(TINY.with_shape(shape).with_weights(weights));
            // The shared ending is longer than all convolutions together, so only the state can tell the two apart.
            let [first, second] = [1, 2].map(|seed| {
                decode(&mut context(&model, context_params(256)), &[tokens(seed, 16), tokens(3, 32)].concat())
            });
            let spread = distance(&first, &vec![first[0]; first.len()]);
            assert!((0.5..5.0).contains(&spread), "{weights:?}: the logits spread by {spread}");
            let change = distance(&first, &second);
            assert!((0.05..5.0).contains(&change), "{weights:?}: early tokens change the logits by {change}");
        }
    }
}

#[test]
fn an_adapter_changes_the_logits() {
    let mut model = load(TINY);
    let plain = decode(&mut context(&model, context_params(256)), &tokens(1, 8));
    let mut adapter = model.lora_adapter_init(lora_path(TINY)).unwrap();
    let mut adapted = context(&model, context_params(256));
    adapted.lora_adapter_set(&mut adapter, 1.0).unwrap();
    let change = distance(&plain, &decode(&mut adapted, &tokens(1, 8)));
    assert!((0.05..5.0).contains(&change), "the adapter changes the logits by {change}");
}

#[test]
fn a_layer_of_the_130m_shape_has_the_state_of_the_trained_model() {
    let spec = Spec::mamba2_130m();
    let model = load(spec.with_shape(Shape { layers: 1, vocabulary: 512, ..spec.shape }));
    let mut context = context(&model, context_params(256));
    decode(&mut context, &tokens(1, 2));
    // A layer has 1536 channels of 128 values, and three earlier inputs for each of 1792 convolved channels.
    let expected = 4 * (1536 * 128 + 3 * 1792);
    assert!((expected..expected + 1024).contains(&context.get_state_size()), "{}", context.get_state_size());
}
