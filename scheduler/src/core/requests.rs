//! Framework messages to executors, each repeated until it is answered.

use std::time::{Duration, Instant};

use mesolet_contract::{Answer, Request, TaskId};
use mesolet_daemon::Backoff;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::event::Message;

use super::pods::refusal;
use super::{Core, Notice, Timer, calls};

pub(super) struct Unanswered {
    request: Request,
    pub(super) backoff: Backoff,
}

impl Unanswered {
    pub(super) fn new(request: Request) -> Self {
        Self { request, backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)) }
    }
}

impl Core {
    pub(super) fn request_update(&mut self, now: Instant, id: &TaskId) {
        let (Some(pod), Some(task)) = (self.pods.get(id.uid()), self.tasks.get_mut(id)) else { return };
        // The generation keeps revisions rising from one scheduler to the next.
        let revision = (self.launching.settings.generation << 40) + self.serial;
        task.update = Some(Unanswered::new(Request::Update { task: id.clone(), revision, bundle: pod.bundle.clone() }));
        self.timers.set(Timer::Update(id.clone()), now);
    }

    pub(super) fn send_update(&mut self, now: Instant, id: &TaskId) {
        let Some(task) = self.tasks.get_mut(id).filter(|task| task.launch.started) else { return };
        let Some(update) = &mut task.update else { return };
        match update.request.encode(self.policy.secrets) {
            Ok(data) => {
                self.timers.set(Timer::Update(id.clone()), now + update.backoff.next_delay());
                let call = calls::message(task.launch.agent.clone(), task.launch.executor.clone(), data);
                self.call(call);
            }
            Err(error) => {
                task.update = None;
                self.notices.push_back(Notice::UpdateRefused(id.clone(), refusal(error)));
            }
        }
    }

    pub(super) fn send_settings(&mut self, now: Instant, agent: &AgentId) {
        let Some(executor) = self.agents.get_mut(agent).and_then(|agent| agent.executor.as_mut()) else { return };
        let Some(settings) = &mut executor.settings else { return };
        let Ok(data) = settings.request.encode(self.policy.secrets) else { return };
        self.timers.set(Timer::Configure(agent.clone()), now + settings.backoff.next_delay());
        let call = calls::message(agent.clone(), executor.id.clone(), data);
        self.call(call);
    }

    /// A message does not prove its sender, so it counts only for what was asked of that agent.
    pub(super) fn answered(&mut self, now: Instant, message: Message) {
        let Ok(answer) = Answer::decode(&message.data) else {
            return self.notices.push_back(Notice::Message(message.agent_id, message.executor_id, message.data));
        };
        let executor = self.agents.get(&message.agent_id).and_then(|agent| agent.executor.as_ref());
        let from_known = executor.is_some_and(|executor| executor.id == message.executor_id);
        if from_known && matches!(answer, Answer::NotUnderstood { .. }) && self.hear_puzzlement(now, &message.agent_id)
        {
            return;
        }
        let Some(agent) = self.agents.get_mut(&message.agent_id) else { return };
        let refusal = match &answer {
            Answer::Updated { refusal, .. } | Answer::Configured { refusal, .. } => refusal.clone(),
            Answer::Standing(standing) if from_known => {
                return self.hear_standing(now, &message.agent_id, standing.clone());
            }
            Answer::Standing(_) => return,
            Answer::NotUnderstood { cause } => {
                return self.notices.push_back(Notice::ExecutorRefused(agent.node.name.clone(), cause.clone()));
            }
        };
        let settled = |asked: &mut Unanswered| answer.settles(&asked.request);
        let settings = agent.executor.as_mut().and_then(|executor| executor.settings.take_if(|it| settled(it)));
        if let (Some(_), Some(refusal)) = (settings, &refusal) {
            self.notices.push_back(Notice::ExecutorRefused(agent.node.name.clone(), refusal.clone()));
        }
        for id in agent.tasks.keys() {
            let update = self.tasks.get_mut(id).and_then(|task| task.update.take_if(settled));
            if let (Some(_), Some(refusal)) = (update, &refusal) {
                self.notices.push_back(Notice::UpdateRefused(id.clone(), refusal.clone()));
            }
        }
    }
}
