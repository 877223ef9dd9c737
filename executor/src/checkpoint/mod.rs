//! The state from which a restarted child recovers its tasks. It is in the node's private directory.
//!
//! `node`, `runtime`, `identity` and `change` (an upgrade) hold what belongs to no task; `tasks/ID` a task's entry in
//! the task table; `pods/ID` its pod, which is large and seldom changes; `finished/UID` marks a pod that is kept for
//! its logs. The serialized names of the types here are a stored format.
//! Nothing is synced: only the executor that wrote a checkpoint reads it, and no executor survives a reboot.

mod files;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_contract::identity::IssuedCertificates;
use mesolet_contract::{EncodedKubeletConfig, Envelope, OfferedPorts, SecretPolicy, extra, service};
use mesolet_pod::{PodBundle, PodUid};
use mesolet_proto::v1::TaskId;
use mesolet_runtime::RuntimeKind;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use self::files::{Files, ReadResult};
use crate::machine::AgentResources;
use crate::tasks::Task;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Recovered {
    pub(crate) node: NodeState,
    pub(crate) tasks: BTreeMap<TaskId, Task>,
    /// One for each task that has not ended.
    pub(crate) pods: BTreeMap<TaskId, SavedPod>,
    /// The tasks whose files are damaged.
    pub(crate) unrecoverable: Vec<TaskId>,
}

type StoredPod = SavedPod<Box<RawValue>>;

/// Stores nothing if it has no directory, as when another process has locked the node's.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint(Option<Files>);

impl Checkpoint {
    /// The files of an unrecoverable task stay until that task ends, so that a later child finds the task too.
    pub(crate) fn open(root: &Path) -> io::Result<(Self, Recovered)> {
        let (files, mut recovered) = (Self::files(root), Recovered::default());
        let names = files.list("tasks")?.into_iter().chain(files.list("pods")?);
        for id in BTreeSet::from_iter(names).into_iter().map(TaskId::new) {
            let (Some(task_file), Some(pod)) = (file_name("tasks", &id), file_name("pods", &id)) else { continue };
            match files.read::<Task>(&task_file)? {
                ReadResult::Intact(task) if task.pod().is_some() => match read_pod(&files, &pod)? {
                    Some(pod) => {
                        recovered.pods.insert(id.clone(), pod);
                        recovered.tasks.insert(id, task);
                    }
                    None => recovered.unrecoverable.push(id),
                },
                ReadResult::Damaged => recovered.unrecoverable.push(id),
                ended => {
                    files.remove(&pod)?;
                    recovered.tasks.extend(ended.intact().map(|task| (id, task)));
                }
            }
        }
        // If the node's file is damaged, the agent sends its description again, and every pod has a copy of the
        // settings.
        let newest = recovered.pods.values().map(|pod| &pod.envelope.settings).max_by_key(|it| it.generation);
        let rebuilt = NodeState { settings: newest.cloned(), ..NodeState::default() };
        recovered.node = files.read("node")?.intact().unwrap_or(rebuilt);
        Ok((Self(Some(files)), recovered))
    }

    /// Records which runtime has the pods. With no `--runtime`, a later process that found Docker down would otherwise
    /// try containerd.
    pub(crate) fn save_runtime(root: &Path, kind: RuntimeKind) -> io::Result<()> {
        Self::files(root).write("runtime", &kind)
    }

    pub(crate) fn runtime(root: &Path) -> Option<RuntimeKind> {
        Self::files(root).read("runtime").ok()?.intact()
    }

    pub(crate) fn save_identity(root: &Path, identity: &SavedIdentity) -> io::Result<()> {
        Self::files(root).write("identity", identity)
    }

    pub(crate) fn identity(root: &Path) -> Option<SavedIdentity> {
        Self::files(root).read("identity").ok()?.intact()
    }

    pub(crate) fn save_upgrade(&self, upgrade: &PendingUpgrade) -> io::Result<()> {
        self.save(Some("change".to_owned()), Some(upgrade))
    }

    pub(crate) fn pending_upgrade(root: &Path) -> io::Result<PendingUpgrade> {
        Self::files(root).read("change")?.intact().ok_or_else(|| io::Error::other("its checkpoint is damaged"))
    }

    /// Only root can enter the directory, and it is removed when the executor exits.
    pub(crate) fn directory(root: &Path) -> PathBuf {
        root.join("executor")
    }

    fn files(root: &Path) -> Files {
        Files(Self::directory(root))
    }

    pub(crate) fn save_node(&self, state: &NodeState) -> io::Result<()> {
        self.save(Some("node".to_owned()), Some(state))
    }

    /// `None` removes the file.
    pub(crate) fn save_task(&self, id: &TaskId, task: Option<&Task>) -> io::Result<()> {
        self.save(file_name("tasks", id), task)
    }

