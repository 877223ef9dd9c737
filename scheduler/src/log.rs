//! The log lines about the core's notices, and warnings that are not repeated.

use std::time::{Duration, Instant};

use mesolet_pod::printable;
use mesolet_proto::v1::TaskState;
use tracing::{debug, info, warn};

use crate::core::{Launch, Notice, RolloutState};

/// Logs a repeated warning once, so that an hour without a master or an API server is one line.
#[derive(Default)]
pub(crate) struct LastWarning(String);

impl LastWarning {
    pub(crate) fn warn(&mut self, message: String) {
        if message != self.0 {
            warn!("{message}");
            self.0 = message;
        }
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}

/// Logs one warning in ten seconds, for a failure that thousands of objects may have at once.
#[derive(Default)]
pub(crate) struct RepeatedWarning(Option<Instant>);

impl RepeatedWarning {
    pub(crate) fn warn(&mut self, now: Instant, message: String) {
        if self.0.is_none_or(|last| now - last > Duration::from_secs(10)) {
            warn!("{}", printable(&message));
            self.0 = Some(now);
        }
    }
}

pub(crate) fn log_notice(notice: &Notice) {
    match notice {
        Notice::Subscribed(framework) => info!("subscribed as framework {framework}"),
        Notice::AgentAvailable(agent, node) => debug!(%agent, "the agent is the node {}", node.name),
        Notice::AgentRemoved(agent) => info!(%agent, "the agent is no longer listed"),
        Notice::Pending(_, pod, explanation) => info!(%pod, "pending: {}", printable(&explanation.message)),
        Notice::Launched(Launch { task, .. }, on) => info!(%task, "launched on {} with {}", on.node, on.taken),
        Notice::StatusUpdate(task, status) => {
            info!(%task, healthy = status.healthy, "{} {}", status.state.as_str_name(), printable(&status.message));
        }
        Notice::LaunchFailed { task, message, .. } => {
            warn!(%task, "did not start, and is tried again: {}", printable(message))
        }
        Notice::UpdateRefused(task, cause) => warn!(%task, "runs on without its latest change: {}", printable(cause)),
        Notice::NotUnderstood(node, cause) => warn!(%node, "the executor refused a message: {}", printable(cause)),
        Notice::Ended(_, termination) if let Some(task) = &termination.task => {
            let (state, message) = (termination.state.as_str_name(), printable(&termination.message));
            match termination.state {
                TaskState::TaskFinished | TaskState::TaskKilled => info!(%task, "{state} {message}"),
                _ => warn!(%task, "{state} {message}"),
            }
        }
        Notice::UpgradeChanged(node, state, detail) => {
            let detail = detail.as_deref().map(|detail| format!(": {}", printable(detail))).unwrap_or_default();
            match state {
                RolloutState::Current => info!(%node, "the executor is up to date{detail}"),
                RolloutState::NeedsRestart => warn!(%node, "the executor needs a restart{detail}"),
                RolloutState::RolledBack => warn!(%node, "the executor's upgrade has failed{detail}"),
                _ => warn!(%node, "the executor is not upgraded{detail}"),
            }
        }
        Notice::FetchCheckFailed(node, cause) => warn!(%node, "the executor did not start: {cause}"),
        Notice::StartEnded(node, None) => info!(%node, "its kubelet has started"),
        Notice::StartEnded(node, Some(why)) => warn!(%node, "its kubelet did not start: {}", printable(why)),
        Notice::ExecutorShutDown(node) => info!(%node, "shutting its executor down"),
        Notice::SweepEnded(node, None) => info!(%node, "nothing is left of its dead executor"),
        Notice::SweepEnded(node, Some(why)) => warn!(%node, "cannot clean up after its executor: {}", printable(why)),
        Notice::Adopted(launch) => info!(task = %launch.task, "taken over from an earlier scheduler"),
        Notice::Preempted { victim, by, agent } => info!(%victim, %by, %agent, "preempting a pod"),
        Notice::PreemptedForCritical { victim, by } => info!(%victim, %by, "preempting a pod for a critical one"),
        Notice::Rejected(uid, rejection) => info!(%uid, "rejecting a pod: {}", printable(&rejection.message)),
        _ => {}
    }
}
