//! The scheduler's stored state: its framework ID, and the launches and completions of its manifests.
//!
//! It is a file in the state directory or, with an API server, a key of the framework's ConfigMap.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use mesolet_config::PodNetworkMode;
use mesolet_contract::TaskId;
use mesolet_daemon::{DirLock, atomic_file};
use mesolet_pod::requests::{HostPort, Protocol};
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_proto::v1::{AgentId, ExecutorId};
use serde::{Deserialize, Serialize};

use crate::core::Launch;
use crate::error::{Error, JournalError};

const FILE: &str = "journal.json";
const VERSION: u32 = 1;
/// 2025-01-01, in seconds since 1970.
const EPOCH: i64 = 1_735_689_600;
/// The generation must fit the top 24 bits of the revision in a `Request::Update`.
const MAX_MINUTES: i64 = 15_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub(crate) framework: Option<String>,
    /// Rises with each start of a scheduler, so that executors can tell newer settings and updates from older ones.
    pub(crate) generation: u64,
    pub(super) runs: Vec<StoredRun>,
    /// The nodes on which a dead executor may have left containers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) sweeps: Vec<String>,
    /// Earlier frameworks, whose Nodes this one takes over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) removed_frameworks: Vec<String>,
    /// With an API server, the last scheduler's role, for which volumes may be reserved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) role: Option<String>,
    /// With an API server, the last scheduler's, which is the next one's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pod_network: Option<PodNetworkMode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoredRun {
    #[serde(flatten)]
    pub(super) replica: Replica,
    /// The UID that the source gives the manifest.
    pub(super) manifest: PodUid,
    #[serde(flatten)]
    pub(super) state: StoredState,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Replica {
    /// The manifest's name.
    pub(super) name: NamespacedName,
    /// Set for a static pod.
    #[serde(rename = "home", default, skip_serializing_if = "Option::is_none")]
    pub(super) static_node: Option<StaticPodNode>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct StaticPodNode {
    pub(super) agent: String,
    pub(super) node: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredState {
    Launched(StoredLaunch),
    Completed(Completion),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoredLaunch {
    task: TaskId,
    agent: String,
    executor: String,
    ports: Vec<(u16, String, Option<IpAddr>)>,
    started: bool,
    pub(super) stopping: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Completion {
    pub(super) uid: PodUid,
    pub(super) succeeded: bool,
    pub(super) message: String,
    /// The source keeps a manifest's UID when an image changes, but a new image must be run again.
    pub(super) images: Vec<String>,
}

impl StoredLaunch {
    pub(super) fn new(launch: &Launch, stopping: bool) -> Self {
        let Launch { task, agent, executor, ports, started } = launch.clone();
        let ports = ports.iter().map(|port| (port.port, port.protocol.to_string(), port.host_ip)).collect();
        Self { task, agent: agent.value, executor: executor.value, ports, started, stopping }
    }

    pub(super) fn into_launch(self) -> Launch {
        let port = |(port, protocol, host_ip): (u16, String, _)| {
            let protocol = [Protocol::Udp, Protocol::Sctp].into_iter().find(|known| known.to_string() == protocol);
            HostPort { port, protocol: protocol.unwrap_or(Protocol::Tcp), host_ip, container_port: port }
        };
        let Self { task, agent, executor, ports, started, .. } = self;
        let ports = ports.into_iter().map(port).collect();
        Launch { task, agent: AgentId::new(agent), executor: ExecutorId::new(executor), ports, started }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// The directory of a scheduler's journal, locked for this process.
pub struct StateDir {
    /// The journal's file.
    pub(crate) path: PathBuf,
    _lock: DirLock,
}

impl StateDir {
    /// Creates the directory if it does not exist.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        Ok(Self { _lock: DirLock::acquire(directory)?, path: directory.join(FILE) })
    }

    pub(crate) fn load(&self) -> Result<Journal, Error> {
        Self::read(&self.path)
    }

    /// Reads without the lock, which is safe because the file is replaced atomically.
    pub(crate) fn peek(directory: &Path) -> Result<Journal, Error> {
        Self::read(&directory.join(FILE))
    }

    fn read(path: &Path) -> Result<Journal, Error> {
        let journal = match fs::read(path) {
            Ok(bytes) => Journal::decode(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Journal::default()),
            Err(error) => Err(error.into()),
        };
        journal.map_err(|cause| Error::Journal { place: path.display().to_string(), cause })
    }

    pub(crate) async fn save(&self, journal: Journal) -> Result<(), Error> {
        let path = self.path.clone();
        let write = move || atomic_file::write(&path, journal.encode().as_bytes(), 0o600);
        tokio::task::spawn_blocking(write).await.unwrap_or_else(|panic| Err(panic.into())).map_err(Error::Unrecorded)
    }
}

impl Journal {
    pub(crate) fn encode(&self) -> String {
        serde_json::to_string(&Versioned { version: VERSION, body: self }).expect("it has only strings as keys")
    }

    /// A journal that was lost or restored has too low a generation, and executors would ignore the scheduler's
    /// settings. So the generation keeps up with the minutes since [`EPOCH`].
    pub(crate) fn raise_generation_to(&mut self, now: Timestamp) {
        let minutes = ((now.as_second() - EPOCH) / 60).clamp(0, MAX_MINUTES);
        self.generation = self.generation.max(minutes.unsigned_abs());
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, JournalError> {
        let advice = "restore it from a copy. Its pods still run, and only this file names their framework";
        Self::decode_with_advice(bytes, advice)
    }

    /// `advice` ends the message for a damaged journal.
    pub(crate) fn decode_with_advice(bytes: &[u8], advice: &'static str) -> Result<Self, JournalError> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        let damaged = |cause| JournalError::Damaged { cause, advice };
        match serde_json::from_slice(bytes).map_err(damaged)? {
            VersionOnly { version: VERSION } => {
                Ok(serde_json::from_slice::<Versioned<_>>(bytes).map_err(damaged)?.body)
            }
            VersionOnly { version } => Err(JournalError::NewerVersion(version)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"framework":"f-1","generation":3,"runs":[
        {"name":{"namespace":"default","name":"dns"},"home":{"agent":"a-1","node":"one"},"manifest":"m1",
         "launched":{"task":"default.dns-one.u1.0000002a.v1","agent":"a-1","executor":"e-1",
                     "ports":[[53,"UDP","10.0.0.1"]],"started":true,"stopping":false}},
        {"name":{"namespace":"default","name":"job"},"manifest":"m2",
         "completed":{"uid":"u2","succeeded":true,"message":"","images":["busybox"]}}]}"#;

    #[tokio::test]
    async fn version_1_is_read_and_written_back_unchanged() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("journal.json"), VERSION_1).unwrap();
        let store = StateDir::open(directory.path()).unwrap();
        let journal = store.load().unwrap();
        let StoredState::Launched(launched) = journal.runs[0].state.clone() else { panic!("{journal:?}") };
        assert_eq!(launched.clone().into_launch().ports[0].protocol, Protocol::Udp);
        assert_eq!(StoredLaunch::new(&launched.clone().into_launch(), false), launched);

        store.save(journal).await.unwrap();
        let written: serde_json::Value = serde_json::from_slice(&fs::read(&store.path).unwrap()).unwrap();
        assert_eq!(written, VERSION_1.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn a_state_directory_cannot_be_opened_twice() {
        let directory = tempfile::tempdir().unwrap();
        let _first = StateDir::open(directory.path()).unwrap();
        assert!(matches!(StateDir::open(directory.path()), Err(Error::Locked(_))));
    }

    #[test]
    fn a_lost_journal_gets_a_generation_above_that_of_earlier_schedulers() {
        let start = |mut journal: Journal, time: &str| {
            journal.raise_generation_to(time.parse().unwrap());
            Journal { generation: journal.generation + 1, ..journal }
        };
        let first = start(Journal::decode(VERSION_1.as_bytes()).unwrap(), "2026-01-01T00:00:00Z");
        let second = start(first.clone(), "2020-01-01T00:00:00Z");
        let third = start(Journal::default(), "2026-01-01T00:05:00Z");
        assert!(3 < first.generation && first.generation < second.generation && second.generation < third.generation);
    }

    #[test]
    fn a_later_or_damaged_journal_is_refused_rather_than_replaced() {
        assert!(Journal::decode(br#"{"version":2,"runs":7}"#).unwrap_err().to_string().contains("newer mesolet"));
        assert!(Journal::decode(&VERSION_1.as_bytes()[..90]).unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn a_journal_written_by_an_earlier_release_is_read_without_loss() {
        let stored = include_str!("../../../integration/fixtures/df55a1e/scheduler/journal.json");
        assert_eq!(Journal::decode(stored.as_bytes()).unwrap().encode(), stored);
    }
}
