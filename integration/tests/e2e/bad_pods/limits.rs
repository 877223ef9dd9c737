//! Limits the executor's memory and the pods' process IDs, as Mesos's isolators would. The local Mesos has none.
//!
//! The executor's processes are moved into a cgroup, where the kernel counts their heaps, stacks, sockets and the page
//! cache that they fill, and kills at the limit. The program's own pages are cached before the move and are charged
//! elsewhere, so a large debug build counts for nothing. [`PROGRAM_MIB`] stands in for them.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_contract::DEFAULT_EXECUTOR_MEM;
use mesolet_integration::{Machine, wait_for};

/// The limit for all of the machine's pods together. It is low, so that a fork storm reaches it quickly.
pub(super) const PROCESS_IDS: u32 = 1000;
/// The size of a release build.
const PROGRAM_MIB: u64 = 32;

pub(super) struct Limits {
    cgroup: PathBuf,
}

fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

fn hierarchy(controller: &str) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(if is_v2() { "" } else { controller })
}

/// The number after `key`, in a file of `key value` lines.
fn read_counter(file: impl AsRef<Path>, key: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.split_whitespace().skip_while(|word| *word != key).nth(1).unwrap().parse().unwrap()
}

impl Limits {
    /// A pod must have started, which makes the machine's cgroups.
    pub(super) fn apply(machine: &Machine) -> Self {
        let root = &machine.cgroup_root()[1..];
        fs::write(hierarchy("pids").join(root).join("pids.max"), PROCESS_IDS.to_string()).unwrap();

        let mut executor = machine.processes();
        let own = Vec::from_iter(executor.iter().filter(|it| it.has_arg("executor")).map(|it| it.pid));
        executor.retain(|it| own.contains(&it.pid) || own.contains(&it.parent));
        let (cgroup, pids) = (hierarchy("memory").join(root).join("share"), executor.iter().map(|it| it.pid));
        // Memory that the processes have already stays charged to their old cgroup.
        let held: u64 = pids.clone().map(|pid| read_counter(format!("/proc/{pid}/status"), "RssAnon:") << 10).sum();
        let limit = ((DEFAULT_EXECUTOR_MEM.0 - PROGRAM_MIB) << 20) - held;
        fs::create_dir(&cgroup).unwrap();
        fs::write(cgroup.join(if is_v2() { "memory.max" } else { "memory.limit_in_bytes" }), limit.to_string())
            .unwrap();
        for pid in pids {
            fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
        }
        Self { cgroup }
    }

    #[track_caller]
    pub(super) fn assert_no_oom_kill(&self) {
        let events = self.cgroup.join(if is_v2() { "memory.events" } else { "memory.oom_control" });
        assert_eq!(read_counter(events, "oom_kill"), 0, "the executor exceeded its memory limit");
    }

    /// Waits for the executor's processes to exit.
    pub(super) fn remove(self) {
        let peak = self.cgroup.join(if is_v2() { "memory.peak" } else { "memory.max_usage_in_bytes" });
        println!("the executor's peak memory, in bytes: {}", fs::read_to_string(peak).unwrap_or_default().trim());
        wait_for("the executor to exit", || fs::remove_dir(&self.cgroup));
    }
}
