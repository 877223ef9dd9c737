//! The sweep task, which has no pod. Its executor only removes the containers and files that a dead executor left on
//! the agent. It is a task because Mesos starts an executor only for one. An executor that already runs finishes it
//! as it does a [start task](crate::start).

use mesolet_proto::v1::TaskId;

use crate::task_id;

/// The flag of `mesolet executor` that makes it sweep.
pub const FLAG: &str = "--sweep";
pub const TASK_NAME: &str = "mesolet-sweep";

pub fn task_id(random: u64) -> TaskId {
    task_id::podless(TASK_NAME, random)
}

pub fn is_task(id: &TaskId) -> bool {
    task_id::is_podless(TASK_NAME, id)
}
