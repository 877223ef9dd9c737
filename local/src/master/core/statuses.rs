//! Tasks' statuses: updates, acknowledgements, kills and reconciliation.

use mesolet_proto::v1::master::event::{TaskAdded, TaskUpdated, Type};
use mesolet_proto::v1::scheduler::{Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, FrameworkId, FrameworkInfo, Task, TaskId, TaskState, TaskStatus, executor, master};

use super::MasterCore;
use crate::link::{ToAgent, Update};
use crate::tasks::{MAX_COMPLETED, StatusTemplate, push_bounded, record_status, state_or_lost};

impl MasterCore {
    fn task_mut(&mut self, framework: &FrameworkId, task: &TaskId) -> Option<&mut Task> {
        self.frameworks.get_mut(framework)?.tasks.get_mut(task)
    }

    pub(super) fn tasks_on(&self, agent: &AgentId) -> impl Iterator<Item = &Task> {
        self.frameworks.values().flat_map(|framework| framework.tasks.values()).filter(move |it| it.agent_id == *agent)
    }

    pub(super) fn add_task(&mut self, task: Task) {
        let task_added = Some(TaskAdded { task: task.clone() });
        self.send_to_operators(Type::TaskAdded, master::Event { task_added, ..Default::default() });
        if let Some(framework) = self.frameworks.get_mut(&task.framework_id) {
            framework.tasks.insert(task.task_id.clone(), task);
        }
    }

    pub(super) fn complete_task(&mut self, framework: &FrameworkId, task: &TaskId) {
        let Some(framework) = self.frameworks.get_mut(framework) else { return };
        framework.killed.remove(task);
        if let Some(task) = framework.tasks.remove(task) {
            push_bounded(&mut framework.completed, task, MAX_COMPLETED);
        }
    }

    /// A status that the master generates for a task that it has.
    pub(super) fn master_status(&self, task: &Task, template: &StatusTemplate) -> TaskStatus {
        let status = template.status(&task.task_id, Source::Master, self.now);
        TaskStatus { agent_id: Some(task.agent_id.clone()), executor_id: task.executor_id.clone(), ..status }
    }

    /// Like [`Self::master_status`], with the health and container status from the task's latest updates.
    pub(super) fn status_with_health(&self, task: &Task, template: &StatusTemplate) -> TaskStatus {
        TaskStatus {
            healthy: task.statuses.last().and_then(|status| status.healthy),
            container_status: task.statuses.iter().rev().find_map(|status| status.container_status.clone()),
            ..self.master_status(task, template)
        }
    }

    pub(super) fn forward_status(&mut self, framework: &FrameworkId, status: TaskStatus) {
        let update = Some(event::Update { status });
        self.send_to_scheduler(framework, event::Type::Update, Event { update, ..Default::default() });
    }

    pub(super) fn apply_status(&mut self, framework: &FrameworkId, status: &TaskStatus, latest: TaskState) {
        let Some(task) = self.task_mut(framework, &status.task_id) else { return };
        if !task.state().is_terminal() {
            task.set_state(latest);
        }
        let check_updates = [Reason::TaskCheckStatusUpdated, Reason::TaskHealthCheckStatusUpdated];
        if record_status(task, status) || check_updates.contains(&status.reason()) {
            let updated = TaskUpdated { framework_id: framework.clone(), status: status.clone(), state: task.state };
            let event = master::Event { task_updated: Some(updated), ..Default::default() };
            self.send_to_operators(Type::TaskUpdated, event);
        }
    }

    pub(super) fn handle_status_update(&mut self, agent: &AgentId, update: Update) {
        let Update { framework, status, received, latest } = update;
        let connected = self.frameworks.get(&framework).is_some_and(|framework| framework.stream.is_some());
        if let Some(task) = self.task_mut(&framework, &status.task_id).filter(|task| task.agent_id == *agent) {
            if connected {
                (task.status_update_state, task.status_update_uuid) = (Some(status.state), status.uuid.clone());
            }
            self.apply_status(&framework, &status, latest.try_into().unwrap_or(status.state()));
        }
        self.forward_status(&framework, TaskStatus { timestamp: status.timestamp.or(Some(received)), ..status });
    }

