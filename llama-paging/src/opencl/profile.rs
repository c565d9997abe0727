//! Counts and times kernels, by the device's clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::sync::lock;

/// What one kernel did during [`Device::profile`](super::Device::profile).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel, such as `mul_mat_vec`. Those of attention begin with `attention`. Names may change.
    pub name: &'static str,
    /// How often it ran.
    pub launches: u64,
    /// How long it ran in all.
    pub time: Duration,
}

/// The figures so far of each thread that is being profiled.
#[derive(Default)]
pub(super) struct Profile(Mutex<HashMap<ThreadId, BTreeMap<&'static str, KernelTime>>>);

impl Profile {
    pub fn is_on(&self) -> bool {
        lock(&self.0).contains_key(&thread::current().id())
    }

    pub fn add(&self, name: &'static str, time: Duration) {
        if let Some(kernels) = lock(&self.0).get_mut(&thread::current().id()) {
            let kernel = kernels.entry(name).or_insert(KernelTime { name, launches: 0, time: Duration::ZERO });
            kernel.launches += 1;
            kernel.time += time;
        }
    }

    pub fn during(&self, work: impl FnOnce()) -> Vec<KernelTime> {
        let id = thread::current().id();
        lock(&self.0).insert(id, BTreeMap::new());
        work();
        lock(&self.0).remove(&id).into_iter().flat_map(BTreeMap::into_values).collect()
    }
}
