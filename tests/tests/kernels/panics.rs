//! A panic in the attention kernel, on any of its threads, fails the decode and leaves no trace.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use llama_paging::{Pager, PagerError};
use llama_paging_tests::*;
use tracing::{Event, Metadata, Subscriber, span};

/// How many of the kernel's jobs start before one panics. A negative number lets them all run.
static JOBS_BEFORE_PANIC: AtomicI64 = AtomicI64::new(-1);

/// The kernel reports the start of each job, on the thread that runs it.
struct PanicInKernel;

impl Subscriber for PanicInKernel {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("llama_paging::attention")
    }

    fn event(&self, _: &Event<'_>) {
        assert!(JOBS_BEFORE_PANIC.fetch_sub(1, Relaxed) != 0, "as the test asked");
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_panic_in_any_job_is_an_error_and_the_decode_can_be_made_again() {
    in_own_process(|_| {
        tracing::subscriber::set_global_default(PanicInKernel).unwrap();
        let pager = Pager::new(pager_config().with_block_attention(true)).unwrap();
        let model = load(Spec::tiny(Family::Llama).with_shape(Shape { layers: 2, ..Shape::TINY }));
        // Enough cells that a token's attention is cut into spans, which meet at a second barrier.
        let prompted = || {
            let mut context = context(&model, flash_params(2048, true).with_n_threads(2).with_n_threads_batch(2));
            decode(&mut context, &tokens(0, 1100));
            context
        };
        let (mut undisturbed, mut context) = (prompted(), prompted());
        for count in [1, 40] {
            let input = tokens(count as u64, count);
            let (state, mut panics) = (state_bytes(&context), 0);
            // Each job in turn, until there is none left to panic in.
            let logits = loop {
                JOBS_BEFORE_PANIC.store(panics, Relaxed);
                if context.decode(&mut batch(&context, &[(0, &input)])).is_ok() {
                    assert!(JOBS_BEFORE_PANIC.swap(-1, Relaxed) >= 0, "the panic was swallowed");
                    break context.get_logits_ith(count as i32 - 1).to_vec();
                }
                let error = pager.take_error();
                assert!(matches!(&error, Some(PagerError::Internal(why)) if why == "as the test asked"), "{error:?}");
                assert!(state_bytes(&context) == state, "job {panics} left a trace");
                panics += 1;
            };
            assert!(panics >= 4, "the kernel ran {panics} jobs");
            assert_identical(&decode(&mut undisturbed, &input), &logits, count);
        }
    });
}
