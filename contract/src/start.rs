//! The start task, which has no pod. Mesos starts an executor only for a task, so this one gives a node its kubelet. It
//! finishes once the kubelet runs, and the executor stays.

use mesolet_proto::v1::TaskId;
use serde::{Deserialize, Serialize};

use crate::{EncodedKubeletConfig, Error, task_id, versioned};

pub const TASK_NAME: &str = "mesolet-start";

pub fn task_id(random: u64) -> TaskId {
    task_id::podless(TASK_NAME, random)
}

pub fn is_task(id: &TaskId) -> bool {
    task_id::is_podless(TASK_NAME, id)
}

/// The task's `TaskInfo.data`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Data {
    pub settings: EncodedKubeletConfig,
}

impl Data {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        versioned::decode("the task's data", bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let stored = br#"{"version":1,"settings":{"generation":3,"flags":{"max-pods":"9"}}}"#;
        assert_eq!(Data::decode(stored).unwrap().encode(), stored);
    }

    #[test]
    fn a_pod_in_a_namespace_of_the_same_name_is_no_start_task() {
        assert!(is_task(&task_id(7)) && !is_task(&"mesolet-start.web.u.00000001.v1".into()));
    }
}
