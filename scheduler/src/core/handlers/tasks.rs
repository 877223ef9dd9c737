//! Task statuses, messages from executors, and the tasks of earlier schedulers.

use std::time::Instant;

use mesolet_contract::extra::{self, GrowthRequest};
use mesolet_contract::{ExecutorResponse, StatusUpdate, TaskId, service, start, sweep};
use mesolet_pod::PodUid;
use mesolet_pod::admission::RejectionReason;
use mesolet_proto::acl::Acl;
use mesolet_proto::v1::scheduler::{call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, ExecutorId, TaskState, TaskStatus};

use crate::core::readiness::Readiness;
use crate::core::reconciler::PROBE_TASK;
use crate::core::sweeps::shows_executor_death;
use crate::core::tasks::{Task, TaskChange, is_out_of_contact};
use crate::core::{Core, Launch, Notice, TaskSize, Timer, service_ports};

impl Core {
    /// Recovers a task of an earlier scheduler, before the first subscription. The caller then upserts or removes its pod.
    pub(crate) fn recover_task(&mut self, launch: Launch) {
        let from_api = self.pods.get(launch.task.uid()).is_some_and(|pod| pod.from_api);
        self.add_task(Task::new(launch, from_api));
    }

    /// Recovers the task that a pod of the API server is bound to. Any other task of the pod is killed.
    pub(crate) fn recover_bound_task(&mut self, now: Instant, launch: Launch) {
        let id = launch.task.clone();
        self.tasks.kill_as_orphan(now, id.uid(), &mut self.out);
        // The bound task itself may have been found as an orphan, and be due for a kill.
        self.remove_task(now, &id);
        self.forget_pod(id.uid());
        self.add_task(Task::new(launch, true));
        self.reconciler.request(now, self.tasks.get(&id), &mut self.out);
    }

    /// The master says that the task has this size. Its pod may have been resized since its launch.
    pub(crate) fn set_task_size(&mut self, id: &TaskId, size: TaskSize) {
        self.tasks.set_size(id, size);
    }

    /// Acknowledges the terminal status of a pod's task, once the API server has the final phase or does not need it,
    /// or `mesolet run` has read the sandbox.
    pub(crate) fn acknowledge_end(&mut self, uid: &PodUid) {
        self.out.release_ack(uid);
    }

    pub(super) fn add_task(&mut self, task: Task) {
        let uid = task.launch.task.uid().clone();
        self.agents.insert(&task.launch.agent);
        self.request_readmission(&task.launch.agent);
        self.tasks.insert(task);
        self.sync_placer(&uid);
    }

    fn remove_task(&mut self, now: Instant, id: &TaskId) -> Option<Task> {
        let task = self.tasks.remove(id, &mut self.out)?;
        self.reconciler.confirm(now, id, &mut self.out);
        let agent = &task.launch.agent;
        self.sync_placer(id.uid());
        self.offers.forget_remainder(agent);
        self.growth.remove_request(id, &mut self.out);
        if !self.has_tasks_on(agent) {
            self.growth.forget_agent(agent);
            self.out.notify(Notice::AgentChanged(agent.clone()));
        }
        // Mesos lifts an offer filter when more is free, but does not know of undeclared or shared ports.
        if !task.launch.ports.is_empty() {
            if self.may_have_held_shared_port(&task) {
                self.search_for_shared_ports(now);
            }
            self.request_offers(now);
        }
        Some(task)
    }

    pub(in crate::core) fn handle_status(&mut self, now: Instant, mut status: TaskStatus) {
        if status.reason == Some(Reason::TaskUnauthorized.into()) {
            status.message = Some(status.message_without_quoted_task().to_owned());
        }
        if status.task_id.as_str() == PROBE_TASK {
            return self.handle_probe_answer(now, &status);
        } else if status.task_id.as_str() == service_ports::PROBE_TASK {
            return self.service_ports.handle_probe_answer(&status);
        }
        let id = status.task_id.as_str().parse::<TaskId>().ok();
        if sweep::is_task(&status.task_id) {
            self.handle_sweep_status(now, &status);
        } else if start::is_task(&status.task_id) {
            self.handle_start_status(now, &status);
        } else if let Some((fingerprint, _)) = service::parse_id(&status.task_id) {
            // Mesos does not know of undeclared ports, so it would not offer the agent again.
            if self.service_ports.handle_status(now, fingerprint, &status, &mut self.out) && self.pods.has_waiting() {
                self.request_offers(now);
            }
        } else if extra::is_task(&status.task_id) {
            self.growth.handle_status(&status, &mut self.out);
        } else {
            self.handle_pod_status(now, id.as_ref(), &status);
        }
        if let Some(agent) = status.agent_id.as_ref().filter(|_| status.state().is_terminal()) {
            self.shut_down_if_drained(now, agent, status.reason == Some(Reason::AgentDraining.into()));
            self.set_idle_timer(now, agent);
        }
        if let (Some(uuid), Some(agent_id)) = (status.uuid, status.agent_id) {
            self.out.acknowledge(id.as_ref(), call::Acknowledge { agent_id, task_id: status.task_id, uuid });
        }
    }

