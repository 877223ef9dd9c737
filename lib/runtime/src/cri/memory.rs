//! As upstream, a container gets no swap, and on cgroup v2 an out-of-memory kill takes all of its processes.

use std::fs;
use std::path::Path;

use super::api::v1;

const MOUNT: &str = "/sys/fs/cgroup";

/// A start fails if it sets a file that the kernel lacks, so only the files that exist are set.
pub(super) fn add_swap_and_oom_settings(mut resources: v1::LinuxContainerResources) -> v1::LinuxContainerResources {
    let mount = Path::new(MOUNT);
    if mount.join("cgroup.controllers").exists() {
        resources.unified.insert("memory.oom.group".into(), "1".into());
        // The root cgroup has no limit files, so look in its children.
        if fs::read_dir(mount).into_iter().flatten().flatten().any(|it| it.path().join("memory.swap.max").exists()) {
            resources.unified.insert("memory.swap.max".into(), "0".into());
        }
    } else if mount.join("memory/memory.memsw.limit_in_bytes").exists() {
        resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes;
    }
    resources
}
