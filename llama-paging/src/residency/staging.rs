//! Memory that data passes through on its way into or out of a unit.

use crate::restore::Workspace;

#[derive(Default)]
pub(super) struct Staging {
    /// What running jobs may have allocated.
    lent_bytes: u64,
    /// What finished restores left for the next ones, which saves faulting it in again.
    idle: Vec<Workspace>,
}

impl Staging {
    pub fn lent_bytes(&self) -> u64 {
        self.lent_bytes
    }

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

    pub fn free_idle(&mut self) {
        self.idle.clear();
    }
}
