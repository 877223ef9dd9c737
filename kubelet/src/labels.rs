//! The labels on sandboxes and containers, by which a restarted kubelet finds its pods. This is a stored format.

use std::time::Duration;

use mesolet_pod::{NamespacedName, PodUid};
use mesolet_podsource::Source;
use mesolet_runtime::{Labels, SandboxId};

use crate::LocalNode;

const VERSION: &str = "io.mesolet.version";
const KEY: &str = "io.mesolet.node.key";
const NODE: &str = "io.mesolet.node.name";
const FRAMEWORK: &str = "io.mesolet.framework";
const INCARNATION: &str = "io.mesolet.incarnation";
const GRACE: &str = "io.mesolet.pod.grace-seconds";
const POD_STARTED: &str = "io.mesolet.pod.started";
const SOURCE: &str = "io.mesolet.pod.source";
const ATTEMPT: &str = "io.mesolet.attempt";
const SANDBOX: &str = "io.mesolet.container.sandbox";
const IMAGE: &str = "io.mesolet.container.image";
const BACKOFF: &str = "io.mesolet.container.backoff-seconds";
// Upstream's labels, which crictl and monitoring agents read.
const POD_UID: &str = "io.kubernetes.pod.uid";
const POD_NAME: &str = "io.kubernetes.pod.name";
const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
const CONTAINER: &str = "io.kubernetes.container.name";

/// Matches every sandbox and container that this node created, in any incarnation.
pub(crate) fn node_selector(node: &LocalNode) -> Labels {
    Labels::from([(KEY.to_owned(), node.key().to_owned())])
}

pub(crate) fn pod_selector(node: &LocalNode, uid: &PodUid) -> Labels {
    Labels::from([(KEY.to_owned(), node.key().to_owned()), (POD_UID.to_owned(), uid.to_string())])
}

/// The labels of a container. A sandbox has the same ones, except for `run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ContainerLabels {
    pub(crate) uid: PodUid,
    pub(crate) pod: NamespacedName,
    /// `None` if the label names a source that this version does not know.
    pub(crate) source: Option<Source>,
    pub(crate) incarnation: String,
    pub(crate) grace: Duration,
    /// When the kubelet first saw the pod, from which `activeDeadlineSeconds` counts.
    pub(crate) pod_started: jiff::Timestamp,
    /// For a container, its restart count.
    pub(crate) attempt: u32,
    pub(crate) run: Option<RunLabels>,
}

/// Identifies one run of one container of the pod's spec.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RunLabels {
    pub(crate) container: String,
    pub(crate) sandbox: SandboxId,
    /// The image as the pod's spec named it.
    pub(crate) image: String,
    /// How long after this run's exit the next may begin.
    pub(crate) backoff: Duration,
}

impl ContainerLabels {
    pub(crate) fn to_map(&self, node: &LocalNode) -> Labels {
        let mut labels = vec![
            (VERSION, "1".to_owned()),
            (KEY, node.key().to_owned()),
            (NODE, node.name.clone()),
            (FRAMEWORK, node.framework.clone()),
            (INCARNATION, self.incarnation.clone()),
            (POD_UID, self.uid.to_string()),
            (POD_NAME, self.pod.name.clone()),
            (POD_NAMESPACE, self.pod.namespace.clone()),
            (GRACE, self.grace.as_secs().to_string()),
            (POD_STARTED, self.pod_started.to_string()),
            (ATTEMPT, self.attempt.to_string()),
        ];
        labels.extend(self.source.map(|source| (SOURCE, source.name().to_owned())));
        if let Some(run) = &self.run {
            labels.extend([
                (CONTAINER, run.container.clone()),
                (SANDBOX, run.sandbox.to_string()),
                (IMAGE, run.image.clone()),
                (BACKOFF, run.backoff.as_secs().to_string()),
            ]);
        }
        labels.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// `None` unless mesolet wrote the labels. Later versions only add labels, so every version is accepted.
    pub(crate) fn parse(labels: &Labels) -> Option<Self> {
        let text = |name: &str| labels.get(name).cloned();
        let seconds = |name: &str| labels.get(name)?.parse().ok().map(Duration::from_secs);
        let run = || {
            let sandbox = SandboxId(text(SANDBOX)?);
            Some(RunLabels { container: text(CONTAINER)?, sandbox, image: text(IMAGE)?, backoff: seconds(BACKOFF)? })
        };
        labels.get(VERSION)?;
        Some(Self {
            uid: PodUid::new(text(POD_UID)?).ok()?,
            pod: NamespacedName { namespace: text(POD_NAMESPACE)?, name: text(POD_NAME)? },
            source: text(SOURCE).and_then(|name| mesolet_config::Value::parse(&name).ok()),
            incarnation: text(INCARNATION)?,
            grace: seconds(GRACE)?,
            pod_started: text(POD_STARTED)?.parse().ok()?,
            attempt: text(ATTEMPT)?.parse().ok()?,
            run: run(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_round_trips() {
        let dir = tempfile::tempdir().unwrap();
        let node = LocalNode::in_dir(dir.path());
        let stored: Labels = serde_json::from_value(serde_json::json!({
            "io.mesolet.version": "1", "io.mesolet.node.key": node.key(), "io.mesolet.node.name": "node1",
            "io.mesolet.framework": "", "io.mesolet.incarnation": "first", "io.mesolet.pod.source": "file",
            "io.kubernetes.pod.uid": "u-1", "io.kubernetes.pod.name": "web", "io.kubernetes.pod.namespace": "shop",
            "io.mesolet.pod.grace-seconds": "30", "io.mesolet.pod.started": "2026-01-02T03:04:05Z",
            "io.mesolet.attempt": "3", "io.kubernetes.container.name": "main", "io.mesolet.container.sandbox": "s",
            "io.mesolet.container.image": "nginx:1", "io.mesolet.container.backoff-seconds": "40",
        }))
        .unwrap();
        let parsed = ContainerLabels::parse(&stored).unwrap();
        assert_eq!((parsed.pod.to_string(), parsed.attempt), ("shop/web".to_owned(), 3));
        assert_eq!(parsed.run.as_ref().unwrap().backoff, Duration::from_secs(40));
        assert_eq!(parsed.to_map(&node), stored);
    }

    #[test]
    fn the_labels_of_the_last_release_round_trip() {
        let dir = tempfile::tempdir().unwrap();
        let stored: Vec<Labels> =
            serde_json::from_str(include_str!("../../integration/fixtures/df55a1e/node/labels.json")).unwrap();
        assert_eq!(stored.len(), 4);
        for mut labels in stored {
            let mut written = ContainerLabels::parse(&labels).unwrap().to_map(&LocalNode::in_dir(dir.path()));
            // These describe the node and the runtime, not the container.
            for labels in [&mut labels, &mut written] {
                labels.retain(|name, _| ![KEY, NODE, FRAMEWORK, "io.cri-containerd.kind"].contains(&name.as_str()));
            }
            assert_eq!(written, labels);
        }
    }
}
