//! The agent's checkpoints, from which it recovers its ID, executors and tasks after a restart.

use mesolet_proto::v1::{AgentInfo, DrainConfig, Resource};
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
    #[serde(skip_serializing_if = "Option::is_none")]
    draining: Option<DrainConfig>,
}

pub(super) fn restore(store: &RecordStore, agent: &mut AgentCore) -> Result<(), Error> {
    let Some(record) = store.load::<AgentRecord>("agent")? else { return Ok(()) };
    let (stored, current) = (&record.info, &agent.info);
    let changes = [
        (stored.resources != current.resources, "resources"),
        (stored.attributes != current.attributes, "attributes"),
        (stored.domain != current.domain, "region or zone"),
        ((&stored.hostname, stored.port) != (&current.hostname, current.port), "hostname or port"),
    ];
    if let Some((_, what)) = changes.into_iter().find(|(changed, _)| *changed && stored.id.is_some()) {
        return Err(Error::Reconfigured { what, dir: store.dir.clone() });
    }
    if stored.resources == current.resources {
        agent.resources = record.resources;
    }
    agent.draining = record.draining.filter(|_| record.info.id.is_some());
    agent.info.id = record.info.id;
    let rebooted = record.boot != boot_id();
    agent.recover(load_all(store, "executor-", rebooted)?, load_all(store, "task-", rebooted)?, rebooted);
    Ok(())
}

fn load_all<T: DeserializeOwned>(store: &RecordStore, prefix: &str, rebooted: bool) -> Result<Vec<T>, Error> {
    let mut records = Vec::new();
    for name in store.names(prefix)? {
        match store.load(&name) {
            // These records are not synced, so a power loss may truncate one. Its executor or task has then ended too.
            Err(error @ Error::Damaged { .. }) if rebooted => {
                tracing::warn!("dropping a record from before the machine's restart: {error}");
                store.remove(&name)?;
            }
            other => records.extend(other?),
        }
    }
    Ok(records)
}

pub(super) fn write(store: &RecordStore, agent: &AgentCore, dirty: &DirtyRecord) -> Result<(), Error> {
    match dirty {
        DirtyRecord::Agent => {
            let id = agent.info.id.clone().filter(|_| agent.state != AgentState::Terminating);
            let info = AgentInfo { id, ..agent.info.clone() };
            let record =
                AgentRecord { info, resources: agent.resources.clone(), boot: boot_id(), draining: agent.draining };
            store.save("agent", &record, Durability::Synced)
        }
        // Written even if the framework does not checkpoint: a restarted agent must find the executor to kill it.
        DirtyRecord::Executor(key, container) => {
            let executor = agent.executors.get(key).filter(|executor| executor.container == *container);
            replace(store, &format!("executor-{container}"), executor)
        }
        DirtyRecord::Task(key, record) => {
            let tracked = agent.tasks.get(key).filter(|tracked| tracked.record == *record && tracked.checkpoint);
            replace(store, &format!("task-{record}"), tracked)
        }
    }
}

fn replace(store: &RecordStore, name: &str, record: Option<&impl Serialize>) -> Result<(), Error> {
    match record {
        Some(record) => store.save(name, record, Durability::Unsynced),
        None => store.remove(name),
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
        let store = RecordStore::open(dir.path().join("meta")).unwrap();
        std::fs::write(store.dir.join("agent.json"), stored).unwrap();
        let record: AgentRecord = store.load("agent").unwrap().unwrap();
        assert!(record.resources.iter().any(|resource| resource.disk.is_some()));
        assert_eq!(serde_json::to_value(record).unwrap(), stored.parse::<serde_json::Value>().unwrap()["record"]);
    }
}
