//! What Mesos's isolators would do, and the local Mesos does not: holds the executor to its memory.
//!
//! The executor's processes are moved into a cgroup, where the kernel counts their heaps, stacks, sockets and the page
//! cache that they fill, and kills at the limit. The program's own pages are cached before the move and are charged
//! elsewhere, so a large debug build counts for nothing. [`PROGRAM_MIB`] stands in for them.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_contract::EXECUTOR_MEM;
use mesolet_integration::{Machine, wait_for};

/// How many the machine's pods may have together, so that a fork storm needs few to use them up.
pub(super) const PROCESS_IDS: u32 = 1000;
/// The whole of a release build.
const PROGRAM_MIB: u64 = 32;

pub(super) struct Share {
    cgroup: PathBuf,
}

fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

fn hierarchy(controller: &str) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(if is_v2() { "" } else { controller })
}

/// The number after `key` in a file of such lines.
fn figure(file: impl AsRef<Path>, key: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.split_whitespace().skip_while(|word| *word != key).nth(1).unwrap().parse().unwrap()
}

impl Share {
    /// A pod must have started, which makes the machine's cgroups.
    pub(super) fn impose(machine: &Machine) -> Self {
        let root = &machine.cgroup_root()[1..];
        fs::write(hierarchy("pids").join(root).join("pids.max"), PROCESS_IDS.to_string()).unwrap();

        let mut executor = machine.processes();
        let own = Vec::from_iter(executor.iter().filter(|it| it.has_arg("executor")).map(|it| it.pid));
        executor.retain(|it| own.contains(&it.pid) || own.contains(&it.parent));
        let (cgroup, pids) = (hierarchy("memory").join(root).join("share"), executor.iter().map(|it| it.pid));
        // What they have already stays charged where it was.
        let held: u64 = pids.clone().map(|pid| figure(format!("/proc/{pid}/status"), "RssAnon:") << 10).sum();
        let limit = ((EXECUTOR_MEM.0 - PROGRAM_MIB) << 20) - held;
        fs::create_dir(&cgroup).unwrap();
        fs::write(cgroup.join(if is_v2() { "memory.max" } else { "memory.limit_in_bytes" }), limit.to_string())
            .unwrap();
        for pid in pids {
            fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
        }
        Self { cgroup }
    }

    #[track_caller]
    pub(super) fn assert_kept(&self) {
        let events = self.cgroup.join(if is_v2() { "memory.events" } else { "memory.oom_control" });
        assert_eq!(figure(events, "oom_kill"), 0, "the executor has outgrown its share");
    }

    /// Waits for the executor's processes to exit.
    pub(super) fn remove(self) {
        let peak = self.cgroup.join(if is_v2() { "memory.peak" } else { "memory.max_usage_in_bytes" });
        println!("the most bytes that the executor took: {}", fs::read_to_string(peak).unwrap_or_default().trim());
        wait_for("the executor to exit", || fs::remove_dir(&self.cgroup));
    }
}
