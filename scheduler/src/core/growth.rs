//! The [`extra`] tasks that executors have asked for, and those that they hold.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::TaskId;
use mesolet_contract::extra::{self, GrowthRequest};
use mesolet_proto::resources::Scalar;
use mesolet_proto::v1::{self, AgentId, OfferId, TaskState, TaskStatus};

use super::outbox::{Outbox, Timer};
use super::tasks::LAUNCH_TIMEOUT;

/// An executor repeats its request every few seconds. This covers a withdrawal that was lost.
const REQUEST_LIFETIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Growth {
    /// By the task of the pod that waits to grow.
    requests: BTreeMap<TaskId, GrowthRequest>,
    /// The tasks with no status yet, with their offers. Those are declined later, in case the `ACCEPT` was lost.
    unanswered: BTreeMap<v1::TaskId, (TaskId, AgentId, Vec<OfferId>)>,
    /// The cpus of each extra task that may be live. No entry is empty.
    cpus: BTreeMap<AgentId, BTreeMap<v1::TaskId, Scalar>>,
}

impl Growth {
    pub(super) fn requests(&self) -> impl Iterator<Item = &GrowthRequest> {
        self.requests.values()
    }

    pub(super) fn cpus_on(&self, agent: &AgentId) -> Scalar {
        self.cpus.get(agent).into_iter().flat_map(BTreeMap::values).copied().sum()
    }

    /// Returns whether this is a new need for offers.
    pub(super) fn handle_request(&mut self, now: Instant, request: GrowthRequest, out: &mut Outbox) -> bool {
        let is_launching = self.unanswered.values().any(|(parent, ..)| *parent == request.parent);
        if (request.cpus.0, request.mem.0) == (0, 0) || (is_launching && !self.requests.contains_key(&request.parent)) {
            self.remove_request(&request.parent, out);
            return false;
        }
        out.timers.set(Timer::GrowthRequest(request.parent.clone()), now + REQUEST_LIFETIME);
        self.requests.insert(request.parent.clone(), request.clone()) != Some(request)
    }

    pub(super) fn remove_request(&mut self, parent: &TaskId, out: &mut Outbox) {
        self.requests.remove(parent);
        out.timers.cancel(&Timer::GrowthRequest(parent.clone()));
    }

    pub(super) fn handle_launched(
        &mut self,
        now: Instant,
        parent: &TaskId,
        task: &v1::TaskInfo,
        offers: Vec<OfferId>,
        out: &mut Outbox,
    ) {
        self.set_live(&task.agent_id, &task.task_id, true);
        self.unanswered.insert(task.task_id.clone(), (parent.clone(), task.agent_id.clone(), offers));
        out.timers.set(Timer::ExtraLaunch(task.task_id.clone()), now + LAUNCH_TIMEOUT);
    }

    pub(super) fn handle_launch_timeout(&mut self, id: &v1::TaskId, out: &mut Outbox) {
        if let Some((_, agent, offers)) = self.unanswered.remove(id) {
            out.decline(offers, Duration::ZERO);
            self.set_live(&agent, id, false);
        }
    }

    pub(super) fn handle_status(&mut self, status: &TaskStatus, out: &mut Outbox) {
        self.unanswered.remove(&status.task_id);
        out.timers.cancel(&Timer::ExtraLaunch(status.task_id.clone()));
        if let Some(agent) = &status.agent_id {
            self.set_live(
                agent,
                &status.task_id,
                !status.state().is_terminal() && status.state() != TaskState::TaskUnknown,
            );
        }
    }

    /// The agent has no pod left, and so no extra task, even if the status of one was lost.
    pub(super) fn forget_agent(&mut self, agent: &AgentId) {
        self.cpus.remove(agent);
    }

    fn set_live(&mut self, agent: &AgentId, id: &v1::TaskId, is_live: bool) {
        if let Some(cpus) = extra::cpus_of(id).filter(|_| is_live) {
            self.cpus.entry(agent.clone()).or_default().insert(id.clone(), Scalar::from_milli(cpus.0));
        } else if self.cpus.get_mut(agent).is_some_and(|tasks| tasks.remove(id).is_some() && tasks.is_empty()) {
            self.cpus.remove(agent);
        }
    }
}
