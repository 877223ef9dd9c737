//! The agent's checkpoints, from which it recovers its ID, executors and tasks after a restart.

use std::path::{Path, PathBuf};

use mesolet_proto::v1::{AgentInfo, Resource};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::core::{AgentCore, AgentState, DirtyRecord};
use super::process::boot_id;
use crate::Error;
use crate::store::{Durability, RecordStore};

#[derive(Deserialize, Serialize)]
struct AgentRecord {
    info: AgentInfo,
    resources: Vec<Resource>,
    boot: String,
}

pub(super) struct Checkpoints {
    dir: PathBuf,
    store: RecordStore,
}

impl Checkpoints {
    pub(super) fn open(agent_dir: &Path) -> Result<Self, Error> {
        let dir = agent_dir.join("meta");
        Ok(Self { store: RecordStore::open(dir.clone())?, dir })
    }

    pub(super) fn restore(&self, agent: &mut AgentCore) -> Result<(), Error> {
        let Some(record) = self.store.load::<AgentRecord>("agent")? else { return Ok(()) };
        let (stored, current) = (&record.info, &agent.info);
        let changes = [
            (stored.resources != current.resources, "resources"),
            (stored.attributes != current.attributes, "attributes"),
            ((&stored.hostname, stored.port) != (&current.hostname, current.port), "hostname or port"),
        ];
        if let Some((_, what)) = changes.into_iter().find(|(changed, _)| *changed && stored.id.is_some()) {
            return Err(Error::Reconfigured { what, dir: self.dir.clone() });
        }
        if stored.resources == current.resources {
            agent.resources = record.resources;
        }
        agent.info.id = record.info.id;
        let rebooted = record.boot != boot_id();
        agent.recover(self.load_all("executor-", rebooted)?, self.load_all("task-", rebooted)?, rebooted);
        Ok(())
    }

    fn load_all<T: DeserializeOwned>(&self, prefix: &str, rebooted: bool) -> Result<Vec<T>, Error> {
        let mut records = Vec::new();
        for name in self.store.names(prefix)? {
            match self.store.load(&name) {
                // These records are not synced, so a power loss may truncate one. Its executor or task has then ended
                // too.
                Err(error @ Error::Damaged { .. }) if rebooted => {
                    tracing::warn!("dropping a record from before the machine's restart: {error}");
                    self.store.remove(&name)?;
                }
                other => records.extend(other?),
            }
        }
        Ok(records)
    }

    pub(super) fn write(&self, agent: &AgentCore, dirty: &DirtyRecord) -> Result<(), Error> {
        match dirty {
            DirtyRecord::Agent => {
                let id = agent.info.id.clone().filter(|_| agent.state != AgentState::Terminating);
                let info = AgentInfo { id, ..agent.info.clone() };
                let record = AgentRecord { info, resources: agent.resources.clone(), boot: boot_id() };
                self.store.save("agent", &record, Durability::Synced)
            }
            // Written even if the framework does not checkpoint: after a restart the agent must find the executor to
            // kill it.
            DirtyRecord::Executor(key, container) => {
                let executor = agent.executors.get(key).filter(|executor| executor.container == *container);
                self.replace(&format!("executor-{container}"), executor)
            }
            DirtyRecord::Task(key, record) => {
                let tracked = agent.tasks.get(key).filter(|tracked| tracked.record == *record && tracked.checkpoint);
                self.replace(&format!("task-{record}"), tracked)
            }
        }
    }

    fn replace(&self, name: &str, record: Option<&impl Serialize>) -> Result<(), Error> {
        match record {
            Some(record) => self.store.save(name, record, Durability::Unsynced),
            None => self.store.remove(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_agent_record_is_read_without_loss() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../../integration/fixtures/df55a1e/cluster/agent/meta/agent.json"),
        );
        let checkpoints = Checkpoints::open(dir.path()).unwrap();
        std::fs::write(checkpoints.dir.join("agent.json"), stored).unwrap();
        let record: AgentRecord = checkpoints.store.load("agent").unwrap().unwrap();
        assert!(record.resources.iter().any(|resource| resource.disk.is_some()));
        assert_eq!(serde_json::to_value(record).unwrap(), stored.parse::<serde_json::Value>().unwrap()["record"]);
    }
}
