//! Any call on a device may fail. Only the fake can be made to.

use std::ffi::c_void;
use std::sync::atomic::{AtomicI64, AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use llama_cpp_sys_2::{GGML_OP_MUL_MAT, ggml_backend_tensor_get, ggml_tensor};
use llama_paging::context::LlamaContext;
use llama_paging::context::params::LlamaContextParams;
use llama_paging::fake_memory::{self, Call};
use llama_paging::model::LlamaModel;
use llama_paging::{Pager, PagerError};
use llama_paging_tests::*;

use crate::checks::{assert_adds_up, on_device, with_peak};
use crate::device::Device;

const SPEC: Spec = Spec::tiny(Family::Llama).with_shape(Shape { layers: 3, ..Shape::TINY });

fn params() -> LlamaContextParams {
    flash_params(1024, true)
}

/// Makes calls fail until it is dropped, so that a test that panics leaves the device healthy for the next.
struct Fault(Arc<AtomicI64>);

impl Fault {
    /// The calls of one kind fail from the one numbered `first` on.
    fn new(kind: Call, first: i64, by_panic: bool) -> Self {
        let left = Arc::new(AtomicI64::new(first));
        let counter = left.clone();
        fake_memory::set_rule(move |call| {
            let fails = call == kind && counter.fetch_sub(1, Relaxed) <= 0;
            if fails && by_panic {
                // Unlike `panic!`, this prints nothing.
                std::panic::resume_unwind(Box::new("as the test asked"));
            }
            fails
        });
        Self(left)
    }

    /// Heals the device, and says whether a call failed.
    fn end(self) -> bool {
        self.0.load(Relaxed) < 0
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        fake_memory::set_rule(|_| false);
    }
}

/// Gives `test` a pager, a context that was made before it, and one that it pages.
fn beside_stock(test: impl FnOnce(&Pager, &mut LlamaContext, &mut LlamaContext)) {
    let _exclusive = exclusive();
    let device = Device::fake();
    let stock = device.load(SPEC);
    let mut stock = context(&stock, params());
    let pager = device.pager();
    let model = device.load(SPEC);
    test(&pager, &mut stock, &mut context(&model, params()));
}

fn is_the_devices(error: &PagerError) -> bool {
    matches!(error, PagerError::Device(_) | PagerError::OutOfMemory { .. })
}

#[test]
fn a_load_whose_calls_fail_is_an_error_that_leaves_nothing() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let pager = device.pager();
    for kind in [Call::Allocate, Call::Commit, Call::Write] {
        let _fault = Fault::new(kind, 0, false);
        assert!(LlamaModel::load_from_file(backend(), model_path(SPEC), &device.model_params()).is_err(), "{kind:?}");
        assert!(pager.take_error().is_some_and(|error| is_the_devices(&error)), "{kind:?}");
        assert_eq!(pager.stats().working_set_bytes, 0, "{kind:?}");
        assert_adds_up(device, &pager);
    }
}

#[test]
fn any_call_of_a_restore_may_fail_or_panic_and_the_decode_can_be_made_again() {
    beside_stock(|pager, stock, context| {
        let cases = [(Call::Commit, false), (Call::Commit, true), (Call::Write, false), (Call::Write, true)];
        let sources = [("flash", Pager::evict_to as fn(&_, _) -> _), ("RAM", Pager::evict_device_to)];
        for (round, (kind, by_panic)) in (0..).zip(cases) {
            for (source, evict) in sources {
                let (what, mut failures) = (format!("{kind:?} from {source}"), 0);
                let logits = loop {
                    evict(pager, 0).unwrap();
                    let fault = Fault::new(kind, failures, by_panic);
                    let outcome = try_decode(pager, context, &tokens(round, 5));
                    assert_eq!(outcome.is_err(), fault.end(), "{what}, call {failures}");
                    match outcome {
                        Ok(logits) => break logits,
                        Err(PagerError::Internal(_)) if by_panic => failures += 1,
                        Err(error) if is_the_devices(&error) && !by_panic => failures += 1,
                        Err(error) => panic!("{what}, call {failures}: {error}"),
                    }
                };
                assert!(pager.take_error().is_none(), "{what}: a decode that worked has left an error");
                assert!(failures >= 3, "{what}: {failures} calls for three layers");
                assert_identical(&decode(stock, &tokens(round, 5)), &logits, what);
            }
        }
    });
}

