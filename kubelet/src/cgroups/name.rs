//! A cgroup's name, and how each driver spells it.

use std::io;
use std::path::PathBuf;

use mesolet_pod::{PodUid, QosClass};
use mesolet_runtime::CgroupDriver;

/// The steps from the root of a hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Name {
    steps: Vec<String>,
    pub(super) driver: CgroupDriver,
}

impl Name {
    /// The node's tree below `--cgroup-root`.
    pub(super) fn tree(root: &str, node_key: &str, driver: CgroupDriver) -> io::Result<Self> {
        let mut steps: Vec<&str> = root.split('/').filter(|step| !step.is_empty()).collect();
        if steps.iter().any(|step| matches!(*step, "." | "..")) {
            return Err(io::Error::other(format!("--cgroup-root {root:?} has a `.` or `..`; give a path like /pods")));
        }
        // A slice's name holds its whole path.
        if let (CgroupDriver::Systemd, Some(slice)) =
            (driver, steps.last().and_then(|last| last.strip_suffix(".slice")))
        {
            steps = slice.split('-').filter(|step| !step.is_empty()).collect();
        }
        Ok(Self { steps: steps.into_iter().map(str::to_owned).collect(), driver }.child(format!("mesolet-{node_key}")))
    }

    /// Guaranteed pods are right below the tree.
    pub(super) fn level(&self, class: QosClass) -> Self {
        match class {
            QosClass::Guaranteed => self.clone(),
            QosClass::Burstable => self.child("burstable".to_owned()),
            QosClass::BestEffort => self.child("besteffort".to_owned()),
        }
    }

    pub(super) fn pod(&self, class: QosClass, uid: &PodUid) -> Self {
        self.level(class).child(format!("pod{uid}"))
    }

    fn child(&self, step: String) -> Self {
        let mut child = self.clone();
        child.steps.push(step);
        child
    }

    /// Relative to the mount point of a hierarchy.
    pub(super) fn path(&self) -> PathBuf {
        match self.driver {
            CgroupDriver::Cgroupfs => self.steps.iter().collect(),
            CgroupDriver::Systemd => (1..=self.steps.len()).map(|depth| slice(&self.steps[..depth])).collect(),
        }
    }

    /// As a runtime takes it for a parent; under systemd, that is the unit's name.
    pub(super) fn spelt(&self) -> String {
        match self.driver {
            CgroupDriver::Cgroupfs => format!("/{}", self.steps.join("/")),
            CgroupDriver::Systemd => slice(&self.steps),
        }
    }

    /// The pod whose cgroup has this directory, if it is a pod's.
    pub(super) fn pod_of(&self, directory: &str) -> Option<PodUid> {
        let step = match self.driver {
            CgroupDriver::Cgroupfs => directory.to_owned(),
            CgroupDriver::Systemd => directory.strip_suffix(".slice")?.rsplit('-').next()?.replace('_', "-"),
        };
        PodUid::new(step.strip_prefix("pod")?).ok()
    }
}

/// To systemd a hyphen means a step down.
fn slice(steps: &[String]) -> String {
    format!("{}.slice", steps.iter().map(|step| step.replace('-', "_")).collect::<Vec<_>>().join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_driver_spells_a_pod_and_reads_it_back() {
        let uid = PodUid::new("a-1").unwrap();
        for (driver, spelt, path) in [
            (CgroupDriver::Cgroupfs, "/mesolet-k/burstable/poda-1", "mesolet-k/burstable/poda-1"),
            (
                CgroupDriver::Systemd,
                "mesolet_k-burstable-poda_1.slice",
                "mesolet_k.slice/mesolet_k-burstable.slice/mesolet_k-burstable-poda_1.slice",
            ),
        ] {
            let tree = Name::tree("/", "k", driver).unwrap();
            let pod = tree.pod(QosClass::Burstable, &uid);
            assert_eq!((pod.spelt().as_str(), pod.path()), (spelt, path.into()));
            let directory = |name: Name| name.path().file_name().unwrap().to_str().unwrap().to_owned();
            assert_eq!(tree.pod_of(&directory(pod)), Some(uid.clone()));
            assert_eq!(tree.pod_of(&directory(tree.level(QosClass::BestEffort))), None);
        }
    }

    #[test]
    fn a_root_is_a_path_or_a_slice_and_cannot_climb() {
        for root in ["/a/b", "a-b.slice", "/a.slice/a-b.slice/"] {
            assert_eq!(Name::tree(root, "k", CgroupDriver::Systemd).unwrap().spelt(), "a-b-mesolet_k.slice");
        }
        assert!(Name::tree("/a/../..", "k", CgroupDriver::Cgroupfs).unwrap_err().to_string().contains("--cgroup-root"));
    }
}
