//! The task that holds the ports of a LoadBalancer Service on one agent. It is running for as long as the node forwards
//! them, and fails if the node then finds one of them in use. While the node cannot begin to, the task stays in
//! `TASK_STARTING`, with the cause as its message.

use std::fmt;
use std::net::IpAddr;

use mesolet_pod::NamespacedName;
use mesolet_pod::requests::Protocol;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::{AgentId, ExecutorInfo, TaskId, TaskInfo};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, versioned};

pub const TASK_NAME: &str = "mesolet-service";
/// The task's label that names its Service, as `NAMESPACE/NAME`.
const SERVICE_LABEL: &str = "k8s.mesosphere.io/service";

/// The task's `TaskInfo.data`. The node reads all else of the Service from the API server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServicePorts {
    pub service: NamespacedName,
    pub uid: String,
    pub address: IpAddr,
    /// Sorted.
    pub ports: Vec<Port>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    pub number: u16,
    pub protocol: Protocol,
}

/// What a task's ID says of its data. Reconciliation gives a new scheduler only the ID, and the ports may not fit there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint {
    pub service: u64,
    pub ports: u64,
}

impl ServicePorts {
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        versioned::decode("the task's data", bytes)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let hash = |text: &str| Sha256::digest(text)[..8].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte));
        let ports: String = self.ports.iter().map(|port| format!(" {port}")).collect();
        Fingerprint { service: hash(&self.uid), ports: hash(&format!("{}{ports}", self.address)) }
    }

    /// The ID is `mesolet-service-SERVICE-PORTS-NONCE-v1`, with the two halves of the fingerprint.
    pub fn task_info(&self, nonce: u64, agent_id: AgentId, executor: ExecutorInfo, resources: Resources) -> TaskInfo {
        let Fingerprint { service, ports } = self.fingerprint();
        TaskInfo {
            name: TASK_NAME.to_owned(),
            task_id: TaskId::new(format!("{TASK_NAME}-{service:016x}-{ports:016x}-{nonce:016x}-v1")),
            agent_id,
            resources: resources.into(),
            executor: Some(executor),
            labels: Some([(SERVICE_LABEL, self.service.to_string().as_str())].into_iter().collect()),
            data: Some(versioned::encode(self)),
            ..TaskInfo::default()
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

/// The fingerprint and the nonce. `None` for the ID of any other task.
pub fn parse_id(id: &TaskId) -> Option<(Fingerprint, u64)> {
    let mut parts = id.as_str().strip_prefix(TASK_NAME)?.strip_prefix('-')?.strip_suffix("-v1")?.splitn(3, '-');
    let mut next = || u64::from_str_radix(parts.next()?, 16).ok();
    Some((Fingerprint { service: next()?, ports: next()? }, next()?))
}

pub fn is_task(id: &TaskId) -> bool {
    parse_id(id).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_keeps_its_task_id() {
        let stored = concat!(
            r#"{"version":1,"service":{"namespace":"shop","name":"web"},"uid":"u","address":"10.0.0.2","#,
            r#""ports":[{"number":80,"protocol":"TCP"}]}"#
        );
        let ports = ServicePorts::decode(stored.as_bytes()).unwrap();
        let task = ports.task_info(7, "a".into(), ExecutorInfo::default(), Resources::default());
        assert_eq!(task.data(), stored.as_bytes());
        assert_eq!(task.task_id.as_str(), "mesolet-service-0bfe935e70c321c7-431df36d5414a1ea-0000000000000007-v1");
        assert_eq!(parse_id(&task.task_id), Some((ports.fingerprint(), 7)));
    }

    #[test]
    fn no_other_id_is_a_service_tasks() {
        for id in ["mesolet-service-1-2-3.web.u.0000beef.v1", "mesolet-service-1-2-../x-v1", "mesolet-service-1-2-v1"] {
            assert!(!is_task(&id.into()), "{id}");
        }
    }
}
