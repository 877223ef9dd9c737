//! Tasks as the master knows them: updates, acknowledgements, kills and reconciliation.

use mesolet_proto::v1::scheduler::{Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, FrameworkId, FrameworkInfo, Task, TaskId, TaskState, TaskStatus, executor, master};

use super::Master;
use crate::link::{ToAgent, Update};
use crate::tasks::{Verdict, archive, or_lost, record};

impl Master {
    fn task_mut(&mut self, framework: &FrameworkId, task: &TaskId) -> Option<&mut Task> {
        self.frameworks.get_mut(framework)?.tasks.get_mut(task)
    }

    pub(super) fn tasks_on(&self, agent: &AgentId) -> impl Iterator<Item = &Task> {
        self.frameworks.values().flat_map(|framework| framework.tasks.values()).filter(move |it| it.agent_id == *agent)
    }

    pub(super) fn add_task(&mut self, task: Task) {
        self.tell_operators(master::event::Type::TaskAdded, |_| master::Event {
            task_added: Some(master::event::TaskAdded { task: task.clone() }),
            ..Default::default()
        });
        if let Some(framework) = self.frameworks.get_mut(&task.framework_id) {
            framework.tasks.insert(task.task_id.clone(), task);
        }
    }

    pub(super) fn complete(&mut self, framework: &FrameworkId, task: &TaskId) {
        if let Some(framework) = self.frameworks.get_mut(framework) {
            framework.killed.remove(task);
            framework.tasks.remove(task).into_iter().for_each(|task| archive(&mut framework.completed, task));
        }
    }

    /// Adds where the task runs to a status in the master's own name.
    pub(super) fn status_of(&self, task: &Task, status: TaskStatus) -> TaskStatus {
        TaskStatus { agent_id: Some(task.agent_id.clone()), executor_id: task.executor_id.clone(), ..status }
    }

    /// As [`Self::status_of`], with the little that Mesos repeats from the task's own statuses.
    pub(super) fn restate(&self, task: &Task, verdict: &Verdict) -> TaskStatus {
        TaskStatus {
            healthy: task.statuses.last().and_then(|status| status.healthy),
            container_status: task.statuses.iter().rev().find_map(|status| status.container_status.clone()),
            ..self.status_of(task, verdict.status(&task.task_id, Source::Master, self.now))
        }
    }

    pub(super) fn forward(&mut self, framework: &FrameworkId, status: TaskStatus) {
        let update = Some(event::Update { status });
        self.tell_scheduler(framework, event::Type::Update, Event { update, ..Default::default() });
    }

    pub(super) fn apply_status(&mut self, framework: &FrameworkId, status: &TaskStatus, latest: TaskState) {
        let Some(task) = self.task_mut(framework, &status.task_id) else { return };
        if !task.state().is_terminal() {
            task.set_state(latest);
        }
        let checked = matches!(status.reason(), Reason::TaskCheckStatusUpdated | Reason::TaskHealthCheckStatusUpdated);
        if record(task, status) || checked {
            let state = task.state;
            self.tell_operators(master::event::Type::TaskUpdated, |_| {
                let updated =
                    master::event::TaskUpdated { framework_id: framework.clone(), status: status.clone(), state };
                master::Event { task_updated: Some(updated), ..Default::default() }
            });
        }
    }

    pub(super) fn update(&mut self, agent: &AgentId, Update { framework, status, received, latest }: Update) {
        let connected = self.frameworks.get(&framework).is_some_and(|framework| framework.stream.is_some());
        if let Some(task) = self.task_mut(&framework, &status.task_id).filter(|task| task.agent_id == *agent) {
            if connected {
                (task.status_update_state, task.status_update_uuid) = (Some(status.state), status.uuid.clone());
            }
            self.apply_status(&framework, &status, latest.try_into().unwrap_or(status.state()));
        }
        self.forward(&framework, TaskStatus { timestamp: status.timestamp.or(Some(received)), ..status });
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
                self.complete(framework, &acknowledge.task_id);
            }
        }
        self.tell_agent(&agent, ToAgent::Acknowledge { framework: framework.clone(), acknowledge });
        self.finish_drains();
    }

    pub(super) fn kill(&mut self, id: &FrameworkId, call::Kill { task_id, agent_id, kill_policy }: call::Kill) {
        let Some(framework) = self.frameworks.get_mut(id) else { return };
        let Some(agent) = framework.tasks.get(&task_id).map(|task| task.agent_id.clone()) else {
            return self.reconcile(id, vec![call::reconcile::Task { task_id, agent_id }]);
        };
        if agent_id.is_none_or(|named| named == agent) {
            framework.killed.insert(task_id.clone());
            let (framework, kill) = (Box::new(framework.info.clone()), executor::event::Kill { task_id, kill_policy });
            self.tell_agent(&agent, ToAgent::Kill { framework, kill });
        }
    }

    pub(super) fn reconcile(&mut self, id: &FrameworkId, asked: Vec<call::reconcile::Task>) {
        let Some(framework) = self.frameworks.get(id) else { return };
        let latest = |task: &Task| {
            let state = task.status_update_state.map_or(task.state(), |_| task.status_update_state());
            self.restate(task, &Verdict(state, Reason::Reconciliation, "Reconciliation: Latest task state".into()))
        };
        let answer = |asked: call::reconcile::Task| {
            framework.tasks.get(&asked.task_id).map(latest).or_else(|| self.whereabouts(&framework.info, asked))
        };
        let statuses: Vec<_> = match asked.is_empty() {
            true => framework.tasks.values().map(latest).collect(),
            false => asked.into_iter().filter_map(answer).collect(),
        };
        statuses.into_iter().for_each(|status| self.forward(id, status));
    }

    /// The answer about a task that the master does not have. There is none while its agent may yet rejoin.
    fn whereabouts(&self, framework: &FrameworkInfo, asked: call::reconcile::Task) -> Option<TaskStatus> {
        let unreachable_time = asked.agent_id.as_ref().and_then(|it| self.registry.unreachable.get(&it.value)).copied();
        let (state, what) = match &asked.agent_id {
            None if self.awaited().next().is_some() => return None,
            Some(agent) if self.is_awaited(agent) => return None,
            Some(agent) if self.agents.contains_key(agent) => (TaskState::TaskGone, "unknown to the agent"),
            Some(_) if unreachable_time.is_some() => (TaskState::TaskUnreachable, "unreachable"),
            Some(agent) if self.registry.gone.contains(&agent.value) => (TaskState::TaskGoneByOperator, "gone"),
            _ => (TaskState::TaskUnknown, "unknown"),
        };
        let verdict =
            Verdict(or_lost(framework, state), Reason::Reconciliation, format!("Reconciliation: Task is {what}"));
        let status = verdict.status(&asked.task_id, Source::Master, self.now);
        Some(TaskStatus { agent_id: asked.agent_id, unreachable_time, ..status })
    }
}
