//! Apple's memory pressure source, which Grand Central Dispatch calls back at each change of level.

use std::ffi::c_void;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::watch::Bell;

const NORMAL: usize = 1;
const WARN: usize = 2;
const CRITICAL: usize = 4;

type Handler = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" {
    static _dispatch_source_type_memorypressure: u8;
    fn dispatch_source_create(kind: *const u8, handle: usize, mask: usize, queue: *mut c_void) -> *mut c_void;
    fn dispatch_set_context(source: *mut c_void, context: *mut c_void);
    fn dispatch_source_set_event_handler_f(source: *mut c_void, handler: Handler);
    fn dispatch_source_set_cancel_handler_f(source: *mut c_void, handler: Handler);
    fn dispatch_source_get_data(source: *mut c_void) -> usize;
    fn dispatch_resume(source: *mut c_void);
    fn dispatch_source_cancel(source: *mut c_void);
    fn dispatch_release(source: *mut c_void);
}

#[derive(Debug)]
struct Shared {
    source: *mut c_void,
    is_raised: AtomicBool,
    bell: Bell,
}

// SAFETY: any thread may use a dispatch source.
unsafe impl Send for Shared {}
// SAFETY: a dispatch source locks itself.
unsafe impl Sync for Shared {}

#[derive(Debug)]
pub(super) struct PressureSource(Arc<Shared>);

impl PressureSource {
    /// Rings `bell` at each change.
    pub fn new(bell: Bell) -> io::Result<Self> {
        unsafe extern "C" fn changed(context: *mut c_void) {
            // SAFETY: the context is alive until the cancel handler, which runs after the last event's.
            let Shared { source, is_raised, bell } = unsafe { &*context.cast::<Shared>() };
            // Events that came together are merged. With `NORMAL` among them, pressure may have ended for good.
            // SAFETY: a source is alive while its handler runs.
            is_raised.store(unsafe { dispatch_source_get_data(*source) } & NORMAL == 0, SeqCst);
            bell.ring();
        }
        unsafe extern "C" fn cancelled(context: *mut c_void) {
            // SAFETY: this is the reference that `new` gave the source.
            drop(unsafe { Arc::from_raw(context.cast::<Shared>()) });
        }
        // SAFETY: a null queue stands for the default one, and the source has its context before it is resumed.
        unsafe {
            let (kind, levels) = (&raw const _dispatch_source_type_memorypressure, NORMAL | WARN | CRITICAL);
            let source = dispatch_source_create(kind, 0, levels, std::ptr::null_mut());
            if source.is_null() {
                return Err(io::Error::other("the system gave no dispatch source"));
            }
            let shared = Arc::new(Shared { source, is_raised: AtomicBool::new(false), bell });
            dispatch_set_context(source, Arc::into_raw(shared.clone()).cast_mut().cast());
            dispatch_source_set_event_handler_f(source, changed);
            dispatch_source_set_cancel_handler_f(source, cancelled);
            dispatch_resume(source);
            Ok(Self(shared))
        }
    }

    pub fn is_raised(&self) -> bool {
        self.0.is_raised.load(SeqCst)
    }
}

impl Drop for PressureSource {
    fn drop(&mut self) {
        // SAFETY: this is the reference that creating the source gave.
        unsafe {
            dispatch_source_cancel(self.0.source);
            dispatch_release(self.0.source);
        }
    }
}

/// Linux has no such library, so these stand in for it.
#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::os::watch::{Meaning, Watch, wait};

    #[derive(Default)]
    struct Source {
        mask: usize,
        data: usize,
        context: *mut c_void,
        on_event: Option<Handler>,
        on_cancel: Option<Handler>,
        is_running: bool,
    }

    #[unsafe(export_name = "_dispatch_source_type_memorypressure")]
    static KIND: u8 = 0;

    #[unsafe(export_name = "dispatch_source_create")]
    extern "C" fn create(_: *const u8, _: usize, mask: usize, _: *mut c_void) -> Box<Source> {
        Box::new(Source { mask, ..Source::default() })
    }

    #[unsafe(export_name = "dispatch_set_context")]
    extern "C" fn set_context(source: &mut Source, context: *mut c_void) {
        source.context = context;
    }

    #[unsafe(export_name = "dispatch_source_set_event_handler_f")]
    extern "C" fn set_event_handler(source: &mut Source, handler: Handler) {
        source.on_event = Some(handler);
    }

    #[unsafe(export_name = "dispatch_source_set_cancel_handler_f")]
    extern "C" fn set_cancel_handler(source: &mut Source, handler: Handler) {
        source.on_cancel = Some(handler);
    }

    #[unsafe(export_name = "dispatch_source_get_data")]
    extern "C" fn get_data(source: &Source) -> usize {
        source.data
    }

    #[unsafe(export_name = "dispatch_resume")]
    extern "C" fn resume(source: &mut Source) {
        source.is_running = true;
    }

    #[unsafe(export_name = "dispatch_source_cancel")]
    extern "C" fn cancel(source: &Source) {
        // SAFETY: the handler gets the context that it was set with.
        source.on_cancel.inspect(|handler| unsafe { handler(source.context) });
    }

    #[unsafe(export_name = "dispatch_release")]
    extern "C" fn release(_: Box<Source>) {}

    #[test]
    fn each_change_of_level_wakes_the_monitor_and_the_source_is_let_go() {
        let ((_bell, mut unrung), (bell, watch)) = (Bell::new().unwrap(), Bell::new().unwrap());
        let (source, mut watches): (_, Vec<Watch>) = (PressureSource::new(bell).unwrap(), vec![watch]);
        let mut events = || wait(&mut unrung, &mut watches, Some(Duration::ZERO)).unwrap();
        assert_eq!((events(), source.is_raised()), (vec![], false));
        for (level, is_raised) in [(WARN, true), (CRITICAL, true), (NORMAL, false), (WARN | NORMAL, false)] {
            // SAFETY: `create` made the source, and the handler gets the context that it was set with.
            unsafe {
                let raw = source.0.source.cast::<Source>();
                assert!((*raw).is_running && (*raw).mask & level == level);
                (*raw).data = level;
                (*raw).on_event.unwrap()((*raw).context);
            }
            assert_eq!((events(), source.is_raised()), (vec![Meaning::Look], is_raised));
        }
        let shared = Arc::downgrade(&source.0);
        drop(source);
        assert_eq!(shared.strong_count(), 0);
    }
}
