//! Memory that data passes through on its way into or out of a unit, and copies that are about to go.

use std::sync::Arc;

use crate::layout::Blob;
use crate::memory::DeviceStaging;
use crate::restore::Workspace;

#[derive(Default)]
pub struct Staging {
    /// What running jobs may have allocated.
    lent_bytes: u64,
    /// What finished restores left for the next ones, which saves faulting it in again.
    idle: Vec<Workspace>,
    /// Blobs that a device has been given. They are freed once no pass is running, since unmapping memory stops a
    /// driver's uploads.
    retired: Vec<Arc<Blob>>,
    retired_bytes: u64,
    devices: Vec<Arc<dyn DeviceStaging>>,
}

impl Staging {
    pub fn lent_bytes(&self) -> u64 {
        self.lent_bytes
    }

    /// What is lent or idle on the host.
    pub fn bytes(&self) -> u64 {
        self.lent_bytes + self.idle.iter().map(Workspace::footprint).sum::<u64>()
    }

    /// Counts `bytes` that a job may allocate, until [`Staging::unreserve`].
    pub fn reserve(&mut self, bytes: u64) {
        self.lent_bytes += bytes;
    }

    pub fn unreserve(&mut self, bytes: u64) {
        self.lent_bytes -= bytes;
    }

    pub fn take_workspace(&mut self) -> Workspace {
        self.idle.pop().unwrap_or_default()
    }

    pub fn keep_workspace(&mut self, workspace: Workspace) {
        self.idle.push(workspace);
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    pub fn take_idle(&mut self) -> Vec<Workspace> {
        std::mem::take(&mut self.idle)
    }

    pub fn retired_bytes(&self) -> u64 {
        self.retired_bytes
    }

    pub fn keep_retired(&mut self, blob: Arc<Blob>) {
        self.retired_bytes += blob.bytes.footprint();
        self.retired.push(blob);
    }

    /// Takes up to `count` retired blobs off the books.
    pub fn take_retired(&mut self, count: usize) -> Vec<Arc<Blob>> {
        let retired = self.retired.split_off(self.retired.len().saturating_sub(count));
        self.retired_bytes -= retired.iter().map(|blob| blob.bytes.footprint()).sum::<u64>();
        retired
    }

    pub fn add_device(&mut self, device: Arc<dyn DeviceStaging>) {
        if !self.devices.iter().any(|known| Arc::ptr_eq(known, &device)) {
            self.devices.push(device);
        }
    }

    pub fn devices(&self) -> &[Arc<dyn DeviceStaging>] {
        &self.devices
    }

    pub fn device_bytes(&self) -> u64 {
        self.devices.iter().map(|device| device.bytes()).sum()
    }

    pub fn device_bytes_to_come(&self) -> u64 {
        self.devices.iter().map(|device| device.bytes_to_come()).sum()
    }
}
