//! Keeping an executor on every Node: starting one, following its start task, and shutting one down.

use std::time::{Duration, Instant};

use mesolet_contract::{Request, SecretPolicy, start};
use mesolet_placement::UnschedulableReason::{self, ExecutorStartingOrEnding};
use mesolet_proto::acl::Acl;
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{AgentId, ExecutorId, TaskInfo, TaskState, TaskStatus};

use crate::core::offers::{AgentOffers, CycleOffers};
use crate::core::readiness::Readiness;
use crate::core::resources::{KUBELET_PORT_FLAG, describe};
use crate::core::starts::StartTimeout;
use crate::core::tasks::is_out_of_contact;
use crate::core::{Core, Notice, Timer, sweeps};

/// How long an executor stays with no Node and no task. Every task of an earlier scheduler is known by then.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

impl Core {
    /// Gives every Node an executor, and not only those that have pods. It needs an API server.
    pub(crate) fn keep_executors(&mut self) {
        self.keeps_executors = true;
    }

    /// The agent's Node has no ready kubelet. The caller repeats this while that lasts, and whenever the agent changes.
    ///
    /// An executor is started only then, so the status of a dead kubelet is never taken for that of the next.
    pub(crate) fn request_kubelet(&mut self, now: Instant, id: &AgentId) {
        if !self.keeps_executors {
            return;
        }
        if self.needs_start(id) {
            if self.starts.request(now, id, &mut self.out) {
                self.request_offers(now);
            }
            return;
        }
        self.starts.cancel(id, &mut self.out);
        // The kubelet waits for its settings, and the task that had them may have been lost or refused.
        let executor = self.agents.get(id).and_then(|agent| agent.pod_executor()).filter(|_| !self.is_busy(id));
        if let Some(executor) = executor
            && let Ok(data) = Request::Configure(self.launch_config.settings.clone()).encode(SecretPolicy::Refuse)
        {
            self.out.message(id, &executor.id, data);
        }
    }

    fn needs_start(&self, id: &AgentId) -> bool {
        let Some(agent) = self.agents.get(id) else { return false };
        agent.node_object.is_some()
            && agent.executor.is_none()
            && agent.is_known_to_have_no_executor()
            && agent.listing.as_ref().is_some_and(|listing| listing.active)
            && agent.not_ready(&self.policy, self.master_region.as_deref()).is_none_or(|it| it.reason.is_transient())
            && !self.is_busy(id)
    }

    pub(in crate::core) fn handle_start_timer(&mut self, now: Instant, id: &AgentId) {
        let timeout = self.starts.handle_timer(now, id, &mut self.out);
        if let Some(StartTimeout::TaskOverdue(task_id)) = timeout {
            let message = Some("the kubelet did not start in time; see stderr in the executor's sandbox".to_owned());
            let (agent_id, state) = (Some(id.clone()), TaskState::TaskFailed.into());
            self.handle_start_status(now, &TaskStatus { task_id, agent_id, state, message, ..TaskStatus::default() });
        } else if !self.needs_start(id) {
            self.starts.cancel(id, &mut self.out);
        } else if timeout == Some(StartTimeout::BackoffOver) {
            self.starts.make_due(now, id, &mut self.out);
            self.request_offers(now);
        } else if timeout == Some(StartTimeout::NotOffered) {
            self.set_no_room(
                id,
                "Mesos offers none of the agent, as when other frameworks hold it or a quota is used up",
            );
            // It may have been deactivated instead.
            self.request_agent_list(now);
        }
    }

    fn set_no_room(&mut self, id: &AgentId, cause: &str) {
        let (cpus, mem) = (self.policy.executor_cpus, self.policy.executor_mem.0);
        let message =
            format!("there is no room for the executor, which takes {cpus} of CPU, {mem} MiB and a port: {cause}");
        self.change_readiness(id, |readiness| readiness.set_no_room(message));
    }

    /// Starts come after pods, since a pod's executor makes one needless.
    pub(super) fn launch_starts(&mut self, now: Instant, cycle: &mut CycleOffers) {
        for (id, offers) in cycle {
            if !self.starts.due().contains(id) {
                continue;
            }
            let blocked = self.agents.get(id).and_then(|agent| agent.blocked.clone());
            if !self.needs_start(id) {
                self.starts.cancel(id, &mut self.out);
            } else if blocked == Some(ExecutorStartingOrEnding) {
                offers.retry_soon = true;
            } else if self.starts.handle_offer(id, &mut self.out) {
                if let Some(UnschedulableReason::Other(state)) = blocked {
                    self.set_no_room(id, &format!("the agent is {state}"));
                } else if self.launch_start(now, id, offers).is_none() {
                    self.set_no_room(id, &format!("Mesos offers only {}", describe(&offers.free)));
                }
            }
        }
    }

