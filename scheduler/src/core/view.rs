//! The core's state, for people and programs to read. What is serialized holds no pod spec, which may hold secrets.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{Summary, TaskId};
use mesolet_pod::{PodExt, PodName, PodUid};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::TaskState;
use serde::{Serialize, Serializer};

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
    #[serde(serialize_with = "by_name")]
    pub(crate) state: TaskState,
    pub(crate) agent: String,
    pub(crate) node: String,
    pub(crate) executor: String,
    pub(crate) killing: bool,
    /// A change to its pod has yet to be acknowledged.
    updating: bool,
    healthy: Option<bool>,
    ip: Option<IpAddr>,
    message: Option<String>,
    /// Absent after the scheduler's restart, until the pod's status next changes.
    summary: Option<Summary>,
}

pub(crate) struct AgentSighting {
    pub(crate) id: String,
    pub(crate) node: String,
    pub(crate) listed: bool,
    pub(crate) total: Arc<Resources>,
    /// Its ID, and its share of the agent.
    pub(crate) executor: Option<(String, Resources)>,
    pub(crate) executor_version: Option<String>,
}

fn by_name<S: Serializer>(state: &TaskState, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(state.as_str_name())
}

impl Core {
    pub(crate) fn framework_id(&self) -> Option<String> {
        self.framework.as_ref().map(ToString::to_string)
    }

    /// With the time at which it last began to wait.
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<(&Arc<Pod>, Instant)> {
        self.pods.get(uid).map(|pod| (pod.bundle.pod(), pod.queued))
    }

    pub(crate) fn take_offer_count(&mut self) -> u64 {
        std::mem::take(&mut self.offer_count)
    }

    pub(crate) fn agent_sightings(&self) -> Vec<AgentSighting> {
        let sightings = self.agents.iter().map(|(id, agent)| {
            let info = agent.executor.as_ref().map(|executor| executor.info.unpack());
            let program = agent.executor.as_ref().and_then(|executor| executor.track.program.as_ref());
            AgentSighting {
                id: id.to_string(),
                node: if agent.node.name.is_empty() { id.to_string() } else { agent.node.name.clone() },
                listed: agent.listing.is_some(),
                total: agent.total.clone().unwrap_or_default(),
                executor: info.map(|info| (info.executor_id.to_string(), Resources::from(info.resources))),
                executor_version: program.map(|(version, _)| version.clone()),
            }
        });
        sightings.collect()
    }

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
                state: task.state,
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
        View {
            framework: self.framework_id(),
            subscribed: self.connected,
            pods: pods.collect(),
            tasks: tasks.collect(),
        }
    }
}
