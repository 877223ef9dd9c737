//! Extra tasks, which only hold resources for the pod of another task. No call changes a running task, so a pod grows
//! by getting one.
//!
//! Only the executor knows what all of a pod's tasks hold. So it asks for each extra task, and ends each one when the
//! pod no longer needs it. The scheduler has nothing to store, and nothing to recover.

use mesolet_pod::{Mebibytes, Millicpus};
use mesolet_proto::resources::{CPUS, Resources};
use mesolet_proto::v1::{self, AgentId, ExecutorInfo, TaskInfo};
use serde::{Deserialize, Serialize};

use crate::{Error, TaskId, annotations, versioned};

pub const TASK_NAME: &str = "mesolet-extra";

/// A framework message from the executor. It is repeated for as long as the executor wants the task.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrowthRequest {
    /// The pod's own task.
    #[serde(rename = "grow")]
    pub parent: TaskId,
    /// The size of the extra task. If both are zero, an earlier request is withdrawn.
    pub cpus: Millicpus,
    pub mem: Mebibytes,
}

impl GrowthRequest {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        versioned::decode("the executor's message", bytes)
    }
}

/// The ID is `mesolet-extra-MILLICPUS-NONCE-v1`, so that reconciliation tells a new scheduler how many cpus the executor
/// holds.
pub fn task_info(
    parent: &TaskId,
    nonce: u64,
    agent_id: AgentId,
    executor: ExecutorInfo,
    resources: Resources,
) -> TaskInfo {
    TaskInfo {
        name: TASK_NAME.to_owned(),
        task_id: v1::TaskId::new(format!("{TASK_NAME}-{}-{nonce:016x}-v1", resources.scalar(CPUS).milli())),
        agent_id,
        resources: resources.into(),
        executor: Some(executor),
        labels: Some([(annotations::TASK_ID, parent.to_string().as_str())].into_iter().collect()),
        ..TaskInfo::default()
    }
}

/// `None` for the ID of any other task.
pub fn cpus_of(id: &v1::TaskId) -> Option<Millicpus> {
    let (cpus, nonce) = id.as_str().strip_prefix(TASK_NAME)?.strip_prefix('-')?.strip_suffix("-v1")?.split_once('-')?;
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    cpus.parse().ok().filter(|_| is_number(cpus) && is_number(nonce)).map(Millicpus)
}

pub fn is_task(id: &v1::TaskId) -> bool {
    cpus_of(id).is_some()
}

/// The ID of the pod's own task.
pub fn parent_of(task: &TaskInfo) -> Option<v1::TaskId> {
    task.labels.as_ref()?.get(annotations::TASK_ID).map(v1::TaskId::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARENT: &str = "shop.web.u-1.0000beef.v1";

    #[test]
    fn version_1_of_the_request_reads_and_is_what_is_written() {
        let stored = format!(r#"{{"version":1,"grow":"{PARENT}","cpus":250,"mem":64}}"#);
        let request = GrowthRequest { parent: PARENT.parse().unwrap(), cpus: Millicpus(250), mem: Mebibytes(64) };
        assert_eq!(GrowthRequest::decode(stored.as_bytes()).unwrap(), request);
        assert_eq!(request.encode(), stored.as_bytes());
    }

    #[test]
    fn a_task_names_its_cpus_and_its_parent() {
        let resources = "cpus:0.25;mem:64".parse().unwrap();
        let task = task_info(&PARENT.parse().unwrap(), 7, "a".into(), ExecutorInfo::default(), resources);
        assert_eq!(task.task_id.as_str(), "mesolet-extra-250-0000000000000007-v1");
        assert_eq!((cpus_of(&task.task_id), parent_of(&task)), (Some(Millicpus(250)), Some(PARENT.into())));
    }

    #[test]
    fn no_other_id_is_an_extra_tasks() {
        for id in [PARENT, "mesolet-extra-1-0.web.u.0000beef.v1", "mesolet-extra-1-../x-v1", "mesolet-extra--0-v1"] {
            assert!(!is_task(&id.into()), "{id}");
        }
    }
}
