//! What a restarted child needs to take its tasks back, in the node's private directory.
//!
//! `node`, `runtime`, `identity` and `change` hold what belongs to no task; `tasks/ID` a task's row of the table;
//! `pods/ID` its pod, which is large and seldom changes; `finished/UID` marks a pod that is kept for its logs. Nothing is
//! synced: a checkpoint is of use only to the incarnation that wrote it, and none outlives its machine.

mod files;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_contract::{Envelope, KubeletSettings, OfferedPorts, Secrets};
use mesolet_pod::{Bundle, PodUid};
use mesolet_proto::v1::TaskId;
use mesolet_runtime::Kind;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use self::files::{Files, Found};
use crate::agent::Placement;
use crate::cluster::SavedIdentity;
use crate::tasks::Task;
use crate::upgrade::Change;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    pub(crate) placement: Option<Placement>,
    pub(crate) settings: Option<KubeletSettings>,
    /// Since boot.
    pub(crate) disconnected_since: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SavedPod {
    pub(crate) envelope: Envelope,
    pub(crate) revision: u64,
    pub(crate) ports: OfferedPorts,
    /// The names of its task's persistent volumes.
    pub(crate) volumes: Vec<String>,
    /// Which of its containers have passed their probes, if no API server remembers that.
    pub(crate) probed: Vec<ContainerStatus>,
}

impl SavedPod {
    pub(crate) fn running(&self) -> Bundle {
        let bundle = self.ports.apply(&self.envelope.bundle);
        if self.probed.is_empty() {
            return bundle;
        }
        let status = Some(PodStatus { container_statuses: Some(self.probed.clone()), ..PodStatus::default() });
        Bundle::new(bundle.uid().clone(), Pod { status, ..Pod::clone(bundle.pod()) }, (**bundle.companions()).clone())
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Recovered {
    pub(crate) node: NodeState,
    pub(crate) tasks: BTreeMap<TaskId, Task>,
    /// One for each task that has not ended.
    pub(crate) pods: BTreeMap<TaskId, SavedPod>,
    /// Those that cannot be taken back.
    pub(crate) lost: Vec<TaskId>,
}

#[derive(Serialize, Deserialize)]
struct StoredPod {
    revision: u64,
    ports: OfferedPorts,
    volumes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    probed: Vec<ContainerStatus>,
    envelope: Box<RawValue>,
}

/// With no directory, as when another process holds the node's, it keeps nothing.
pub(crate) struct Checkpoint(Option<Files>);

impl Checkpoint {
    pub(crate) fn none() -> Self {
        Self(None)
    }

    /// Whoever has just locked the node's directory calls this, so that no incarnation reads another's.
    pub(crate) fn erase(root: &Path) -> io::Result<()> {
        mesolet_daemon::tree::remove(&Self::directory(root))
    }

    /// The files of a lost task stay as they are until it ends, so that the next child finds it too.
    pub(crate) fn open(root: &Path) -> io::Result<(Self, Recovered)> {
        let (files, mut recovered) = (Self::files(root), Recovered::default());
        let names = files.list("tasks")?.into_iter().chain(files.list("pods")?);
        for id in BTreeSet::from_iter(names).into_iter().map(TaskId::new) {
            let (Some(row), Some(pod)) = (file("tasks", &id), file("pods", &id)) else { continue };
            match files.read::<Task>(&row)? {
                Found::Whole(task) if task.claim().is_some() => match read_pod(&files, &pod)? {
                    Some(pod) => {
                        recovered.pods.insert(id.clone(), pod);
                        recovered.tasks.insert(id, task);
                    }
                    None => recovered.lost.push(id),
                },
                Found::Damaged => recovered.lost.push(id),
                ended => {
                    files.remove(&pod)?;
                    recovered.tasks.extend(ended.whole().map(|task| (id, task)));
                }
            }
        }
        // The agent says again where the node is, and every pod came with settings.
        let newest = recovered.pods.values().map(|pod| &pod.envelope.settings).max_by_key(|it| it.generation);
        let rebuilt = NodeState { settings: newest.cloned(), ..NodeState::default() };
        recovered.node = files.read("node")?.whole().unwrap_or(rebuilt);
        Ok((Self(Some(files)), recovered))
    }

    /// With no `--runtime`, a process that found Docker down would try containerd, and lose sight of the pods.
    pub(crate) fn save_runtime(root: &Path, kind: Kind) -> io::Result<()> {
        Self::files(root).write("runtime", &kind)
    }

    pub(crate) fn runtime(root: &Path) -> Option<Kind> {
        Self::files(root).read("runtime").ok()?.whole()
    }

    pub(crate) fn save_identity(root: &Path, identity: &SavedIdentity) -> io::Result<()> {
        Self::files(root).write("identity", identity)
    }

    pub(crate) fn identity(root: &Path) -> Option<SavedIdentity> {
        Self::files(root).read("identity").ok()?.whole()
    }

    pub(crate) fn save_change(&self, change: &Change) -> io::Result<()> {
        self.save(Some("change".to_owned()), Some(change))
    }

    pub(crate) fn change(root: &Path) -> io::Result<Change> {
        Self::files(root).read("change")?.whole().ok_or_else(|| io::Error::other("its checkpoint is damaged"))
    }

    /// Only root can enter it, and it ends with the executor.
    pub(crate) fn directory(root: &Path) -> PathBuf {
        root.join("executor")
    }

    fn files(root: &Path) -> Files {
        Files(Self::directory(root))
    }

    pub(crate) fn save_node(&self, state: &NodeState) -> io::Result<()> {
        self.save(Some("node".to_owned()), Some(state))
    }

    /// `None` removes it.
    pub(crate) fn save_task(&self, id: &TaskId, task: Option<&Task>) -> io::Result<()> {
        self.save(file("tasks", id), task)
    }

    /// `None` removes it.
    pub(crate) fn save_pod(&self, id: &TaskId, pod: Option<&SavedPod>) -> io::Result<()> {
        let store = |pod: &SavedPod| {
            let SavedPod { envelope, revision, ports, volumes, probed } = pod.clone();
            let envelope = serde_json::from_slice(&envelope.encode(Secrets::Send).map_err(io::Error::other)?)?;
            io::Result::Ok(StoredPod { revision, ports, volumes, probed, envelope })
        };
        self.save(file("pods", id), pod.map(store).transpose()?.as_ref())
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
        match (self.0.as_ref().zip(name), content) {
            (None, _) => Ok(()),
            (Some((files, name)), None) => files.remove(&name),
            (Some((files, name)), Some(content)) => files.write(&name, content),
        }
    }
}

/// Only mesolet's own IDs are trusted as file names. A task with any other never runs.
fn file(part: &str, id: &TaskId) -> Option<String> {
    id.as_str().parse::<mesolet_contract::TaskId>().is_ok().then(|| format!("{part}/{id}"))
}

fn read_pod(files: &Files, name: &str) -> io::Result<Option<SavedPod>> {
    let Some(StoredPod { revision, ports, volumes, probed, envelope }) = files.read(name)?.whole() else {
        return Ok(None);
    };
    let envelope = Envelope::decode(envelope.get().as_bytes()).ok();
    Ok(envelope.map(|envelope| SavedPod { envelope, revision, ports, volumes, probed }))
}
