//! The file in a pod's directory that holds the planner's checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::{PodExt, PodUid};
use serde::{Deserialize, Serialize};

use crate::plan::{Checkpoint, Recovered};
use crate::resize::PodResources;
use crate::{LocalNode, logs};

const VERSION: u32 = 1;

/// Later versions only add fields, so every version is accepted.
#[derive(Serialize, Deserialize)]
struct StoredCheckpoint<C> {
    version: u32,
    /// A checkpoint of another incarnation is ignored: that pod has ended, and this is a new one with the same UID.
    incarnation: String,
    pod: C,
}

pub(super) struct CheckpointFile {
    path: PathBuf,
    incarnation: String,
    /// Whether a write waits until the data is on the disk.
    sync: bool,
    saved: Option<Checkpoint>,
}

impl CheckpointFile {
    pub(super) fn new(node: &LocalNode, uid: &PodUid, sync: bool) -> Self {
        let path = node.pod_dir(uid).join("checkpoint.json");
        Self { path, incarnation: node.incarnation.clone(), sync, saved: None }
    }

    fn read(&self) -> io::Result<Option<StoredCheckpoint<Checkpoint>>> {
        ignore_not_found(fs::read(&self.path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)))
    }

    pub(super) fn recover(&self, node: &LocalNode, uid: &PodUid, pod: &Pod) -> Recovered {
        let path = self.path.display();
        match self.read() {
            Ok(Some(stored)) if stored.incarnation == self.incarnation => return Recovered::Checkpoint(stored.pod),
            Ok(Some(_)) => return Recovered::Logs(BTreeMap::new()),
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot read {path}, so the pod's logs must tell what has run: {error}"),
        }
        let containers = fs::read_dir(logs::pod_dir(node, &pod.full_name(), uid)).into_iter().flatten().flatten();
        let newest = |dir: fs::DirEntry| Some((dir.file_name().into_string().ok()?, newest_log(&dir.path())?));
        Recovered::Logs(containers.filter_map(newest).collect())
    }

    /// Does nothing if the file already holds this checkpoint.
    pub(super) async fn save(&mut self, checkpoint: Option<Checkpoint>) -> io::Result<()> {
        let Some(checkpoint) = checkpoint.filter(|new| Some(new) != self.saved.as_ref()) else { return Ok(()) };
        let stored = StoredCheckpoint { version: VERSION, incarnation: self.incarnation.clone(), pod: &checkpoint };
        let (path, bytes) = (self.path.clone(), serde_json::to_vec(&stored)?);
        let write = if self.sync { atomic_file::write } else { atomic_file::write_unsynced };
        tokio::task::spawn_blocking(move || write(&path, &bytes, 0o600)).await??;
        self.saved = Some(checkpoint);
        Ok(())
    }
}

/// What an earlier kubelet process allocated to the pod, if its checkpoint says.
pub(crate) fn allocated_resources(node: &LocalNode, uid: &PodUid) -> Option<PodResources> {
    let stored = CheckpointFile::new(node, uid, false).read().ok()??;
    stored.pod.allocated_resources().filter(|_| stored.incarnation == node.incarnation)
}

/// The attempt number of the newest log in a container's log directory, and when that log was last written.
fn newest_log(dir: &Path) -> Option<(u32, Timestamp)> {
    let logs = fs::read_dir(dir).ok()?.flatten().filter_map(|file| {
        let attempt = file.file_name().to_str()?.split_once(".log")?.0.parse::<u32>().ok()?;
        Some((attempt, Timestamp::try_from(file.metadata().ok()?.modified().ok()?).ok()?))
    });
    logs.max()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::Fixture;

    fn version_1(incarnation: &str) -> Value {
        let time = "2026-01-02T03:04:05Z";
        let run = |state: Value| {
            json!({"id": "c", "attempt": 1, "sandbox": "s", "created": time, "specImage": "i", "image": "i",
                   "imageId": "sha", "backoffSeconds": 10, "state": state, "replace": false, "postStartDue": false})
        };
        let exit = json!({"code": 1, "reason": "Error", "message": "m", "started": time, "finished": time});
        let containers = json!({
            "a": [run(json!("starting")), run(json!({"exited": exit}))],
            "b": [run(json!({"running": {"started": time}}))],
            "c": [run(json!("created"))],
        });
        let failure = json!({"reason": "Evicted", "message": "m", "disruption": true});
        let ending = json!({"deadline": time, "atOnce": false, "failure": failure});
        let pod = json!({"started": time, "nextSandboxAttempt": 1, "ips": ["10.0.0.2"], "containers": containers,
                         "ending": ending});
        json!({"version": 1, "incarnation": incarnation, "pod": pod})
    }

    /// Recovers a pod that has this text as its checkpoint, and logs of the attempts 9 and 10.
    fn recover(text: &str) -> (Fixture, CheckpointFile, Recovered) {
        let fixture = Fixture::new("metadata: {name: p}\nspec: {containers: [{name: a, image: i}]}", &[]);
        let (node, uid, pod) = (&fixture.node, fixture.bundle.uid(), fixture.bundle.pod());
        let file = CheckpointFile::new(node, uid, true);
        let [nine, ten] = [9, 10].map(|attempt| logs::path(node, &pod.full_name(), uid, "a", attempt));
        for path in [&file.path, &nine, &ten] {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let recovered = file.recover(node, uid, pod);
        (fixture, file, recovered)
    }

    #[tokio::test]
    async fn version_1_round_trips() {
        let (_fixture, mut file, recovered) = recover(&version_1("standalone").to_string());
        let Recovered::Checkpoint(checkpoint) = recovered else { panic!("{recovered:?}") };
        fs::remove_file(&file.path).unwrap();
        file.save(Some(checkpoint)).await.unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&fs::read(&file.path).unwrap()).unwrap(), version_1("standalone"));
    }

    #[test]
    fn logs_stand_in_for_a_damaged_checkpoint() {
        assert!(matches!(recover("{\"vers").2, Recovered::Logs(logs) if logs["a"].0 == 10));
    }

    #[test]
    fn nothing_is_recovered_from_another_incarnation() {
        assert!(matches!(recover(&version_1("other").to_string()).2, Recovered::Logs(logs) if logs.is_empty()));
    }
}