    pub(super) fn acknowledge(&mut self, framework: &FrameworkId, acknowledge: call::Acknowledge) {
        let agent = acknowledge.agent_id.clone();
        if self.agents.get(&agent).is_none_or(|agent| agent.link.is_none()) {
            return;
        }
        if let Some(task) = self.task_mut(framework, &acknowledge.task_id).filter(|task| task.agent_id == agent) {
            if task.status_update_state.is_none() {
                return;
            }
            if task.status_update_state().is_terminal() && task.status_update_uuid() == acknowledge.uuid {
                self.complete_task(framework, &acknowledge.task_id);
            }
        }
        self.send_to_agent(&agent, ToAgent::Acknowledge { framework: framework.clone(), acknowledge });
        self.finish_drain(&agent);
    }

    pub(super) fn kill(&mut self, id: &FrameworkId, call::Kill { task_id, agent_id, kill_policy }: call::Kill) {
        let Some(framework) = self.frameworks.get_mut(id) else { return };
        let Some(agent) = framework.tasks.get(&task_id).map(|task| task.agent_id.clone()) else {
            return self.reconcile(id, vec![call::reconcile::Task { task_id, agent_id }]);
        };
        if agent_id.is_none_or(|named| named == agent) {
            framework.killed.insert(task_id.clone());
            let (framework, kill) = (Box::new(framework.info.clone()), executor::event::Kill { task_id, kill_policy });
            self.send_to_agent(&agent, ToAgent::Kill { framework, kill });
        }
    }

    pub(super) fn reconcile(&mut self, id: &FrameworkId, requested: Vec<call::reconcile::Task>) {
        let Some(framework) = self.frameworks.get(id) else { return };
        let latest = |task: &Task| {
            let state = task.status_update_state.map_or(task.state(), |_| task.status_update_state());
            let template = StatusTemplate::new(state, Reason::Reconciliation, "Reconciliation: Latest task state");
            self.status_with_health(task, &template)
        };
        let answer = |requested: call::reconcile::Task| {
            let known = framework.tasks.get(&requested.task_id);
            known.map(latest).or_else(|| self.unknown_task_status(&framework.info, requested))
        };
        let statuses: Vec<_> = match requested.is_empty() {
            true => framework.tasks.values().map(latest).collect(),
            false => requested.into_iter().filter_map(answer).collect(),
        };
        statuses.into_iter().for_each(|status| self.forward_status(id, status));
    }

    /// Reconciles a task that the master does not have. There is no answer while its agent may still reregister.
    fn unknown_task_status(&self, framework: &FrameworkInfo, requested: call::reconcile::Task) -> Option<TaskStatus> {
        let agent = requested.agent_id.as_ref();
        let unreachable_time = agent.and_then(|agent| self.registry.unreachable.get(&agent.value)).copied();
        let (state, what) = match agent {
            None if self.recovered_agents().next().is_some() => return None,
            Some(agent) if self.is_recovered(agent) => return None,
            Some(agent) if self.agents.contains_key(agent) => (TaskState::TaskGone, "unknown to the agent"),
            Some(_) if unreachable_time.is_some() => (TaskState::TaskUnreachable, "unreachable"),
            Some(agent) if self.registry.gone.contains(&agent.value) => (TaskState::TaskGoneByOperator, "gone"),
            _ => (TaskState::TaskUnknown, "unknown"),
        };
        let message = format!("Reconciliation: Task is {what}");
        let template = StatusTemplate::new(state_or_lost(framework, state), Reason::Reconciliation, message);
        let status = template.status(&requested.task_id, Source::Master, self.now);
        Some(TaskStatus { agent_id: requested.agent_id, unreachable_time, ..status })
    }
}
