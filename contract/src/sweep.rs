//! The sweep task, which has no pod. Its executor only removes the containers and files that a dead executor left on
//! the agent. It is a task because Mesos starts an executor only for one.

use mesolet_proto::v1::TaskId;

/// For `mesolet executor`.
pub const FLAG: &str = "--sweep";
pub const TASK_NAME: &str = "mesolet-sweep";

pub fn task_id(random: u64) -> TaskId {
    TaskId::new(format!("{TASK_NAME}-{random:016x}"))
}

/// The ID of a pod's task has dots, whatever its namespace is called.
pub fn is_task(id: &TaskId) -> bool {
    id.as_str().starts_with(TASK_NAME) && !id.as_str().contains('.')
}
