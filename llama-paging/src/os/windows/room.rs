//! The machine's memory, the commit limit, and the limits of the process's job.

use std::ptr;

use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::check;
use crate::os::Headroom;

/// The default tells nothing.
#[derive(Debug, Default)]
pub(crate) struct SystemMemory {
    is_known: bool,
}

impl SystemMemory {
    pub fn of_this_process() -> Self {
        Self { is_known: true }
    }

    /// What this process has committed.
    pub fn own_bytes(&self) -> Option<u64> {
        let (mut counters, size) = (PROCESS_MEMORY_COUNTERS::default(), size_of::<PROCESS_MEMORY_COUNTERS>() as u32);
        // SAFETY: the structure has the size that the call is told.
        check(unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &raw mut counters, size) }).ok()?;
        self.is_known.then_some(counters.PagefileUsage as u64)
    }

    /// The room under the tightest limit, the machine's size included.
    pub fn headroom(&self) -> Option<Headroom> {
        let own = self.own_bytes()?;
        let mut machine = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
        let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        // SAFETY: each structure has the size that its call is told. Outside a job, the second stays zeros.
        unsafe {
            check(GlobalMemoryStatusEx(&raw mut machine)).ok()?;
            let (own_job, class, size) = (ptr::null_mut(), JobObjectExtendedLimitInformation, size_of_val(&job) as u32);
            QueryInformationJobObject(own_job, class, (&raw mut job).cast(), size, ptr::null_mut());
        }
        tightest(&machine, &job, own)
    }
}

fn tightest(machine: &MEMORYSTATUSEX, job: &JOBOBJECT_EXTENDED_LIMIT_INFORMATION, own: u64) -> Option<Headroom> {
    let ram = Headroom { limit: machine.ullTotalPhys, free: machine.ullAvailPhys };
    // With a page file, the system raises the commit limit as it is reached.
    let commit = Headroom { limit: machine.ullTotalPageFile, free: machine.ullAvailPageFile };
    let commit = Some(commit).filter(|commit| commit.limit <= ram.limit);
    let of_job =
        [(JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit), (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit)]
            .into_iter()
            .filter(|(flag, _)| job.BasicLimitInformation.LimitFlags & flag != 0)
            .map(|(_, limit)| Headroom { limit: limit as u64, free: (limit as u64).saturating_sub(own) });
    of_job.chain(commit).chain([ram]).min_by_key(|room| room.spare())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_and_a_page_file_lifts_the_commit_limit() {
        let mut machine = MEMORYSTATUSEX { ullTotalPhys: 1000, ullAvailPhys: 600, ..Default::default() };
        let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION { ProcessMemoryLimit: 300, ..Default::default() };
        (machine.ullTotalPageFile, machine.ullAvailPageFile) = (1200, 400);
        assert_eq!(tightest(&machine, &job, 250), Some(Headroom { limit: 1000, free: 600 }));
        machine.ullTotalPageFile = 1000;
        assert_eq!(tightest(&machine, &job, 250), Some(Headroom { limit: 1000, free: 400 }));
        job.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY;
        assert_eq!(tightest(&machine, &job, 250), Some(Headroom { limit: 300, free: 50 }));
    }

    #[test]
    fn the_machine_is_read_unless_that_is_turned_off() {
        let room = SystemMemory::of_this_process().headroom().unwrap();
        assert!(0 < room.free && room.free < room.limit, "{room:?}");
        assert_eq!(SystemMemory::default().headroom(), None);
    }
}
