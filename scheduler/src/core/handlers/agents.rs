//! Agents and executors that come and go, and the shutdown of idle executors.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use mesolet_placement::Node;
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::scheduler::event;
use mesolet_proto::v1::{AgentId, ExecutorId, ExecutorInfo, TaskState, TaskStatus};

use crate::core::agents::Agent;
use crate::core::{AgentList, Core, CorePhase, Notice, Timer, agent_node, fixed_settings, reconciler};

impl Core {
    pub(crate) fn request_agent_list(&mut self, now: Instant) {
        self.listing_schedule.request(now, &mut self.out);
    }

    /// `list` is `None` if the master did not answer.
    pub(crate) fn handle_agent_list(&mut self, now: Instant, list: Option<AgentList>) {
        self.listing_schedule.handle_list(now, list.as_ref(), &mut self.out);
        // The list is freed only at the end, so that the retained data does not pin its heap pages.
        if let Some(list) = &list {
            self.sync_agents(now, list);
        }
        self.explainer.request_round(now, &self.pods, &mut self.out);
    }

    fn sync_agents(&mut self, now: Instant, list: &AgentList) {
        let mut executors: BTreeMap<&AgentId, Vec<&ExecutorInfo>> = BTreeMap::new();
        for executor in list.executors.iter().filter(|it| it.executor_info.framework_id == self.framework) {
            executors.entry(&executor.agent_id).or_default().push(&executor.executor_info);
        }
        let mut listed: BTreeSet<_> = list.recovering.iter().collect();
        for agent in &list.agents {
            let Some(id) = &agent.agent_info.id else { continue };
            listed.insert(id);
            self.update_agent(now, agent);
            if !self.listing_schedule.may_miss_executor_change(id) {
                // The list may also be older than a pod's launch.
                let may_be_incomplete = list.executors_hidden || self.is_busy(id);
                let listed = executors.remove(id).unwrap_or_default();
                self.notify_if_changed(id, |core| core.sync_executor_from_list(now, id, &listed, may_be_incomplete));
            }
            self.set_idle_timer(now, id);
            self.repeat_shutdown(id);
            self.shut_down_if_drained(now, id, agent.drain_info.is_some());
        }
        let missing: Vec<_> = self.agents.iter().map(|(id, _)| id).filter(|id| !listed.contains(id)).cloned().collect();
        missing.iter().for_each(|id| self.handle_agent_removed(id));
        self.agents.free_unused_totals();
        // No event says that an agent is active again, and the framework gets no offer while it is suppressed.
        let is_inactive_node =
            |agent: &Agent| agent.node_object.is_some() && agent.listing.as_ref().is_some_and(|it| !it.active);
        if self.keeps_executors && self.agents.iter().any(|(_, agent)| is_inactive_node(agent)) {
            self.request_agent_list(now);
        }
    }

    pub(crate) fn handle_agent_added(&mut self, now: Instant, listed: &get_agents::Agent) {
        self.update_agent(now, listed);
        // It may be one that returns with an executor.
        self.listing_schedule.refresh(now, &mut self.out);
    }

    pub(in crate::core) fn update_agent(&mut self, now: Instant, listed: &get_agents::Agent) {
        let info = &listed.agent_info;
        let Some(id) = &info.id else { return };
        let was_listed = self.agents.get(id).is_some_and(|agent| agent.listing.is_some());
        self.notify_if_changed(id, |core| {
            let port = u16::try_from(info.port()).unwrap_or_default();
            core.set_agent_node(id, agent_node(&info.hostname, port, &info.attributes, info.domain.as_ref()));
            if core.agents.readiness_mut(id).is_some_and(|it| it.handle_listed(listed.last_registered_at())) {
                core.starts.reset_backoff(id);
            }
            // Retry pods with host ports: an unmanaged port cannot be allocated until the agent's total is known.
            if core.agents.set_listing(id, listed)
                && core.offers.remainder(id).is_some()
                && core.pods.waiting(..).any(|pod| pod.has_host_ports())
            {
                core.request_offers(now);
            }
        });
        if !was_listed && self.may_be_dirty(id) {
            self.schedule_sweep(now, id);
        }
    }

    pub(super) fn notify_if_changed(&mut self, id: &AgentId, change: impl FnOnce(&mut Self)) {
        let before = self.agent_description(id);
        change(self);
        if before != self.agent_description(id) {
            self.out.notify(Notice::AgentChanged(id.clone()));
        }
    }

    pub(super) fn set_agent_node(&mut self, id: &AgentId, node: Node) {
        if let Some(node) = self.agents.set_node(id, node) {
            self.placer.set_agent(id, Some(node.clone()));
            if !self.has_api_server() {
                self.out.notify(Notice::AgentAvailable(id.clone(), node));
            }
        }
    }

    /// The API server has this Node for the agent.
    pub(crate) fn set_node_object(&mut self, now: Instant, id: &AgentId, node: &Arc<Node>) {
        if let Some(agent) = self.agents.get(id) {
            if agent.node_object.as_ref() != Some(node) {
                self.request_readmission(id);
            }
            self.placer.set_node_object(&node.name, Some(node.clone()));
            self.out.timers.cancel(&Timer::IdleExecutor(id.clone()));
        }
        if self.agents.set_node_object(id, Some(node.clone()), &mut self.out) {
            self.request_offers(now);
        }
    }

    /// The agent has lost its Node, which had this name.
    pub(crate) fn remove_node_object(&mut self, id: &AgentId, name: &str) {
        self.placer.set_node_object(name, None);
        self.agents.set_node_object(id, None, &mut self.out);
        self.starts.cancel(id, &mut self.out);
    }

