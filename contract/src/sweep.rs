//! The sweep task, which has no pod. Its executor only removes the containers and files that a dead executor left on
//! the agent. It is a task because Mesos starts an executor only for one. An executor that already runs finishes it
//! as it does a [start task](crate::start).

use mesolet_proto::v1::TaskId;

/// The flag of `mesolet executor` that makes it sweep.
pub const FLAG: &str = "--sweep";
pub const TASK_NAME: &str = "mesolet-sweep";

pub fn task_id(random: u64) -> TaskId {
    TaskId::new(format!("{TASK_NAME}-{random:016x}"))
}

/// A pod's task ID may begin with the same name, as its namespace, but it always has dots.
pub fn is_task(id: &TaskId) -> bool {
    id.as_str().starts_with(TASK_NAME) && !id.as_str().contains('.')
}
