//! A projector on the device, which leaves the operations that it lacks to the CPU.

use llama_paging_tests::*;

use crate::{device, load_on};

#[test]
fn a_projector_is_paged() {
    let _exclusive = exclusive();
    let (device, spec) = (device(), Spec::tiny(Family::Llama));
    assert_like_stock("a projector", |evict| look_thrice(&load_on(device, model_path(spec)), spec, true, evict));
}
