//! Where the core's parts put their output: calls to Mesos, notices to the caller, and timers.

use std::collections::{BTreeSet, VecDeque};

use mesolet_contract::TaskId;
use mesolet_pod::{PodName, PodUid};
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::Call;

use super::notice::{Notice, Termination};
use super::timers::Timers;

#[derive(Debug)]
pub(crate) enum Action {
    Call(Box<Call>),
    /// List the master's agents and executors, and answer with `Core::handle_agent_list`.
    ListAgents,
}

/// Timers that are due at the same instant fire in this order. `Core::handle_timer` says what each one does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    ListAgents,
    /// While this is set, offers wait for the first list of agents.
    AwaitAgentList,
    /// While this is set, offers wait for the master to list an earlier scheduler's tasks.
    AwaitTaskList,
    Revive,
    Explain,
    Reconcile,
    ReconcileAll,
    RepeatShutdown,
    StartUpgrades,
    Requeue(PodUid),
    Launch(TaskId),
    Kill(TaskId),
    Update(TaskId),
    Unreachable(TaskId),
    QueryExecutor(AgentId),
    Sweep(AgentId),
    Nomination(AgentId),
    Gang(PodName),
    AssumedPod(PodUid),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Whether there is a subscription.
    pub(super) connected: bool,
    pub(super) timers: Timers<Timer>,
    actions: Vec<Action>,
    notices: VecDeque<Notice>,
    /// The pods whose task's end is among the notices.
    unread_ends: BTreeSet<PodUid>,
}

impl Outbox {
    /// With no subscription the call is dropped. The next subscription begins by repeating whatever is unanswered.
    pub(super) fn call(&mut self, call: Call) {
        if self.connected {
            self.actions.push(Action::Call(Box::new(call)));
        }
    }

    pub(super) fn list_agents(&mut self) {
        self.actions.push(Action::ListAgents);
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    pub(super) fn notify_ended(&mut self, uid: &PodUid, termination: Termination) {
        if termination.task.is_some() {
            self.unread_ends.insert(uid.clone());
        }
        self.notify(Notice::Ended(uid.clone(), Box::new(termination)));
    }

    /// Whether the pod's task has ended, and the caller has yet to poll the notice.
    pub(super) fn has_unread_end(&self, uid: &PodUid) -> bool {
        self.unread_ends.contains(uid)
    }

    pub(super) fn poll_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        if let Notice::Ended(uid, _) = &notice {
            self.unread_ends.remove(uid);
        }
        Some(notice)
    }

    pub(super) fn poll_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}