    fn launch_start(&mut self, now: Instant, id: &AgentId, offers: &mut AgentOffers) -> Option<()> {
        let (task_id, agent) = (start::task_id(self.random()), self.agents.get(id)?);
        let request = sweeps::request(&self.policy)?;
        let mut allocation = request.allocate(agent.capacity(), &offers.free, [].iter(), &self.policy).ok()?;
        let port = self.kubelet_port.allocate(&mut allocation, agent.failed_launches)?;
        let executor = self.ensure_executor(id, Some(format!("{KUBELET_PORT_FLAG}{port}")), &allocation)?;
        self.starts.handle_launched(now, id, (task_id.clone(), offers.ids()), &mut self.out);
        self.listing_schedule.handle_executor_changed(id);
        self.out.notify(Notice::AgentChanged(id.clone()));
        let task = TaskInfo {
            name: start::TASK_NAME.to_owned(),
            task_id,
            agent_id: id.clone(),
            resources: allocation.task.into(),
            executor: Some(executor),
            data: Some(start::Data { settings: self.launch_config.settings.clone() }.encode()),
            ..TaskInfo::default()
        };
        offers.add_task(task, allocation.remainder);
        Some(())
    }

    pub(super) fn handle_start_status(&mut self, now: Instant, status: &TaskStatus) {
        let is_current = |id: &&AgentId| self.starts.task_on(id) == Some(&status.task_id);
        let has_ended = status.state().is_terminal() || is_out_of_contact(status.state());
        let Some(id) = status.agent_id.as_ref().filter(is_current).filter(|_| has_ended) else { return };
        let has_started = status.state() == TaskState::TaskFinished;
        if self.starts.handle_ended(now, id, has_started, &mut self.out) {
            self.request_offers(now);
        }
        self.out.notify(Notice::AgentChanged(id.clone()));
        if has_started {
            self.agents.handle_kubelet_started(id);
            self.change_readiness(id, Readiness::handle_started);
            // The status may be late, and its executor dead.
            if self.has_executor_on(id) {
                self.sweeps.mark_clean(id, self.agents.node_name(id), &mut self.out);
            }
            self.track_executor(now, id);
            return self.out.notify(Notice::StartEnded(self.agents.node_name(id).to_owned(), None));
        }
        // Mesos reports no exit of an executor that never started.
        self.listing_schedule.refresh(now, &mut self.out);
        let mut cause = status.message().to_owned();
        if matches!(status.state(), TaskState::TaskFailed | TaskState::TaskError) {
            self.agents.handle_failed_launch(id);
            if let Some(refusal) = self.agents.get(id).and_then(|agent| agent.previous_fetch_check_failure()) {
                cause = format!("{cause}; the last time, {refusal}");
            }
            if status.reason == Some(Reason::TaskUnauthorized.into()) {
                cause = format!("{cause}; {}", Acl::RunTasks.advice());
            }
            self.handle_failed_start(now, id, status.task_id.as_str(), &cause);
        }
        self.out.notify(Notice::StartEnded(self.agents.node_name(id).to_owned(), Some(cause)));
    }

    /// Stops the pods of this executor, if the agent still has it, and makes it exit.
    pub(crate) fn shut_down_executor(&mut self, id: &AgentId, executor: &ExecutorId) {
        let Some(is_first_call) = self.agents.mark_exiting(id, executor) else { return };
        self.out.call(call::Shutdown { executor_id: executor.clone(), agent_id: id.clone() });
        if is_first_call {
            self.out.notify(Notice::ExecutorShutDown(self.agents.node_name(id).to_owned()));
        }
    }

    /// For an agent that the master has just listed: the call may have been lost.
    pub(super) fn repeat_shutdown(&mut self, id: &AgentId) {
        if let Some(executor) = self.agents.executor(id).filter(|it| it.exiting).map(|it| it.id.clone()) {
            self.shut_down_executor(id, &executor);
        }
    }

    /// An executor that is kept has no idle timer, so the core has one for it while its agent is not a Node.
    pub(super) fn set_idle_timer(&mut self, now: Instant, id: &AgentId) {
        if self.idle_executor_without_node(id).is_some() {
            self.out.timers.set_no_later_than(Timer::IdleExecutor(id.clone()), now + IDLE_TIMEOUT);
        }
    }

    pub(in crate::core) fn handle_idle_timer(&mut self, id: &AgentId) {
        if let Some(executor) = self.idle_executor_without_node(id).filter(|_| self.out.connected) {
            self.shut_down_executor(id, &executor);
        }
    }

    fn idle_executor_without_node(&self, id: &AgentId) -> Option<ExecutorId> {
        let agent = self.agents.get(id).filter(|agent| agent.listing.is_some() && agent.node_object.is_none())?;
        agent.pod_executor().filter(|_| self.keeps_executors && !self.is_busy(id)).map(|executor| executor.id.clone())
    }

    /// `refusal` is `None` if the executor has got its certificates.
    pub(crate) fn handle_certificate_reply(&mut self, id: &AgentId, executor: &ExecutorId, refusal: Option<&str>) {
        self.notify_if_changed(id, |core| core.agents.set_certificate_refusal(id, executor, refusal));
    }
}
