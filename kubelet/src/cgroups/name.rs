//! A cgroup's name, and its form under each driver.

use std::io;
use std::path::PathBuf;

use mesolet_pod::{PodUid, QosClass};
use mesolet_runtime::CgroupDriver;

/// The path components from the root of a hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CgroupName {
    components: Vec<String>,
    pub(super) driver: CgroupDriver,
}

impl CgroupName {
    /// The node's tree below `--cgroup-root`.
    pub(super) fn tree(root: &str, node_key: &str, driver: CgroupDriver) -> io::Result<Self> {
        let mut components: Vec<&str> = root.split('/').filter(|component| !component.is_empty()).collect();
        if components.iter().any(|component| matches!(*component, "." | "..")) {
            return Err(io::Error::other(format!("--cgroup-root {root:?} has a `.` or `..`; give a path like /pods")));
        }
        // A slice's name holds its whole path.
        let slice = components.last().and_then(|last| last.strip_suffix(".slice"));
        if let (CgroupDriver::Systemd, Some(slice)) = (driver, slice) {
            components = slice.split('-').filter(|component| !component.is_empty()).collect();
        }
        let root = Self { components: components.into_iter().map(str::to_owned).collect(), driver };
        Ok(root.child(format!("mesolet-{node_key}")))
    }

    /// Guaranteed pods are right below the tree.
    pub(super) fn qos_class(&self, class: QosClass) -> Self {
        match class {
            QosClass::Guaranteed => self.clone(),
            QosClass::Burstable => self.child("burstable".to_owned()),
            QosClass::BestEffort => self.child("besteffort".to_owned()),
        }
    }

    pub(super) fn pod(&self, class: QosClass, uid: &PodUid) -> Self {
        self.qos_class(class).child(format!("pod{uid}"))
    }

    fn child(&self, component: String) -> Self {
        Self { components: [&self.components[..], &[component]].concat(), driver: self.driver }
    }

    /// Relative to the mount point of a hierarchy.
    pub(super) fn path(&self) -> PathBuf {
        match self.driver {
            CgroupDriver::Cgroupfs => self.components.iter().collect(),
            CgroupDriver::Systemd => (1..=self.components.len()).map(|end| slice(&self.components[..end])).collect(),
        }
    }

    /// The name in the form that a runtime takes as a cgroup parent: a path, or under systemd the unit's name.
    pub(super) fn driver_name(&self) -> String {
        match self.driver {
            CgroupDriver::Cgroupfs => format!("/{}", self.components.join("/")),
            CgroupDriver::Systemd => slice(&self.components),
        }
    }

    /// The pod whose cgroup has this directory, if it is a pod's.
    pub(super) fn pod_uid(&self, directory: &str) -> Option<PodUid> {
        let component = match self.driver {
            CgroupDriver::Cgroupfs => directory.to_owned(),
            CgroupDriver::Systemd => directory.strip_suffix(".slice")?.rsplit('-').next()?.replace('_', "-"),
        };
        PodUid::new(component.strip_prefix("pod")?).ok()
    }
}

/// To systemd a hyphen separates path components.
fn slice(components: &[String]) -> String {
    format!("{}.slice", components.iter().map(|component| component.replace('-', "_")).collect::<Vec<_>>().join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_cgroup_name_round_trips_under_each_driver() {
        let uid = PodUid::new("a-1").unwrap();
        for (driver, driver_name, path) in [
            (CgroupDriver::Cgroupfs, "/mesolet-k/burstable/poda-1", "mesolet-k/burstable/poda-1"),
            (
                CgroupDriver::Systemd,
                "mesolet_k-burstable-poda_1.slice",
                "mesolet_k.slice/mesolet_k-burstable.slice/mesolet_k-burstable-poda_1.slice",
            ),
        ] {
            let tree = CgroupName::tree("/", "k", driver).unwrap();
            let pod = tree.pod(QosClass::Burstable, &uid);
            assert_eq!((pod.driver_name().as_str(), pod.path()), (driver_name, path.into()));
            let directory = |name: CgroupName| name.path().file_name().unwrap().to_str().unwrap().to_owned();
            assert_eq!(tree.pod_uid(&directory(pod)), Some(uid.clone()));
            assert_eq!(tree.pod_uid(&directory(tree.qos_class(QosClass::BestEffort))), None);
        }
    }

    #[test]
    fn the_root_may_be_a_path_or_a_slice() {
        for root in ["/a/b", "a-b.slice", "/a.slice/a-b.slice/"] {
            assert_eq!(
                CgroupName::tree(root, "k", CgroupDriver::Systemd).unwrap().driver_name(),
                "a-b-mesolet_k.slice"
            );
        }
    }

    #[test]
    fn a_root_with_dot_dot_is_refused() {
        assert!(
            CgroupName::tree("/a/../..", "k", CgroupDriver::Cgroupfs)
                .unwrap_err()
                .to_string()
                .contains("--cgroup-root")
        );
    }
}