    /// `id` is `None` if the task's ID is not one that mesolet makes.
    fn handle_pod_status(&mut self, now: Instant, id: Option<&TaskId>, status: &TaskStatus) {
        if let (Some(id), Some(agent)) = (id, &status.agent_id)
            && shows_executor_death(status, self.tasks.get(id))
        {
            self.schedule_sweep(now, agent);
        }
        let (task_id, agent_id) = (status.task_id.clone(), status.agent_id.clone());
        match (id, &status.agent_id) {
            (Some(id), _) if self.tasks.get(id).is_some() => self.handle_known_task(now, id, status),
            (_, None) => {}
            _ if status.state().is_terminal() || is_out_of_contact(status.state()) => {}
            (Some(id), Some(agent)) => self.handle_unknown_task(now, id, agent, status),
            (None, Some(_)) => self.out.call(call::Kill { task_id, agent_id, kill_policy: None }),
        }
    }

    /// Adopts a live task if its pod waits for one, and otherwise kills it. Only a pod of the API server keeps its UID
    /// from one scheduler to the next with no record of its task.
    fn handle_unknown_task(&mut self, now: Instant, id: &TaskId, agent: &AgentId, status: &TaskStatus) {
        let executor = status.executor_id.clone().unwrap_or_default();
        let mut launch = Launch { task: id.clone(), agent: agent.clone(), executor, ports: Vec::new(), started: false };
        let api_pod = self.pods.get(id.uid()).filter(|pod| pod.from_api);
        if let Some(pod) = api_pod
            && let Some(request) = pod.request()
            && pod.pinned_to.as_ref().is_none_or(|pinned| pinned == agent)
            && self.tasks.id_of_pod(id.uid()).is_none()
        {
            launch.ports.clone_from(&request.host_ports);
            self.pods.dequeue(id.uid(), &mut self.out);
            self.out.notify(Notice::Adopted(launch.clone()));
            self.add_task(Task::new(launch, true));
            self.handle_known_task(now, id, status);
        } else {
            let mut orphan = Task::new(launch, api_pod.is_some());
            orphan.state = status.state();
            self.agents.insert(agent);
            self.tasks.insert_without_pod(orphan);
            self.tasks.kill(now, id, None, &mut self.out);
        }
    }

    fn handle_known_task(&mut self, now: Instant, id: &TaskId, status: &TaskStatus) {
        let Some(task) = self.tasks.get(id) else { return };
        let (agent, new_executor) =
            (task.launch.agent.clone(), (!task.joined_executor).then(|| task.launch.executor.clone()));
        match self.tasks.apply(now, id, status, &mut self.out) {
            TaskChange::None => {}
            TaskChange::Live { kubelet_started } => {
                self.reconciler.confirm(now, id, &mut self.out);
                if !is_out_of_contact(status.state()) {
                    self.out.timers.cancel(&Timer::Unreachable(id.clone()));
                } else if let Some(timeout) = self.policy.unreachable_timeout {
                    self.out.timers.set_no_later_than(Timer::Unreachable(id.clone()), now + timeout);
                }
                if status.state() == TaskState::TaskRunning {
                    self.agents.handle_task_running(&agent);
                }
                if kubelet_started {
                    self.agents.readiness_mut(&agent).into_iter().for_each(Readiness::handle_started);
                    self.sweeps.mark_clean(&agent, self.agents.node_name(&agent), &mut self.out);
                }
                if self.has_started(id) {
                    self.track_executor(now, &agent);
                }
            }
            TaskChange::LaunchFailed(last) => self.handle_failed_launch(now, id, status, last),
            TaskChange::Ended { last, refused } => {
                let reason = last.summary.as_ref().and_then(|summary| summary.reason.as_ref());
                if let Some(task) = self.tasks.get(id)
                    && reason.is_some_and(|reason| *reason == RejectionReason::NodePorts.to_string())
                {
                    self.port_conflicts.handle_rejected(now, &agent, &task.launch.ports, &last.message, &mut self.out);
                }
                if refused {
                    self.agents.handle_failed_launch(&agent);
                    new_executor
                        .iter()
                        .for_each(|executor| self.handle_failed_start(now, &agent, executor.as_str(), &last.message));
                }
                self.end_task(now, id, last);
            }
        }
    }

