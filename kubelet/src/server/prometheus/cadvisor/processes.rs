//! Counts the processes in a cgroup, and their open files. Every call blocks.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use procfs::process::{LimitValue, Process};

/// How many more processes and descriptors may be looked at. Each pod has its own, so that one with very many of them
/// neither slows the scrape nor costs another pod its series.
pub(super) struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(4096)
    }
}

impl Budget {
    /// Takes nothing if there is too little.
    fn spend(&mut self, amount: usize) -> Option<()> {
        self.0 = self.0.checked_sub(amount)?;
        Some(())
    }
}

/// A count that is beyond the budget is `None`, rather than too low.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ProcessStats {
    pub(super) processes: usize,
    pub(super) descriptors: Option<usize>,
    pub(super) sockets: Option<usize>,
    /// The soft limit of the first process.
    pub(super) max_open_files: Option<u64>,
}

impl ProcessStats {
    pub(super) fn read(mut all: impl Iterator<Item = i32>, budget: &mut Budget) -> Self {
        let pids = Vec::from_iter(all.by_ref().take(budget.0 + 1));
        let processes = pids.len() + all.count();
        let descriptors: Option<usize> =
            budget.spend(processes).and_then(|()| pids.iter().map(|pid| count_descriptors(*pid, budget)).sum());
        let sockets = descriptors.and_then(|total| {
            budget.spend(total)?;
            let links = pids.iter().flat_map(|pid| list_descriptors(*pid)).take(total);
            let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
            Some(targets.filter(|target| target.as_os_str().as_bytes().starts_with(b"socket:")).count())
        });
        Self { processes, descriptors, sockets, max_open_files: pids.first().and_then(|pid| max_open_files(*pid)) }
    }
}

fn list_descriptors(pid: i32) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().map_while(Result::ok)
}

fn count_descriptors(pid: i32, budget: &mut Budget) -> Option<usize> {
    // From Linux 6.2, the directory's size is the number of its entries.
    match fs::metadata(format!("/proc/{pid}/fd")).map_or(0, |dir| dir.len()) {
        0 => list_descriptors(pid).try_fold(0, |count, _| budget.spend(1).map(|()| count + 1)),
        size => size.try_into().ok(),
    }
}

fn max_open_files(pid: i32) -> Option<u64> {
    match Process::new(pid).ok()?.limits().ok()?.max_open_files.soft_limit {
        LimitValue::Value(limit) => Some(limit),
        LimitValue::Unlimited => None,
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn descriptors_and_sockets_are_counted() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut cat = Command::new("cat").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        let stats = ProcessStats::read([cat.id().cast_signed()].into_iter(), &mut Budget::default());
        drop(ours);
        cat.wait().unwrap();
        assert!(stats.processes == 1 && stats.max_open_files > Some(0), "{stats:?}");
        assert!(Some(1) <= stats.sockets && stats.sockets < stats.descriptors, "{stats:?}");
    }

    #[test]
    fn what_is_beyond_the_budget_is_left_out() {
        let read = |processes| {
            let pids = std::iter::repeat_n(std::process::id().cast_signed(), processes);
            ProcessStats::read(pids, &mut Budget(10))
        };
        assert_eq!(read(9).sockets, None);
        assert_eq!((read(100_000).processes, read(11).descriptors), (100_000, None));
    }
}
