//! A projector on a GPU.

use llama_paging_tests::*;

use crate::checks::assert_survives;
use crate::device::Device;
use crate::small;

on_each_device!(a_projector_is_paged);

/// mtmd takes the first GPU of the process, so this one must have no other.
fn a_projector_is_paged(device: Device) {
    in_child(|_| check(device));
}

fn check(device: Device) {
    let spec = small(Family::Llama);
    assert_survives(device, "a projector", |evict| look_thrice(&device.load(spec), spec, true, evict));

    let (pager, model) = (device.pager(), device.load(spec));
    let mut projector = load_projector(&projector_path(spec), &model, true).unwrap();
    look(&mut context(&model, context_params(512)), &mut projector);
    let whole = pager.stats();
    assert!(whole.projector_bytes > 8 << 20 && whole.device_bytes > whole.projector_bytes, "{whole:?}");
    pager.evict_device_to(0).unwrap();
    assert!(pager.stats().resident_bytes < whole.projector_bytes, "it was copied to RAM: {:?}", pager.stats());
}
