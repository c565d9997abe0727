//! The seeded models are fit to judge the pager: deterministic, and sensitive to every weight and to early KV.

use std::path::Path;

use llama_paging::model::params::LlamaModelParams;
use llama_paging_models::{GgufWriter, Metadata, TensorInfo, TensorType};
use llama_paging_tests::*;

fn logits_of(path: &Path, prompt: usize) -> Vec<f32> {
    let model = load_with(path, &LlamaModelParams::default());
    decode(&mut context(&model, context_params(512)), &tokens(1, prompt))
}

#[test]
fn every_family_is_deterministic_and_remembers_its_first_token() {
    let _exclusive = exclusive();
    for family in Family::DECODERS {
        let model = load(Spec::tiny(family));
        let run = |prompt: &[_]| decode(&mut context(&model, context_params(512)), prompt);
        let mut prompt = tokens(1, 260);
        let logits = run(&prompt);
        assert_identical(&logits, &run(&prompt), format!("{family:?}"));
        prompt[0].0 ^= 1;
        assert!(max_difference(&logits, &run(&prompt)) > 1e-4, "{family:?} forgets its first token");
    }
}

#[test]
fn logits_depend_on_every_part_of_the_file() {
    let _exclusive = exclusive();
    for family in Family::DECODERS {
        let (folder, spec) = (scratch(), Spec::tiny(family).with_tied(true));
        let path = spec.write(&folder).unwrap();
        let (intact, whole) = (logits_of(&path, 16), std::fs::read(&path).unwrap());
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        let (end, part) = (file.metadata().unwrap().len(), spec.weight_bytes().unwrap() / 4);
        for index in 1..=4 {
            let offset = end - index * part;
            let saved = &whole[offset as usize..][..part as usize];
            write_at(&file, &vec![0; saved.len()], offset);
            assert!(max_difference(&intact, &logits_of(&path, 16)) > 1e-2, "{family:?} ignores part {index}");
            write_at(&file, saved, offset);
        }
    }
}

#[test]
fn every_weight_type_approximates_the_same_model() {
    use Weights::*;
    let _exclusive = exclusive();
    let spec = Spec::tiny(Family::Qwen3).with_shape(Shape { layers: 1, ..Shape::TINY });
    let run = |weights| logits_of(&model_path(spec.with_weights(weights)), 8);
    let exact = run(F32);
    for (types, limit) in [(&[F16][..], 0.05), (&[BF16, Q8_0, Q6_K], 0.5), (&[Q5_0, Q5_K, Q4_0, Q4_K, Q4_K_M], 2.0)] {
        for &weights in types {
            let difference = max_difference(&exact, &run(weights));
            assert!(difference > 0.0 && difference < limit, "{weights:?} is off by {difference}");
        }
    }
}

#[test]
fn splitting_keeps_the_weights() {
    let _exclusive = exclusive();
    let spec = Spec::tiny(Family::Llama).with_shape(Shape { layers: 1, vocabulary: 4099, ..Shape::TINY });
    assert_identical(&logits_of(&model_path(spec), 8), &logits_of(&model_path(spec.with_splits(3)), 8), "3 splits");
}

#[test]
fn any_text_survives_the_vocabulary() {
    let _exclusive = exclusive();
    let model = load(Spec::tiny(Family::Llama));
    let text = "A cab, naïve\n\t— 日本語 🦙".as_bytes();
    assert_eq!(model.vocab().detokenize(&model.vocab().tokenize(text, false, false), false, false), text);
}

#[test]
fn the_writer_names_what_is_wrong_and_leaves_no_file() {
    let _exclusive = exclusive();
    let folder = scratch();
    let create =
        |tensors: &[TensorInfo]| GgufWriter::create(folder.path().join("a.gguf"), &Metadata::default(), tensors);
    let tensor = |row| TensorInfo::new("t", &[row, 2], TensorType::Q8_0);
    let writer = || create(&[tensor(32)]).unwrap();
    for (error, cause) in [
        (create(&[tensor(33)]).unwrap_err(), "rows of 33"),
        (create(&[tensor(0)]).unwrap_err(), "shape [0, 2]"),
        (create(&[tensor(32), tensor(32)]).unwrap_err(), "two tensors are named t"),
        (writer().write_values(&[0.0; 96]).unwrap_err(), "more than its 68 bytes"),
        (writer().write_values(&[f32::NAN; 32]).unwrap_err(), "not a number"),
        (writer().finish().unwrap_err(), "0 of its 68 bytes"),
    ] {
        assert!(format!("{error:#}").contains(cause), "{error:#} does not say {cause}");
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
