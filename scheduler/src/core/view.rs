//! The core's state, for people and programs to read. It holds no pod spec, which may hold secrets.

use std::net::IpAddr;

use mesolet_contract::{Summary, TaskId};
use mesolet_pod::{PodExt, PodName, PodUid};
use serde::Serialize;

use super::Core;
use crate::place::Explanation;

#[derive(Debug, Serialize)]
pub(crate) struct View {
    pub(crate) framework: Option<String>,
    pub(crate) subscribed: bool,
    pub(crate) pods: Vec<PodView>,
    pub(crate) tasks: Vec<TaskView>,
}

#[derive(Debug, Serialize)]
pub(crate) struct PodView {
    #[serde(flatten)]
    pub(crate) name: PodName,
    pub(crate) uid: Option<PodUid>,
    pub(crate) state: PodState,
    pub(crate) task: Option<TaskId>,
    pub(crate) pending: Option<Explanation>,
    /// How its last run ended.
    pub(crate) ended: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum PodState {
    Pending,
    Launched,
    /// Between two runs.
    Resting,
    Succeeded,
    Failed,
}

#[derive(Debug, Serialize)]
pub(crate) struct TaskView {
    pub(crate) id: TaskId,
    pub(crate) state: &'static str,
    agent: String,
    node: String,
    executor: String,
    killing: bool,
    /// A change to its pod has yet to be acknowledged.
    updating: bool,
    healthy: Option<bool>,
    ip: Option<IpAddr>,
    message: Option<String>,
    /// Absent after the scheduler's restart, until the pod's status next changes.
    summary: Option<Summary>,
}

impl Core {
    pub(crate) fn view(&self) -> View {
        let pods = self.pods.iter().map(|(uid, pod)| {
            let task = self.task_of.get(uid).cloned();
            PodView {
                name: pod.bundle.pod().full_name(),
                uid: Some(uid.clone()),
                state: if task.is_some() { PodState::Launched } else { PodState::Pending },
                pending: pod.explanation.clone().filter(|_| task.is_none()),
                task,
                ended: None,
            }
        });
        let tasks = self.tasks.iter().map(|(id, task)| {
            let progress = task.progress.as_ref();
            TaskView {
                id: id.clone(),
                state: task.state.as_str_name(),
                agent: task.launch.agent.to_string(),
                node: self.agents.get(&task.launch.agent).map(|agent| agent.node.name.clone()).unwrap_or_default(),
                executor: task.launch.executor.to_string(),
                killing: task.kill.is_some(),
                updating: task.update.is_some(),
                healthy: progress.and_then(|it| it.healthy),
                ip: progress.and_then(|it| it.ip),
                message: progress.map(|it| it.message.clone()).filter(|message| !message.is_empty()),
                summary: progress.and_then(|it| it.summary.clone()),
            }
        });
        let framework = self.framework.as_ref().map(ToString::to_string);
        View { framework, subscribed: self.connected, pods: pods.collect(), tasks: tasks.collect() }
    }
}
