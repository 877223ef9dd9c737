//! What an agent writes down, so that after a restart it is the same agent with the same executors.

use std::path::{Path, PathBuf};

use mesolet_proto::v1::{AgentInfo, Resource};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::core::{Agent, Changed, Phase};
use super::process::boot_id;
use crate::Error;
use crate::store::{Outlives, Store};

#[derive(Deserialize, Serialize)]
struct AgentRecord {
    info: AgentInfo,
    resources: Vec<Resource>,
    boot: String,
}

pub(super) struct Records {
    dir: PathBuf,
    store: Store,
}

impl Records {
    pub(super) fn open(agent_dir: &Path) -> Result<Self, Error> {
        let dir = agent_dir.join("meta");
        Ok(Self { store: Store::open(dir.clone())?, dir })
    }

    pub(super) fn restore(&self, agent: &mut Agent) -> Result<(), Error> {
        let Some(record) = self.store.load::<AgentRecord>("agent")? else { return Ok(()) };
        let (then, now) = (&record.info, &agent.info);
        let changes = [
            (then.resources != now.resources, "resources"),
            (then.attributes != now.attributes, "attributes"),
            ((&then.hostname, then.port) != (&now.hostname, now.port), "hostname or port"),
        ];
        if let Some((_, what)) = changes.into_iter().find(|(changed, _)| *changed && then.id.is_some()) {
            return Err(Error::Reconfigured { what, dir: self.dir.clone() });
        }
        if then.resources == now.resources {
            agent.resources = record.resources;
        }
        agent.info.id = record.info.id;
        let rebooted = record.boot != boot_id();
        if rebooted {
            agent.changed.insert(Changed::Agent);
        }
        agent.recover(self.load_all("executor-", rebooted)?, self.load_all("task-", rebooted)?);
        Ok(())
    }

    fn load_all<T: DeserializeOwned>(&self, prefix: &str, rebooted: bool) -> Result<Vec<T>, Error> {
        let mut records = Vec::new();
        for name in self.store.names(prefix)? {
            match self.store.load(&name) {
                // These are not synced, so a loss of power may cut one short. What it described ended then too.
                Err(error @ Error::Damaged { .. }) if rebooted => {
                    tracing::warn!("dropping a record from before the machine's restart: {error}");
                    self.store.forget(&name)?;
                }
                other => records.extend(other?),
            }
        }
        Ok(records)
    }

    pub(super) fn write(&self, agent: &Agent, changed: &Changed) -> Result<(), Error> {
        match changed {
            Changed::Agent => {
                let id = agent.info.id.clone().filter(|_| agent.phase != Phase::Leaving);
                let info = AgentInfo { id, ..agent.info.clone() };
                let record = AgentRecord { info, resources: agent.resources.clone(), boot: boot_id() };
                self.store.save("agent", &record, Outlives::Machine)
            }
            // Also without checkpointing: the next agent has to find the executor to kill it.
            Changed::Executor(key, container) => {
                let executor = agent.executors.get(key).filter(|executor| executor.container == *container);
                self.replace(&format!("executor-{container}"), executor)
            }
            Changed::Task(key, record) => {
                let tracked = agent.tasks.get(key).filter(|tracked| tracked.record == *record && tracked.checkpoint);
                self.replace(&format!("task-{record}"), tracked)
            }
        }
    }

    fn replace(&self, name: &str, record: Option<&impl Serialize>) -> Result<(), Error> {
        match record {
            Some(record) => self.store.save(name, record, Outlives::Process),
            None => self.store.forget(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_agents_record_opens_whole_with_its_volume() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../../integration/fixtures/df55a1e/cluster/agent/meta/agent.json"),
        );
        let records = Records::open(dir.path()).unwrap();
        std::fs::write(records.dir.join("agent.json"), stored).unwrap();
        let record: AgentRecord = records.store.load("agent").unwrap().unwrap();
        assert!(record.resources.iter().any(|resource| resource.disk.is_some()));
        assert_eq!(serde_json::to_value(record).unwrap(), stored.parse::<serde_json::Value>().unwrap()["record"]);
    }
}
