//! The default limits on processes. The whole machine shares one pool of process IDs, so a pod that used them up would
//! keep the kubelet, the runtime and every other pod from starting anything.

use std::fs;
use std::path::Path;

use super::files::Hierarchies;

#[derive(Clone, Copy, Debug)]
pub(super) struct PidLimits {
    pub(super) one_pod: u64,
    pub(super) all_pods: u64,
}

impl PidLimits {
    /// Fractions of the limit that the kernel and the cgroups above `tree` set. `None` with no pids controller.
    pub(super) fn find(hierarchies: &Hierarchies, tree: &Path) -> Option<Self> {
        if !hierarchies.dir("pids", tree).join("pids.max").exists() {
            return None;
        }
        let of_kernel = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
        let of_cgroups = tree.ancestors().skip(1).map(|cgroup| hierarchies.dir("pids", cgroup).join("pids.max"));
        let limits = of_cgroups.chain(of_kernel).filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
        limits.min().map(|capacity: u64| Self { one_pod: capacity / 4, all_pods: capacity - capacity / 5 })
    }
}
