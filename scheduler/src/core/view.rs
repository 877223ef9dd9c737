//! The core's state, for others to read. Nothing that is serialized holds a pod's spec, which may hold secrets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{StatusSummary, TaskId};
use mesolet_placement::{Explanation, Node};
use mesolet_pod::{Mebibytes, Millicpus, NamespacedName, PodExt, PodUid};
use mesolet_proto::resources::{CPUS, DISK, MEM, Resources, Scalar};
use mesolet_proto::v1::{AgentId, ExecutorId, FrameworkId, TaskState};
use serde::{Serialize, Serializer};

use super::{Core, NotReady, RolloutState, TaskSize, fixed_settings};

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
    pub(crate) name: NamespacedName,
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
    /// Waiting to be restarted.
    #[serde(rename = "resting")]
    BackingOff,
    Succeeded,
    Failed,
}

#[derive(Debug, Serialize)]
pub(crate) struct TaskView {
    pub(crate) id: TaskId,
    #[serde(serialize_with = "serialize_state")]
    pub(crate) state: TaskState,
    pub(crate) agent: String,
    pub(crate) node: String,
    pub(crate) executor: String,
    pub(crate) killing: bool,
    #[serde(skip)]
    pub(crate) size: Option<TaskSize>,
    /// A change to its pod has yet to be acknowledged.
    updating: bool,
    healthy: Option<bool>,
    ip: Option<IpAddr>,
    message: Option<String>,
    /// Absent after the scheduler's restart, until the pod's status next changes.
    summary: Option<StatusSummary>,
}

/// An agent's resources and executor, for `mesolet status` and the dashboard.
pub(crate) struct AgentOverview {
    pub(crate) id: String,
    pub(crate) node: String,
    pub(crate) listed: bool,
    pub(crate) total: Arc<Resources>,
    /// The executor's ID and resources.
    pub(crate) executor: Option<(String, Resources)>,
    pub(crate) executor_version: Option<String>,
    pub(crate) service_memory: Scalar,
}

fn serialize_state<S: Serializer>(state: &TaskState, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(state.as_str_name())
}

#[derive(Debug, Default)]
pub(crate) struct Counts {
    pub(crate) subscribed: bool,
    pub(crate) agents: usize,
    pub(crate) executors: usize,
    pub(crate) pending: usize,
    pub(crate) held_offers: usize,
    pub(crate) tasks: BTreeMap<&'static str, usize>,
}

/// Resources are in the form of an agent's `--resources`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AgentView {
    id: String,
    node: String,
    total: Option<String>,
    /// Unused offers are declined at once, so this is usually the only sign of what was offered.
    left_of_last_offer: Option<String>,
    executor: Option<String>,
    /// This and the hash are what the executor reports.
    executor_version: Option<String>,
    executor_sha256: Option<String>,
    rollout: Option<RolloutState>,
    rollout_detail: Option<String>,
    tasks: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct OfferView {
    id: String,
    agent: String,
    resources: String,
}

/// An agent that the master lists, with what its Node needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AgentDescription {
    pub(crate) node: Arc<Node>,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) capacity: (Millicpus, Mebibytes),
    pub(crate) allocatable: (Millicpus, Mebibytes),
    pub(crate) disk: Mebibytes,
    pub(crate) active: bool,
    /// It is known to run no executor.
    pub(crate) idle: bool,
    pub(crate) executor: Option<ExecutorId>,
    /// Why its Node is not ready, unless a kubelet has reported. With `None`, a Node that has no executor is ready.
    pub(crate) not_ready: Option<NotReady>,
}

/// An executor as Mesos describes it, against which the executor's own claims are checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ExecutorIdentity {
    pub(crate) node: String,
    pub(crate) hostname: String,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) agent_port: u16,
    pub(crate) framework: FrameworkId,
    pub(crate) executor: ExecutorId,
    /// The port that it was given. It may listen on 10250 instead.
    pub(crate) kubelet_port: u16,
}

impl Core {
    pub(crate) fn is_subscribed(&self) -> bool {
        self.out.connected
    }

    pub(crate) fn framework_id(&self) -> Option<String> {
        self.framework.as_ref().map(ToString::to_string)
    }

    /// A pod, with the time at which it was last queued.
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<(&Arc<Pod>, Instant)> {
        self.pods.get(uid).map(|pod| (pod.bundle.pod(), pod.queued_at))
    }