    /// An agent with tasks is kept until they end, since its pods may still run.
    pub(crate) fn handle_agent_removed(&mut self, id: &AgentId) {
        if self.agents.clear_listing(id) {
            let in_use = self.has_executor_on(id) || self.has_tasks_on(id);
            self.sweeps.handle_agent_unlisted(id, self.agents.node_name(id), in_use);
            self.starts.handle_agent_unlisted(id, &mut self.out);
            self.out.notify(Notice::AgentChanged(id.clone()));
        }
        if !self.has_tasks_on(id) && !self.offers.holds_offer_of(id) && self.agents.remove(id) {
            self.placer.set_agent(id, None);
            self.offers.forget_remainder(id);
            self.nominations.forget_agent(id);
            self.rollout.forget(id);
            self.sweeps.forget_agent(id);
            self.out.notify(Notice::AgentRemoved(id.clone()));
        }
    }

    /// Asks whether an agent that the master does not list is unreachable or gone, which only reconciliation can tell.
    /// Returns whether the question could be sent. The answer is a [`Notice::AgentAbsent`].
    pub(crate) fn probe_agent(&mut self, agent: &AgentId) -> bool {
        reconciler::send_probe(Some(agent.clone()), &mut self.out);
        self.out.connected
    }

    pub(super) fn handle_probe_answer(&mut self, now: Instant, status: &TaskStatus) {
        let Some(agent) = status.agent_id.clone() else { return self.out.timers.cancel(&Timer::AwaitTaskList) };
        let gone = matches!(status.state(), TaskState::TaskGoneByOperator | TaskState::TaskUnknown);
        if gone || status.state() == TaskState::TaskUnreachable {
            self.out.notify(Notice::AgentAbsent { agent, gone });
        } else if self.agent_description(&agent).is_none() {
            self.request_agent_list(now);
        }
    }

    /// Mesos reports the exit of an executor, or the loss of an agent.
    pub(in crate::core) fn handle_failure(&mut self, now: Instant, failure: event::Failure) {
        let Some(id) = failure.agent_id.filter(|id| self.agents.get(id).is_some()) else { return };
        self.offers.forget_remainder(&id);
        if let Some(executor) = failure.executor_id {
            self.handle_executor_exit(now, &id, &executor, failure.status);
        } else {
            self.reconciler.request(now, self.tasks.on_agent(&id), &mut self.out);
            self.handle_agent_removed(&id);
        }
    }

    fn handle_executor_exit(&mut self, now: Instant, id: &AgentId, executor: &ExecutorId, wait_status: Option<i32>) {
        let known = self.agents.executor(id).filter(|known| known.id == *executor);
        let (is_known, ran_pods) = (known.is_some(), known.is_some_and(|known| known.may_have_run_pods));
        self.agents.handle_exit(id, executor, wait_status, &mut self.out);
        if ran_pods && wait_status == Some(0) {
            self.sweeps.mark_clean(id, self.agents.node_name(id), &mut self.out);
        } else if ran_pods {
            self.schedule_sweep(now, id);
        }
        if is_known {
            if wait_status != Some(0) {
                self.rollout.handle_executor_died(now, id, &mut self.out);
            }
            self.listing_schedule.handle_executor_changed(id);
            self.rollout.forget(id);
            self.out.stop_awaiting_executor_exit(id);
        }
        self.out.notify(Notice::AgentChanged(id.clone()));
    }

    fn sync_executor_from_list(
        &mut self,
        now: Instant,
        id: &AgentId,
        listed: &[&ExecutorInfo],
        may_be_incomplete: bool,
    ) {
        let Some(unblocked) = self.agents.replace_executor(id, listed, may_be_incomplete) else { return };
        self.rollout.forget(id);
        if unblocked {
            self.request_offers(now);
        }
        if self.has_executor_on(id) {
            self.listing_schedule.reset_backoff();
            self.rollout.handle_executor_found(now);
            self.track_executor(now, id);
        }
    }

    pub(super) fn track_executor(&mut self, now: Instant, id: &AgentId) {
        let executor = self.agents.get(id).and_then(|agent| agent.pod_executor());
        if let Some(executor) =
            executor.filter(|_| self.launch_config.rollout.is_some() && !self.rollout.is_tracking(id))
        {
            let (info, wanted) = (executor.info.unpack(), &self.launch_config.executor);
            let outdated = fixed_settings::outdated(&info, wanted, &self.policy, self.kubelet_port);
            self.rollout.track(now, id, (&executor.id, self.agents.node_name(id)), outdated, &mut self.out);
        }
    }

    /// Whether a task, with a pod or without, is on the agent, or on its way.
    pub(super) fn is_busy(&self, id: &AgentId) -> bool {
        self.has_tasks_on(id) || self.sweeps.task_on(id).is_some() || self.starts.task_on(id).is_some()
    }

    pub(in crate::core) fn shut_down_idle_executors(&mut self, now: Instant) {
        self.agents.shut_down_executors(now, |id| self.tasks.count_on_agent(id) == 0, &mut self.out);
        let is_empty = self.pods.iter().next().is_none() && self.tasks.iter().next().is_none();
        if is_empty && self.agents.iter().all(|(_, agent)| agent.executor.is_none()) {
            self.phase = CorePhase::ShutDown;
            self.out.notify(Notice::ShutDown);
        }
    }

    /// Also lists the executors, since Mesos reports an exit only once, and not at all for an executor that never started.
    pub(in crate::core) fn repeat_shutdowns(&mut self, now: Instant) {
        self.agents.forget_shutdowns_sent();
        self.request_agent_list(now);
    }
}
