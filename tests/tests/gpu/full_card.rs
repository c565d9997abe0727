//! A card with too little room. Only the fake's size can be set.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use llama_cpp_sys_2::{GGML_OP_FLASH_ATTN_EXT, GGML_OP_SOFT_MAX, ggml_tensor, llama_vocab};
use llama_paging::model::LlamaModel;
use llama_paging::{PagerError, fake_memory};
use llama_paging_tests::*;

use crate::device::Device;

/// Another program has all of the card but this much, until this is dropped.
struct Room;

impl Room {
    fn of(bytes: u64) -> Self {
        fake_memory::set_capacity(Some(bytes));
        Self
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        fake_memory::set_capacity(None);
    }
}

#[test]
fn a_model_larger_than_the_fake_card_loads_only_under_a_budget() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let (spec, params) = (device.deep(Family::Qwen3), || flash_params(256, true).with_n_ubatch(32));
    let expected = decode(&mut context(&device.load(spec), params()), &tokens(0, 8));
    let half = spec.weight_bytes().unwrap() / 2;
    let (pager, _room) = (device.pager(), Room::of(half));
    assert!(LlamaModel::load_from_file(backend(), model_path(spec), &device.model_params()).is_err());
    assert!(matches!(pager.take_error(), Some(PagerError::OutOfMemory { .. })));
    assert_eq!(fake_memory::used_bytes(), 0);

    pager.set_device_budget(Some(half)).unwrap();
    assert_identical(&expected, &decode(&mut context(&device.load(spec), params()), &tokens(0, 8)), "streamed");
}

#[test]
fn cleared_kv_makes_way_for_a_compute_buffer_on_a_full_fake_card() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let spec = device.deep(Family::Qwen3);
    let program = |fill_card: bool| {
        let model = device.load(spec);
        let mut context = context(&model, flash_params(2048, true).with_n_ubatch(512));
        (0..128).for_each(|seed| drop(decode(&mut context, &tokens(seed, 16))));
        let _room = fill_card.then(|| Room::of(fake_memory::used_bytes()));
        context.clear_kv_cache();
        decode(&mut context, &tokens(0, 512))
    };
    let expected = program(false);
    let _pager = device.pager();
    assert_identical(&expected, &program(true), "a larger batch");
}

unsafe extern "C-unwind" {
    fn llama_vocab_get_text(vocabulary: *const llama_vocab, token: i32) -> *const c_char;
}

/// Vulkan throws in the middle of a graph when one of its own pools cannot grow.
#[test]
fn an_exception_on_the_fake_is_an_error_that_leaves_no_trace() {
    type Callback = unsafe extern "C-unwind" fn(*mut ggml_tensor, bool, *mut c_void) -> bool;
    static THROWS_ON: AtomicPtr<llama_vocab> = AtomicPtr::new(std::ptr::null_mut());
    unsafe extern "C-unwind" fn throw_once(node: *mut ggml_tensor, _: bool, _: *mut c_void) -> bool {
        // SAFETY: ggml passes a node of its graph. The vocabulary is alive, and throws for a token that it lacks.
        unsafe {
            if [GGML_OP_FLASH_ATTN_EXT, GGML_OP_SOFT_MAX].contains(&(*node).op) && !THROWS_ON.load(Relaxed).is_null() {
                llama_vocab_get_text(THROWS_ON.swap(std::ptr::null_mut(), Relaxed), i32::MAX);
            }
        }
        false
    }

    let _exclusive = exclusive();
    let device = Device::fake();
    let open = || {
        // SAFETY: the two ABIs differ only in what Rust lets unwind, and the caller is C++.
        let callback = unsafe { std::mem::transmute::<Callback, unsafe extern "C" fn(_, _, _) -> _>(throw_once) };
        let path = model_path(crate::small(Family::Llama));
        let mut context = RawContext::on_device(&path, Some(device.index)).with_callback(Some(callback));
        context.decode(&tokens(0, 20));
        context
    };
    let expected = open().decode(&tokens(1, 4));
    let pager = device.pager();
    let mut context = open();
    THROWS_ON.store(context.vocabulary().cast_mut(), Relaxed);
    assert!(context.try_decode(&tokens(2, 4)).is_err());
    assert!(matches!(pager.take_error(), Some(PagerError::Exception(what)) if !what.is_empty()));
    assert_identical(&expected, &context.decode(&tokens(1, 4)), "after the exception");
}
