//! What the pager assumes of llama.cpp and llama-cpp-2, and that would still compile if they changed it.

use llama_paging::{Layer, Pager};
use llama_paging_tests::*;

use crate::small;

/// Saving a conversation needs llama.cpp's pointer to the context, which llama-cpp-2 keeps private.
#[test]
fn n_ctx_passes_the_context_to_llama_cpp_each_time() {
    let _exclusive = exclusive();
    let model = load(small(Family::Llama));
    let contexts = [256, 512].map(|cells| (cells, context(&model, context_params(cells))));
    for (cells, context) in contexts.iter().chain(&contexts) {
        let _ = context.n_ctx();
        // SAFETY: the pointer is null or that of a live context.
        unsafe {
            let noted = llama_paging_sys::llama_paging_take_last_context();
            assert!(!noted.is_null() && llama_paging_sys::llama_paging_take_last_context().is_null());
            assert_eq!(llama_cpp_sys_2::llama_n_ctx_seq(noted), *cells);
        }
    }
}

fn resident_by_layer(pager: &Pager) -> Vec<(Layer, u64, u64)> {
    pager.memory_map().into_iter().map(|layer| (layer.layer, layer.weights_resident, layer.weights_total)).collect()
}

/// A weight's layer is read from its name. Misreading it would change no answer, only the order of restoring.
#[test]
fn the_names_of_weights_give_their_layers_in_every_family() {
    let _exclusive = exclusive();
    let pager = pager();
    for family in Family::DECODERS.into_iter().chain([Family::Mamba2, Family::Bert]) {
        let spec = small(family).with_weights(Weights::F16);
        let _model = load(spec);
        let (in_layers, outside): (Vec<_>, Vec<_>) =
            resident_by_layer(&pager).into_iter().partition(|(layer, ..)| matches!(layer, Layer::Block(_)));
        let numbers: Vec<_> = in_layers.iter().map(|&(layer, ..)| layer).collect();
        assert_eq!(numbers, (0..spec.shape.layers as u32).map(Layer::Block).collect::<Vec<_>>(), "{family:?}");
        // Outside the layers there are only tables of tokens, and BERT's of positions.
        let table = (spec.shape.vocabulary * spec.shape.width * 2) as u64;
        let outside: u64 = outside.iter().map(|&(_, _, total)| total).sum();
        assert!(family == Family::Bert || outside < 2 * table + table / 2, "{family:?}: {outside} bytes");
    }
}

/// Experts are known by their names too. Missing them would have each token restore them all.
#[test]
fn the_names_of_weights_give_the_experts_in_every_family_that_has_them() {
    let _exclusive = exclusive();
    let pager = pager();
    for family in [Family::Qwen3Moe, Family::DeepSeek2] {
        let spec = small(family);
        let model = load(spec.with_shape(Shape { experts: 8, experts_used: 1, ..spec.shape }));
        pager.evict_to(0).unwrap();
        decode(&mut context(&model, context_params(256)), &tokens(0, 1));
        let last = resident_by_layer(&pager).into_iter().rfind(|(layer, ..)| matches!(layer, Layer::Block(_)));
        assert!(last.is_some_and(|(_, resident, total)| resident < total / 2), "{family:?}: {last:?}");
    }
}