    pub(crate) fn has_started(&self, id: &TaskId) -> bool {
        self.tasks.get(id).is_some_and(|task| task.launch.started)
    }

    pub(crate) fn has_tasks_on(&self, id: &AgentId) -> bool {
        self.tasks.count_on_agent(id) > 0
    }

    pub(crate) fn has_executor_on(&self, id: &AgentId) -> bool {
        self.agents.executor(id).is_some()
    }

    /// How many offers have come since the last call.
    pub(crate) fn take_offer_count(&mut self) -> u64 {
        self.offers.take_received_count()
    }

    /// Whether a sweep of the agent is scheduled or in progress.
    pub(crate) fn is_sweeping(&self, id: &AgentId) -> bool {
        self.sweeps.is_scheduled(id)
    }

    /// Whether the containers of a dead executor may still run on the agent. That also holds while the agent is away, and
    /// after the last attempt to sweep it has failed.
    pub(crate) fn needs_sweep(&self, id: &AgentId, node: &str) -> bool {
        self.sweeps.is_dirty(id, node)
    }

    /// The nodes that need a sweep, for the caller to store.
    pub(crate) fn dirty_nodes(&self) -> Vec<String> {
        self.sweeps.dirty_nodes.clone().into()
    }

    pub(crate) fn take_dirty_nodes_changed(&mut self) -> bool {
        self.sweeps.take_dirty_nodes_changed()
    }

    pub(crate) fn agent_description(&self, id: &AgentId) -> Option<AgentDescription> {
        let agent = self.agents.get(id)?;
        let (listing, total) = (agent.listing.as_ref()?, agent.total.as_ref()?);
        let (cpus, mem) = (total.scalar(CPUS).milli(), total.scalar(MEM).whole());
        let (executor_cpus, executor_mem) = (self.policy.executor_cpus.0, self.policy.executor_mem.0);
        let usable_cpus = agent.max_cpus().map_or(cpus, |max| max.milli());
        Some(AgentDescription {
            node: agent.node.clone(),
            ip: listing.ip,
            capacity: (Millicpus(cpus), Mebibytes(mem)),
            allocatable: (
                Millicpus(usable_cpus.saturating_sub(executor_cpus)),
                Mebibytes(mem.saturating_sub(executor_mem)),
            ),
            disk: Mebibytes(total.scalar(DISK).whole()),
            active: listing.active,
            idle: agent.is_known_to_have_no_executor() && !self.has_tasks_on(id),
            executor: agent.pod_executor().map(|executor| executor.id.clone()),
            not_ready: match self.keeps_executors {
                true => Some(agent.why_no_kubelet(&self.policy, self.master_region.as_deref())),
                false => agent.not_ready(&self.policy, self.master_region.as_deref()),
            },
        })
    }

    /// The executor on an agent that has a Node.
    pub(crate) fn executor_identity(&self, id: &AgentId) -> Option<ExecutorIdentity> {
        let agent = self.agents.get(id).filter(|agent| agent.node_object.is_some())?;
        let (listing, executor) = (agent.listing.as_ref()?, agent.executor.as_ref()?);
        Some(ExecutorIdentity {
            node: agent.node.name.clone(),
            hostname: listing.hostname.clone(),
            ip: listing.ip,
            agent_port: listing.port,
            framework: self.framework.clone()?,
            executor: executor.id.clone(),
            kubelet_port: fixed_settings::kubelet_port(&executor.info.unpack())?,
        })
    }

    pub(crate) fn counts(&self) -> Counts {
        let mut tasks = BTreeMap::new();
        self.tasks.iter().for_each(|task| *tasks.entry(task.state.as_str_name()).or_default() += 1);
        Counts {
            subscribed: self.out.connected,
            agents: self.agents.len(),
            executors: self.agents.iter().filter(|(_, agent)| agent.executor.is_some()).count(),
            pending: self.pods.iter().filter(|pod| self.tasks.id_of_pod(pod.bundle.uid()).is_none()).count(),
            held_offers: self.offers.held().count(),
            tasks,
        }
    }

    /// The agent's executor, if the rollout goes on and can do nothing more for it but to have it replaced.
    pub(crate) fn executor_needing_restart(&self, id: &AgentId) -> Option<&ExecutorId> {
        self.agents.executor(id).map(|it| &it.id).filter(|_| self.rollout.awaits_restart(id, &self.launch_config))
    }