    /// `None` removes the file.
    pub(crate) fn save_pod(&self, id: &TaskId, pod: Option<&SavedPod>) -> io::Result<()> {
        let store = |SavedPod { envelope, revision, ports, volumes, probed }: SavedPod| {
            let envelope = serde_json::from_slice(&envelope.encode(SecretPolicy::Send).map_err(io::Error::other)?)?;
            io::Result::Ok(StoredPod { revision, ports, volumes, probed, envelope })
        };
        self.save(file_name("pods", id), pod.cloned().map(store).transpose()?.as_ref())
    }

    /// The API server's pods whose task has ended here, and that the kubelet still has.
    pub(crate) fn finished(&self) -> BTreeSet<PodUid> {
        let names = self.0.iter().filter_map(|files| files.list("finished").ok()).flatten();
        names.filter_map(|name| PodUid::new(name).ok()).collect()
    }

    pub(crate) fn save_finished(&self, uid: &PodUid, kept: bool) -> io::Result<()> {
        self.save(Some(format!("finished/{uid}")), kept.then_some(&true))
    }

    fn save<T: Serialize>(&self, name: Option<String>, content: Option<&T>) -> io::Result<()> {
        let (Some(files), Some(name)) = (&self.0, name) else { return Ok(()) };
        content.map_or_else(|| files.remove(&name), |content| files.write(&name, content))
    }
}

/// `None` for an ID that is not mesolet's, which is not trusted as a file name. Such a task never runs.
fn file_name(folder: &str, id: &TaskId) -> Option<String> {
    (id.as_str().parse::<mesolet_contract::TaskId>().is_ok() || extra::is_task(id) || service::is_task(id))
        .then(|| format!("{folder}/{id}"))
}

fn read_pod(files: &Files, name: &str) -> io::Result<Option<SavedPod>> {
    Ok(files.read(name)?.intact().and_then(|StoredPod { revision, ports, volumes, probed, envelope }| {
        Some(SavedPod { envelope: Envelope::decode(envelope.get().as_bytes()).ok()?, revision, ports, volumes, probed })
    }))
}

/// The node, as the agent's `SUBSCRIBED` event describes it. It is checkpointed, so that a restarted child need not
/// wait for the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    pub(crate) node_name: String,
    pub(crate) hostname: String,
    #[serde(rename = "cadvisor")]
    pub(crate) resources: AgentResources,
    /// Whether the agent's `ports` resource includes 10250. `None` in a checkpoint of mesolet 0.2.0 or earlier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) declares_kubelet_port: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    #[serde(rename = "placement")]
    pub(crate) node_info: Option<NodeInfo>,
    pub(crate) settings: Option<EncodedKubeletConfig>,
    /// Since boot.
    pub(crate) disconnected_since: Option<Duration>,
}

/// A task's pod, as it is checkpointed. In the file, `E` is the envelope's own versioned JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedPod<E = Envelope> {
    pub(crate) revision: u64,
    pub(crate) ports: OfferedPorts,
    /// The names of its task's persistent volumes.
    pub(crate) volumes: Vec<String>,
    /// The containers that have passed their probes. Empty for an API server's pod, whose status holds that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) probed: Vec<ContainerStatus>,
    pub(crate) envelope: E,
}

impl SavedPod {
    /// The pod as the kubelet gets it: with its ports from the offer, and the results of its probes.
    pub(crate) fn for_kubelet(&self) -> PodBundle {
        let bundle = self.ports.apply(&self.envelope.bundle);
        if self.probed.is_empty() {
            return bundle;
        }
        let status = Some(PodStatus { container_statuses: Some(self.probed.clone()), ..PodStatus::default() });
        let pod = Pod { status, ..Pod::clone(bundle.pod()) };
        PodBundle::new(bundle.uid().clone(), pod, (**bundle.referenced_objects()).clone())
    }
}

/// The node's private key, and the certificates for it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedIdentity {
    pub(crate) key: String,
    pub(crate) grant: Option<IssuedCertificates>,
    /// Seconds since the epoch.
    pub(crate) renew_at: u64,
}

/// The upgrade that a child exits for. The supervisor starts the next child from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PendingUpgrade {
    /// Whether a new program is in the sandbox. If not, only the flags or the settings change.
    pub(crate) fetched: bool,
    pub(crate) args: Vec<String>,
    #[serde(rename = "patience_seconds")]
    pub(crate) timeout_seconds: u64,
    pub(crate) settings: EncodedKubeletConfig,
    /// The settings to roll back to. They carry the new generation, so that no later task applies the failed settings
    /// again.
    pub(crate) former_settings: EncodedKubeletConfig,
}
