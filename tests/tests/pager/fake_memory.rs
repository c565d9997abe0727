//! A kind of memory that the engine knows only by its capabilities is paged, and any of its calls may fail.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use llama_cpp_sys_2::*;
use llama_paging::PagerError;
use llama_paging::fake_memory::{self, Call};
use llama_paging_tests::*;

fn spec() -> Spec {
    Spec::tiny(Family::Llama).with_shape(Shape { layers: 3, ..Shape::TINY })
}

/// A model whose layers are in the fake memory, and a context on it. llama-cpp-2 cannot name a buffer type.
struct Fake(*mut llama_model, *mut llama_context);

impl Fake {
    fn load() -> Option<Self> {
        let path = CString::new(model_path(spec()).into_os_string().into_encoded_bytes()).unwrap();
        backend();
        // SAFETY: the path and the overrides outlive the load, and the model is checked before it is used.
        unsafe {
            let layers =
                llama_model_tensor_buft_override { pattern: c"blk".as_ptr(), buft: fake_memory::buffer_type() };
            let overrides = [layers, std::mem::zeroed()];
            let params =
                llama_model_params { tensor_buft_overrides: overrides.as_ptr(), ..llama_model_default_params() };
            let model = llama_model_load_from_file(path.as_ptr(), params);
            let params = llama_context_params { n_threads: 1, n_threads_batch: 1, ..llama_context_default_params() };
            (!model.is_null()).then(|| Self(model, llama_init_from_model(model, params)))
        }
    }

    fn decode(&mut self, round: u64) -> Option<Vec<f32>> {
        let mut input: Vec<_> = tokens(round, 5).into_iter().map(|token| token.0).collect();
        // SAFETY: the batch borrows `input`, and a decode that succeeds leaves a whole row of logits.
        unsafe {
            let decoded = llama_decode(self.1, llama_batch_get_one(input.as_mut_ptr(), 5)) == 0;
            decoded
                .then(|| std::slice::from_raw_parts(llama_get_logits_ith(self.1, -1), Shape::TINY.vocabulary).to_vec())
        }
    }

    /// Copies out the first bytes of a matrix, as a back end does with an input that another holds.
    fn read_weights(&self) -> [u8; 64] {
        unsafe extern "C" fn find(tensor: *mut ggml_tensor, _: bool, found: *mut std::ffi::c_void) -> bool {
            // SAFETY: ggml passes a node, whose sources are valid, and the place below.
            unsafe {
                if (*tensor).op == GGML_OP_MUL_MAT && found.cast::<*mut ggml_tensor>().read().is_null() {
                    found.cast::<*mut ggml_tensor>().write((*tensor).src[0]);
                }
            }
            false
        }
        let (mut matrix, mut bytes, mut token) = (std::ptr::null_mut::<ggml_tensor>(), [0; 64], 1);
        // SAFETY: `matrix` outlives the context that writes it, and the tensor that it names is the model's.
        unsafe {
            let (cb_eval, cb_eval_user_data) = (Some(find as _), (&raw mut matrix).cast());
            let params =
                llama_context_params { cb_eval, cb_eval_user_data, n_threads: 1, ..llama_context_default_params() };
            let context = llama_init_from_model(self.0, params);
            assert_eq!(llama_decode(context, llama_batch_get_one(&raw mut token, 1)), 0);
            llama_free(context);
            ggml_backend_tensor_get(matrix, bytes.as_mut_ptr().cast(), 0, bytes.len());
        }
        bytes
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        // SAFETY: this value owns both, and frees the context before its model.
        unsafe {
            llama_free(self.1);
            llama_model_free(self.0);
        }
    }
}

/// Has the calls of one kind fail from the one numbered `first` on. Gives a count that is negative once one has.
fn fail_from(kind: Call, first: i64, by_panic: bool) -> Arc<AtomicI64> {
    let left = Arc::new(AtomicI64::new(first));
    let counter = left.clone();
    fake_memory::set_rule(move |call| {
        let fails = call == kind && counter.fetch_sub(1, Relaxed) <= 0;
        assert!(!(fails && by_panic), "as the test asked");
        fails
    });
    left
}

fn heal() {
    fake_memory::set_rule(|_| false);
}

#[test]
fn it_is_evicted_streamed_and_counted_as_a_device() {
    let _exclusive = exclusive();
    let mut stock = Fake::load().unwrap();
    let expected = [0, 1, 2].map(|round| stock.decode(round).unwrap()).concat();

    let pager = pager();
    let mut fake = Fake::load().unwrap();
    let mut logits = fake.decode(0).unwrap();
    let layers = pager.stats().device_bytes;
    assert!(layers > spec().weight_bytes().unwrap() / 2 && pager.unpaged().is_empty(), "{:?}", pager.stats());
    pager.evict_to(0).unwrap();
    assert!(pager.stats().device_bytes < layers / 50);
    logits.extend(fake.decode(1).unwrap());
    let budget = set_smallest_budget(&pager) + (256 << 10);
    pager.set_budget(Some(budget)).unwrap();
    logits.extend(fake.decode(2).unwrap());
    assert!(pager.stats().resident_bytes <= budget && pager.stats().device_bytes < layers);
    assert_identical(&expected, &logits, "fake memory");
}

#[test]
fn a_load_whose_calls_fail_is_an_error_that_leaves_nothing() {
    let _exclusive = exclusive();
    let pager = pager();
    for kind in [Call::Allocate, Call::Commit, Call::Write] {
        fail_from(kind, 0, false);
        assert!(Fake::load().is_none(), "{kind:?}");
        assert!(matches!(pager.take_error(), Some(PagerError::Device(_))), "{kind:?}");
        assert_eq!(pager.stats().working_set_bytes, 0, "{kind:?}");
    }
    heal();
}

#[test]
fn any_call_of_a_restore_may_fail_or_panic_and_the_decode_can_be_made_again() {
    let _exclusive = exclusive();
    let mut stock = Fake::load().unwrap();
    let pager = pager();
    let mut fake = Fake::load().unwrap();
    let cases = [(Call::Commit, false), (Call::Commit, true), (Call::Write, false), (Call::Write, true)];
    for (round, (kind, by_panic)) in (0..).zip(cases) {
        let mut failures = 0;
        let logits = loop {
            pager.evict_to(0).unwrap();
            let left = fail_from(kind, failures, by_panic);
            let outcome = fake.decode(round);
            heal();
            assert_eq!(outcome.is_none(), left.load(Relaxed) < 0, "{kind:?} {failures}");
            match (outcome, pager.take_error()) {
                (Some(logits), None) => break logits,
                (None, Some(PagerError::Internal(_))) if by_panic => failures += 1,
                (None, Some(PagerError::Device(_))) if !by_panic => failures += 1,
                (_, error) => panic!("{kind:?} {failures}: {error:?}"),
            }
        };
        assert!(failures >= 3, "{kind:?} was called {failures} times for three layers");
        assert_identical(&stock.decode(round).unwrap(), &logits, format!("{kind:?}"));
    }
}

#[test]
fn a_read_that_fails_is_reported() {
    let _exclusive = exclusive();
    let expected = Fake::load().unwrap().read_weights();
    let pager = pager();
    let fake = Fake::load().unwrap();
    fail_from(Call::Read, 0, false);
    fake.read_weights();
    heal();
    assert!(matches!(pager.take_error(), Some(PagerError::Device(_))));
    assert_eq!((fake.read_weights(), pager.take_error().is_none()), (expected, true));
}
