//! A cgroup for each executor, by which `network/ports` knows its processes. It limits nothing.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use mesolet_proto::v1::ContainerId;

const FREEZER: &str = "/sys/fs/cgroup/freezer";
const UNIFIED: &str = "/sys/fs/cgroup";

/// The directory of `--cgroups-root`, in the freezer hierarchy as in Mesos, or else in that of cgroup v2.
#[derive(Clone)]
pub(super) struct CgroupsRoot(PathBuf);

impl CgroupsRoot {
    pub(super) fn new(root: &str) -> Self {
        let hierarchy = if Path::new(FREEZER).exists() { FREEZER } else { UNIFIED };
        Self(Path::new(hierarchy).join(root.trim_start_matches('/')))
    }

    /// Returns the container's `cgroup.procs`. A process joins by writing `0` to it.
    pub(super) fn create(&self, container: &ContainerId) -> io::Result<File> {
        let cgroup = self.0.join(container.as_str());
        let procs = fs::create_dir_all(&cgroup).and_then(|()| File::create(cgroup.join("cgroup.procs")));
        procs.map_err(|cause| io::Error::other(format!("Failed to create the cgroup {}: {cause}", cgroup.display())))
    }

    pub(super) fn processes(&self, container: &ContainerId) -> Vec<i32> {
        let listed = fs::read_to_string(self.0.join(container.as_str()).join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    pub(super) fn remove(&self, container: &ContainerId) {
        _ = fs::remove_dir(self.0.join(container.as_str()));
    }
}
