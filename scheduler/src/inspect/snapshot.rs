//! Copies of the scheduler's state. They share pod specs with it, since the loop waits while they are taken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::TaskId;
use mesolet_placement::Explanation;
use mesolet_pod::{NamespacedName, PodExt, PodUid};
use mesolet_proto::resources::{Resources, Scalar};
use mesolet_proto::v1::TaskState;

use super::activity::{Activity, ActivitySeries};
use super::history::{History, PodHistory};
use crate::cluster::{Cluster, NodeController, PodController};
use crate::core::{AgentOverview, PodState, TaskSize, TaskView, is_out_of_contact};
use crate::manifests::ManifestController;

/// What a query may read.
pub(crate) struct LoopState<'a> {
    pub(super) controller: &'a ManifestController,
    pub(super) cluster: Option<&'a Cluster>,
    pub(super) api_pods: Option<&'a PodController>,
    pub(super) nodes: Option<&'a NodeController>,
    pub(super) history: &'a History,
    pub(super) activity: &'a Activity,
}

pub struct ClusterSnapshot {
    pub framework_id: Option<String>,
    pub subscribed: bool,
    pub activity: ActivitySeries,
    pub agents: Vec<AgentSnapshot>,
    pub pods: Vec<PodSnapshot>,
}

pub struct AgentSnapshot {
    pub id: String,
    pub node: String,
    /// Whether the master lists the agent, as far as the scheduler knows.
    pub listed: bool,
    pub total: Arc<Resources>,
    /// The executor's ID and its own resources.
    pub executor: Option<(String, Resources)>,
    pub executor_version: Option<String>,
    /// Of the tasks that hold LoadBalancer Services' ports.
    pub service_memory: Scalar,
    /// Why its Node is not ready.
    pub not_ready: Option<String>,
}

pub struct PodSnapshot {
    pub name: NamespacedName,
    pub uid: Option<PodUid>,
    /// The API server's object, which has a status, or else the scheduler's copy.
    pub pod: Option<Arc<Pod>>,
    pub history: Option<Arc<PodHistory>>,
    pub stage: PodStage,
}

pub enum PodStage {
    /// The pod has no task. The explanation is absent until it has been tried on some offers.
    Pending(Option<Explanation>),
    Launched(Box<TaskSnapshot>),
    /// A manifest's pod has ended with this message, and will be run again.
    Restarting(String),
    /// A manifest's pod has completed.
    Succeeded,
    /// The pod has ended for good with this message, and no API server has it.
    Terminated(String),
    /// The task has ended, and the API server still has the pod. `has_executor` is whether an executor runs on `agent`.
    TaskEnded {
        task: TaskId,
        agent: String,
        has_executor: bool,
    },
}

pub struct TaskSnapshot {
    pub id: TaskId,
    pub state: TaskState,
    /// Mesos does not know whether the task still runs.
    pub unreachable: bool,
    /// The scheduler has asked for the task to be killed.
    pub killing: bool,
    pub agent: String,
    pub node: String,
    /// Empty for a task that an earlier scheduler launched.
    pub executor: String,
    /// What the task was launched with, if that is known. A resize does not change it.
    pub size: Option<TaskSize>,
}

impl ClusterSnapshot {
    pub(super) fn take(state: &LoopState) -> Self {
        let core = &state.controller.core;
        let agents = core.agent_overviews().into_iter().map(|agent| {
            let AgentOverview { id, node, listed, total, executor, executor_version, service_memory } = agent;
            let not_ready = state.nodes.and_then(|nodes| nodes.why_not_ready(&id.as_str().into())).map(str::to_owned);
            AgentSnapshot { id, node, listed, total, executor, executor_version, service_memory, not_ready }
        });
        let (activity, pods) = (state.activity.series(Timestamp::now()), state.pod_snapshots());
        let (framework_id, subscribed) = (core.framework_id(), core.is_subscribed());
        Self { framework_id, subscribed, activity, agents: agents.collect(), pods }
    }
}

impl LoopState<'_> {
    fn pod_snapshots(&self) -> Vec<PodSnapshot> {
        let view = self.controller.view();
        let mut tasks = BTreeMap::from_iter(view.tasks.into_iter().map(|task| (task.id.clone(), task)));
        let last_runs = BTreeMap::from_iter(self.history.ended().map(|(uid, ended)| (ended.pod.full_name(), uid)));
        let mut snapshots = Vec::new();
        for pod in view.pods {
            let uid = pod.uid.or_else(|| last_runs.get(&pod.name).copied().cloned());
            let stage = match (pod.task.and_then(|id| tasks.remove(&id)), pod.ended, pod.state) {
                (Some(task), ..) => PodStage::launched(task),
                (None, None, _) => PodStage::Pending(pod.pending),
                (None, Some(message), PodState::BackingOff) => PodStage::Restarting(message),
                (None, Some(_), PodState::Succeeded) => PodStage::Succeeded,
                (None, Some(message), _) => PodStage::Terminated(message),
            };
            snapshots.extend(self.pod_snapshot(Some(pod.name), uid, stage));
        }
        // The remaining tasks are stopping: the core forgets a pod as soon as it is removed.
        for (id, task) in tasks {
            snapshots.extend(self.pod_snapshot(None, Some(id.uid().clone()), PodStage::launched(task)));
        }
        let live = BTreeSet::from_iter(snapshots.iter().filter_map(|pod| pod.uid.clone()));
        let bound = self.api_pods.iter().flat_map(|pods| pods.bindings());
        for (task, agent) in bound.filter(|(task, _)| !live.contains(task.uid())) {
            let has_executor = self.controller.core.has_executor_on(agent);
            let stage = PodStage::TaskEnded { task: task.clone(), agent: agent.to_string(), has_executor };
            snapshots.extend(self.pod_snapshot(None, Some(task.uid().clone()), stage));
        }
        snapshots
    }

    /// `None` if the pod's name is not known.
    fn pod_snapshot(&self, name: Option<NamespacedName>, uid: Option<PodUid>, stage: PodStage) -> Option<PodSnapshot> {
        let history = uid.as_ref().and_then(|uid| self.history.get(uid)).cloned();
        let current = |uid| self.api_pods.and_then(|it| it.get(uid)).or_else(|| Some(self.controller.core.pod(uid)?.0));
        let pod = uid.as_ref().and_then(current).or(history.as_ref().map(|history| &history.pod)).cloned();
        let name = match (name, &pod, &stage) {
            (Some(name), ..) => name,
            (None, Some(pod), _) => pod.full_name(),
            (None, None, PodStage::Launched(task)) => task.id.name().clone(),
            (None, None, _) => return None,
        };
        Some(PodSnapshot { name, uid, pod, history, stage })
    }
}

impl PodStage {
    fn launched(task: TaskView) -> Self {
        let TaskView { id, state, killing, agent, node, executor, size, .. } = task;
        let unreachable = is_out_of_contact(state);
        Self::Launched(Box::new(TaskSnapshot { id, state, unreachable, killing, agent, node, executor, size }))
    }
}

impl PodSnapshot {
    pub(super) fn of_ended(history: &History, name: NamespacedName) -> Option<Self> {
        let (uid, ended) = history.ended().filter(|(_, ended)| ended.pod.full_name() == name).last()?;
        let (pod, history) = (Some(ended.pod.clone()), Some(ended.clone()));
        Some(Self { name, uid: Some(uid.clone()), pod, history, stage: PodStage::Terminated(String::new()) })
    }

    pub fn live_task(&self) -> Option<&TaskSnapshot> {
        if let PodStage::Launched(task) = &self.stage { Some(task) } else { None }
    }
}