#[test]
fn a_card_that_another_program_has_taken_loses_nothing() {
    beside_stock(|pager, stock, context| {
        assert_identical(&decode(stock, &tokens(0, 250)), &decode(context, &tokens(0, 250)), "the prompt");

        // With nothing evicted, it is the growth of the cache that finds the card full.
        let cases: [(&str, &dyn Fn()); 3] = [
            ("growing", &|| ()),
            ("from RAM", &|| drop(pager.evict_device_to(0).unwrap())),
            ("from flash", &|| drop(pager.evict_to(0).unwrap())),
        ];
        for (round, (what, evict)) in (1..).zip(cases) {
            let input = tokens(round, if round == 1 { 600 } else { 8 });
            evict();
            let (end, fault) = (context.kv_cache_seq_pos_max(0), Fault::new(Call::Commit, 0, false));
            for _ in 0..2 {
                let error = try_decode(pager, context, &input).expect_err(what);
                assert!(is_the_devices(&error), "{what}: {error}");
                assert_eq!(context.kv_cache_seq_pos_max(0), end, "{what}");
            }
            drop(fault);
            assert_identical(&decode(stock, &input), &decode(context, &input), what);
            pager.wait_until_restored().unwrap();
            assert_adds_up(Device::fake(), pager);
        }
        assert!(state_bytes(stock) == state_bytes(context), "the state differs from stock's");
    });
}

#[test]
fn kv_that_cannot_be_read_stays_on_the_device() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let expected = converse(&mut context(&device.load(SPEC), params()), 300, || ());
    let pager = Pager::new(device.config().with_write_behind(false)).unwrap();
    let mut evictions = [Pager::evict_to, Pager::evict_device_to].into_iter().cycle();
    let actual = converse(&mut context(&device.load(SPEC), params()), 300, || {
        let fault = Fault::new(Call::Read, 0, false);
        let report = evictions.next().unwrap()(&pager, 0).unwrap();
        assert!(fault.end() && report.shortfall.as_ref().is_some_and(is_the_devices), "{report:?}");
        let stats = pager.stats();
        assert!(stats.kv_bytes > 0 && on_device(&stats) < report.device_before, "{stats:?}");
    });
    assert_identical(&expected, &actual, "after reads that failed");
}

#[test]
fn a_budget_that_is_set_during_a_commit_counts_it() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let (pager, spec) = (device.pager(), device.deep(Family::Qwen3));
    let (half, (began, has_begun)) = (spec.weight_bytes().unwrap() / 2, mpsc::channel());
    let _healed_on_drop = Fault::new(Call::Commit, i64::MAX, false);
    fake_memory::set_rule(move |call| {
        if call == Call::Commit && fake_memory::used_bytes() > half && began.send(()).is_ok() {
            std::thread::sleep(Duration::from_millis(200));
        }
        false
    });
    let _model = device.load(spec);
    has_begun.recv().unwrap();
    let budget = fake_memory::used_bytes();
    pager.set_device_budget(Some(budget)).unwrap();
    let (_, peak) = with_peak(fake_memory::used_bytes, || pager.wait_until_restored().unwrap());
    assert!(peak <= budget, "{peak} of {budget}");
}

/// The first bytes of a matrix, copied out as a back end does with an input that another holds.
struct FirstMatrix {
    tensor: *mut ggml_tensor,
    _model: RawContext,
}

impl FirstMatrix {
    fn load(device: Device) -> Self {
        static FOUND: AtomicPtr<ggml_tensor> = AtomicPtr::new(std::ptr::null_mut());
        unsafe extern "C" fn find(node: *mut ggml_tensor, _: bool, _: *mut c_void) -> bool {
            // SAFETY: ggml passes a node of the graph that it is running.
            let node = unsafe { &*node };
            if node.op == GGML_OP_MUL_MAT && FOUND.load(Relaxed).is_null() {
                FOUND.store(node.src[0], Relaxed);
            }
            false
        }
        let mut model = RawContext::on_device(&model_path(SPEC), Some(device.index)).with_callback(Some(find));
        model.decode(&tokens(0, 1));
        Self { tensor: FOUND.swap(std::ptr::null_mut(), Relaxed), _model: model }
    }

    fn read(&self) -> [u8; 64] {
        let mut bytes = [0; 64];
        // SAFETY: the tensor is a weight of the model that this value owns, and is longer than the buffer.
        unsafe { ggml_backend_tensor_get(self.tensor, bytes.as_mut_ptr().cast(), 0, bytes.len()) };
        bytes
    }
}

#[test]
fn a_read_that_fails_is_reported() {
    let _exclusive = exclusive();
    let device = Device::fake();
    let expected = FirstMatrix::load(device).read();
    let pager = device.pager();
    let matrix = FirstMatrix::load(device);
    let fault = Fault::new(Call::Read, 0, false);
    matrix.read();
    assert!(fault.end() && matches!(pager.take_error(), Some(PagerError::Device(_))));
    assert_eq!((matrix.read(), pager.take_error().is_none()), (expected, true));
    pager.evict_to(0).unwrap();
    assert_eq!((matrix.read(), pager.take_error().is_none()), (expected, true), "after an eviction");
}