    /// Queues the task's pod again, if that is still wanted.
    fn handle_failed_launch(&mut self, now: Instant, id: &TaskId, status: &TaskStatus, last: StatusUpdate) {
        if self.tasks.id_of_pod(id.uid()) != Some(id) || self.pods.get(id.uid()).is_none() {
            return self.end_task(now, id, last);
        }
        let Some(task) = self.remove_task(now, id) else { return };
        let StatusUpdate { state, mut message, .. } = last;
        let from_executor = status.source == Some(Source::Executor.into());
        let executor_at_fault =
            matches!(state, TaskState::TaskFailed | TaskState::TaskError) && (from_executor || !task.joined_executor);
        if executor_at_fault {
            self.agents.handle_failed_launch(&task.launch.agent);
        }
        let executor_died = state == TaskState::TaskFailed && !from_executor;
        if executor_died && self.launch_config.output_to_sandbox {
            self.out.withhold_acks(id);
        }
        let refusal = self.agents.get(&task.launch.agent).and_then(|agent| agent.previous_fetch_check_failure());
        if executor_died && let Some(cause) = refusal {
            message = format!("{message}; the last time, {cause}");
        }
        let unauthorized = status.reason == Some(Reason::TaskUnauthorized.into());
        if unauthorized {
            message = format!("{message}; {}", Acl::RunTasks.advice());
        }
        // Any other `TASK_ERROR` is about the task, and one pod must not make a Node unready.
        if !task.joined_executor && (state == TaskState::TaskFailed || unauthorized) {
            self.handle_failed_start(now, &task.launch.agent, task.launch.executor.as_str(), &message);
        }
        self.pods.requeue_later(now, id.uid(), &message, &mut self.out);
        self.out.notify(Notice::LaunchFailed { task: id.clone(), message, executor_at_fault, executor_died });
    }

    pub(in crate::core) fn handle_unreachable_timeout(&mut self, now: Instant, id: &TaskId) {
        let message = "its agent was unreachable for longer than --unreachable-timeout";
        self.end_task(now, id, StatusUpdate::new(TaskState::TaskUnreachable, message));
    }

    /// Removes a task, and its pod too unless the task is an orphan.
    fn end_task(&mut self, now: Instant, id: &TaskId, last: StatusUpdate) {
        let is_orphan = self.tasks.id_of_pod(id.uid()) != Some(id);
        let Some(task) = self.remove_task(now, id).filter(|_| !is_orphan) else { return };
        if (self.has_api_server() && task.from_api) || self.launch_config.output_to_sandbox {
            self.out.withhold_acks(id);
        }
        self.forget_pod(id.uid());
        self.out.notify_ended(id.uid(), Some(id.clone()), last);
    }

    pub(in crate::core) fn handle_message(&mut self, now: Instant, message: event::Message) {
        let event::Message { agent_id, executor_id, data } = message;
        match ExecutorResponse::decode(&data) {
            Err(_) if let Ok(request) = GrowthRequest::decode(&data) => {
                self.handle_growth_request(now, &agent_id, request)
            }
            Err(_) => self.out.notify(Notice::Message(agent_id, executor_id, data)),
            Ok(ExecutorResponse::UpgradeStatus(answer)) => {
                // The sender is not authenticated, so the answer counts only for the executor that is known there.
                let from_known = self.agents.executor(&agent_id).is_some_and(|known| known.id == executor_id);
                if from_known && answer.generation == self.launch_config.settings.generation {
                    self.track_executor(now, &agent_id);
                    self.rollout.handle_answer(now, &agent_id, &answer, &mut self.out);
                    self.service_ports.mark_changed(&agent_id);
                }
            }
            Ok(ExecutorResponse::NotUnderstood { cause }) => {
                if let Some(agent) = self.agents.get(&agent_id) {
                    self.out.notify(Notice::NotUnderstood(agent.node.name.clone(), cause));
                }
            }
            Ok(answer) => self.tasks.handle_update_answer(&agent_id, &answer, &mut self.out),
        }
    }

    /// Sends a framework message once. Mesos may drop it.
    pub(crate) fn send_message(&mut self, agent: &AgentId, executor: &ExecutorId, data: Vec<u8>) {
        self.out.message(agent, executor, data);
    }
}
