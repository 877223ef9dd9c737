//! What a restarted child needs to take its tasks back, in the node's private directory.
//!
//! `node`, `runtime` and `identity` hold what belongs to no task; `tasks/ID` a task's row of the table; `pods/ID` its pod, which is large and
//! seldom changes. Nothing is synced: a checkpoint is of use only to the incarnation that wrote it, and none outlives
//! its machine.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_contract::{Envelope, KubeletSettings, OfferedPorts, Secrets};
use mesolet_daemon::atomic_file;
use mesolet_pod::Bundle;
use mesolet_proto::v1::TaskId;
use mesolet_runtime::Kind;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::agent::Placement;
use crate::cluster::SavedIdentity;
use crate::tasks::Task;

const VERSION: u32 = 1;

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
}

impl SavedPod {
    pub(crate) fn running(&self) -> Bundle {
        self.ports.apply(&self.envelope.bundle)
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Recovered {
    pub(crate) node: NodeState,
    pub(crate) tasks: BTreeMap<TaskId, Task>,
    /// One for each task that has not ended.
    pub(crate) pods: BTreeMap<TaskId, SavedPod>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    content: T,
}

#[derive(Serialize, Deserialize)]
struct StoredPod {
    revision: u64,
    ports: OfferedPorts,
    volumes: Vec<String>,
    envelope: Box<RawValue>,
}

/// With no directory, as when another process holds the node's, it keeps nothing.
pub(crate) struct Checkpoint(Option<PathBuf>);

impl Checkpoint {
    pub(crate) fn none() -> Self {
        Self(None)
    }

    /// Whoever has just locked the node's directory calls this, so that no incarnation reads another's.
    pub(crate) fn erase(root: &Path) -> io::Result<()> {
        unless_absent(fs::remove_dir_all(Self::directory(root))).map(drop)
    }

    pub(crate) fn open(root: &Path) -> io::Result<(Self, Recovered)> {
        let directory = Self::directory(root);
        for part in ["tasks", "pods"] {
            DirBuilder::new().recursive(true).mode(0o700).create(directory.join(part))?;
        }
        let node = read(&directory.join("node"))?.unwrap_or_default();
        let mut recovered = Recovered { node, ..Recovered::default() };
        for entry in fs::read_dir(directory.join("tasks"))? {
            let id = TaskId::new(entry?.file_name().to_string_lossy());
            let Some(path) = file(&directory, "tasks", &id) else { continue };
            let Some(task) = read::<Task>(&path)? else { continue };
            if task.claim().is_some() {
                recovered.pods.insert(id.clone(), read_pod(&directory.join("pods").join(id.as_str()))?);
            }
            recovered.tasks.insert(id, task);
        }
        for entry in fs::read_dir(directory.join("pods"))? {
            let entry = entry?;
            if !recovered.pods.contains_key(&TaskId::new(entry.file_name().to_string_lossy())) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok((Self(Some(directory)), recovered))
    }

    /// With no `--runtime`, a process that found Docker down would try containerd, and lose sight of the pods.
    pub(crate) fn save_runtime(root: &Path, kind: Kind) -> io::Result<()> {
        write(Some(Self::directory(root).join("runtime")), Some(&kind))
    }

    pub(crate) fn runtime(root: &Path) -> Option<Kind> {
        read(&Self::directory(root).join("runtime")).ok()?
    }

    pub(crate) fn save_identity(root: &Path, identity: &SavedIdentity) -> io::Result<()> {
        write(Some(Self::directory(root).join("identity")), Some(identity))
    }

    pub(crate) fn identity(root: &Path) -> Option<SavedIdentity> {
        read(&Self::directory(root).join("identity")).ok()?
    }

    /// Only root can enter it, and it ends with the executor.
    pub(crate) fn directory(root: &Path) -> PathBuf {
        root.join("executor")
    }

    pub(crate) fn save_node(&self, state: &NodeState) -> io::Result<()> {
        write(self.0.as_ref().map(|directory| directory.join("node")), Some(state))
    }

    /// `None` removes it.
    pub(crate) fn save_task(&self, id: &TaskId, task: Option<&Task>) -> io::Result<()> {
        write(self.0.as_ref().and_then(|directory| file(directory, "tasks", id)), task)
    }

    /// `None` removes it.
    pub(crate) fn save_pod(&self, id: &TaskId, pod: Option<&SavedPod>) -> io::Result<()> {
        let store = |SavedPod { envelope, revision, ports, volumes }: &SavedPod| {
            let envelope = serde_json::from_slice(&envelope.encode(Secrets::Send).map_err(io::Error::other)?)?;
            io::Result::Ok(StoredPod { revision: *revision, ports: ports.clone(), volumes: volumes.clone(), envelope })
        };
        write(self.0.as_ref().and_then(|directory| file(directory, "pods", id)), pod.map(store).transpose()?.as_ref())
    }
}

/// Only mesolet's own IDs are trusted as file names. A task with any other never runs.
fn file(directory: &Path, part: &str, id: &TaskId) -> Option<PathBuf> {
    id.as_str().parse::<mesolet_contract::TaskId>().is_ok().then(|| directory.join(part).join(id.as_str()))
}

fn write<T: Serialize>(path: Option<PathBuf>, content: Option<&T>) -> io::Result<()> {
    match (path, content) {
        (None, _) => Ok(()),
        (Some(path), None) => unless_absent(fs::remove_file(path)).map(drop),
        (Some(path), Some(content)) => {
            atomic_file::write_unsynced(&path, &serde_json::to_vec(&Stored { version: VERSION, content })?, 0o600)
        }
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = unless_absent(fs::read(path))? else { return Ok(None) };
    // The parser's message could quote a Secret.
    match serde_json::from_slice::<Stored<&RawValue>>(&bytes).map_err(|_| unusable(path, "is damaged"))? {
        Stored { version: VERSION, content } => {
            serde_json::from_str(content.get()).map_err(|_| unusable(path, "is damaged"))
        }
        Stored { version, .. } => Err(unusable(path, &format!("has version {version}, which needs a newer mesolet"))),
    }
}

fn read_pod(path: &Path) -> io::Result<SavedPod> {
    let StoredPod { revision, ports, volumes, envelope } = read(path)?.ok_or_else(|| unusable(path, "is missing"))?;
    let envelope = Envelope::decode(envelope.get().as_bytes()).map_err(|_| unusable(path, "is damaged"))?;
    Ok(SavedPod { envelope, revision, ports, volumes })
}

fn unusable(path: &Path, why: &str) -> io::Error {
    io::Error::other(format!("{} {why}", path.display()))
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const ID: &str = "default.web.u.00000001.v1";
    const VERSION_1: [(&str, &str); 4] = [
        ("runtime", r#"{"version":1,"content":"cri"}"#),
        (
            "node",
            concat!(
                r#"{"version":1,"content":{"placement":{"node_name":"n","hostname":"N","cadvisor":{"agent":{"cpus":1500,"memory":9},"#,
                r#""executor":{"cpus":100,"memory":1}}},"settings":{"generation":2,"flags":{"max-pods":"9"}},"#,
                r#""disconnected_since":{"secs":7,"nanos":0}}}"#,
            ),
        ),
        (
            "tasks/default.web.u.00000001.v1",
            concat!(
                r#"{"version":1,"content":{"life":{"started":[{"uid":"u","resources":{"cpus":100,"memory":1},"#,
                r#""grace":{"secs":30,"nanos":0},"from_api":false,"bind_by":null},{"deadline":{"secs":90,"nanos":0},"reason":"why","killed":true}]},"#,
                r#""arrived":true,"unacknowledged":[{"state":"TASK_KILLING","#,
                r#""task_id":{"value":"default.web.u.00000001.v1"},"uuid":"AQI="}],"has_run":true}}"#,
            ),
        ),
        (
            "pods/default.web.u.00000001.v1",
            concat!(
                r#"{"version":1,"content":{"revision":4,"ports":{"web":31000},"volumes":["pvc-1"],"#,
                r#""envelope":{"version":1,"bundle":{"uid":"u","pod":"#,
                r#"{"apiVersion":"v1","kind":"Pod","metadata":{"name":"web","uid":"u"}}},"#,
                r#""settings":{"generation":0,"flags":{}},"output_to_sandbox":true,"bound_by_api":false}}}"#,
            ),
        ),
    ];

    fn stored() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        Checkpoint::open(root.path()).unwrap();
        VERSION_1.iter().for_each(|(name, text)| fs::write(root.path().join("executor").join(name), text).unwrap());
        root
    }

    #[test]
    fn version_1_reads_and_is_what_is_written_for_root_alone() {
        let (old, new) = (stored(), tempfile::tempdir().unwrap());
        fs::write(old.path().join("executor/tasks/.draft.tmp"), "{").unwrap();
        let (_, Recovered { node, tasks, pods }) = Checkpoint::open(old.path()).unwrap();
        let (checkpoint, _) = Checkpoint::open(new.path()).unwrap();
        checkpoint.save_node(&node).unwrap();
        Checkpoint::save_runtime(new.path(), Checkpoint::runtime(old.path()).unwrap()).unwrap();
        checkpoint.save_task(&ID.into(), tasks.get(&ID.into())).unwrap();
        checkpoint.save_pod(&ID.into(), pods.get(&ID.into())).unwrap();
        for (name, text) in VERSION_1 {
            let path = new.path().join("executor").join(name);
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
    }

    #[test]
    fn a_torn_or_newer_file_is_named() {
        for (name, text) in &VERSION_1[1..] {
            for (spoilt, cause) in [(&text[..40], "is damaged"), (&text.replacen('1', "2", 1), "has version 2")] {
                let root = stored();
                fs::write(root.path().join("executor").join(name), spoilt).unwrap();
                let error = Checkpoint::open(root.path()).err().unwrap().to_string();
                assert!(error.contains(&format!("{name} {cause}")), "{error}");
            }
        }
    }

    #[test]
    fn a_pod_with_no_task_is_removed() {
        let root = stored();
        Checkpoint::open(root.path()).unwrap().0.save_task(&ID.into(), None).unwrap();
        assert!(Checkpoint::open(root.path()).unwrap().1.pods.is_empty());
        assert!(!root.path().join("executor/pods").join(ID).exists());
    }
}