    /// Whether the agent is known to run no executor, or one that has all of this scheduler's settings.
    pub(crate) fn has_current_settings(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| agent.is_known_to_have_no_executor())
            || self.rollout.state(id, &self.launch_config).0 == RolloutState::Current
    }

    pub(crate) fn rollout_counts(&self) -> BTreeMap<RolloutState, usize> {
        let mut counts = BTreeMap::new();
        for (id, _) in self.agents.iter().filter(|(_, agent)| agent.pod_executor().is_some()) {
            *counts.entry(self.rollout.state(id, &self.launch_config).0).or_default() += 1;
        }
        counts
    }

    pub(crate) fn agent_views(&self) -> Vec<AgentView> {
        let views = self.agents.iter().map(|(id, agent)| {
            let (executor_version, executor_sha256) = self.rollout.program(id).cloned().unzip();
            let (rollout, rollout_detail) =
                agent.pod_executor().map(|_| self.rollout.state(id, &self.launch_config)).unzip();
            AgentView {
                id: id.to_string(),
                node: agent.node.name.clone(),
                total: agent.total.as_ref().map(ToString::to_string),
                left_of_last_offer: self.offers.remainder(id).map(|(free, _)| free.to_string()),
                executor: agent.executor.as_ref().map(|executor| executor.id.to_string()),
                executor_version,
                executor_sha256,
                rollout,
                rollout_detail: rollout_detail.flatten(),
                tasks: self.tasks.count_on_agent(id),
            }
        });
        views.collect()
    }

    pub(crate) fn agent_overviews(&self) -> Vec<AgentOverview> {
        let overviews = self.agents.iter().map(|(id, agent)| AgentOverview {
            id: id.to_string(),
            node: if agent.node.name.is_empty() { id.to_string() } else { agent.node.name.clone() },
            listed: agent.listing.is_some(),
            total: agent.total.clone().unwrap_or_default(),
            executor: agent.executor.as_ref().map(|it| (it.id.to_string(), it.info.unpack().resources.into())),
            executor_version: self.rollout.program(id).map(|(version, _)| version.clone()),
            service_memory: self.service_ports.memory_on(id),
        });
        overviews.collect()
    }

    pub(crate) fn offer_views(&self) -> Vec<OfferView> {
        let views = self.offers.held().map(|(agent, offer)| OfferView {
            id: offer.id.to_string(),
            agent: agent.to_string(),
            resources: offer.resources.to_string(),
        });
        views.collect()
    }

    pub(crate) fn view(&self) -> View {
        let pods = self.pods.iter().map(|pod| {
            let task = self.tasks.id_of_pod(pod.bundle.uid()).cloned();
            PodView {
                name: pod.bundle.pod().full_name(),
                uid: Some(pod.bundle.uid().clone()),
                state: if task.is_some() { PodState::Launched } else { PodState::Pending },
                pending: pod.explanation.clone().filter(|_| task.is_none()),
                task,
                ended: None,
            }
        });
        let tasks = self.tasks.iter().map(|task| {
            let status = task.executor_status.as_ref();
            TaskView {
                id: task.launch.task.clone(),
                state: task.state,
                agent: task.launch.agent.to_string(),
                node: self.agents.node_name(&task.launch.agent).to_owned(),
                executor: task.launch.executor.to_string(),
                killing: task.kill.is_some(),
                size: task.size,
                updating: task.update.is_some(),
                healthy: status.and_then(|it| it.healthy),
                ip: status.and_then(|it| it.ip),
                message: status.map(|it| it.message.clone()).filter(|message| !message.is_empty()),
                summary: status.and_then(|it| it.summary.clone()),
            }
        });
        let (framework, subscribed) = (self.framework_id(), self.out.connected);
        View { framework, subscribed, pods: pods.collect(), tasks: tasks.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::PodState::{BackingOff, Failed, Launched, Pending, Succeeded};

    #[test]
    fn the_api_keeps_its_names_for_pod_states() {
        let served = serde_json::json!([Pending, Launched, BackingOff, Succeeded, Failed]);
        assert_eq!(served, serde_json::json!(["pending", "launched", "resting", "succeeded", "failed"]));
    }
}
