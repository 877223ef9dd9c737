//! The service's log lines about the core's notices and the driver's errors.

use mesolet_pod::printable;
use mesolet_proto::v1::TaskState;
use tracing::{debug, info, warn};

use crate::core::{Notice, RolloutState};
use crate::driver::DriverError;

#[derive(Default)]
pub(super) struct Log {
    /// A repeated error is logged once, so that an hour without a master is one line.
    last_error: String,
}

impl Log {
    pub(super) fn handle_notice(&mut self, notice: &Notice) {
        match notice {
            Notice::Subscribed(framework) => {
                self.last_error.clear();
                info!("subscribed as framework {framework}");
            }
            Notice::AgentAvailable(agent, node) => debug!(%agent, "the agent is the node {}", node.name),
            Notice::AgentRemoved(agent) => info!(%agent, "the agent is no longer listed"),
            Notice::Pending(_, pod, explanation) => info!(%pod, "pending: {}", printable(&explanation.message)),
            Notice::Launched(launch, placed) => {
                info!(task = %launch.task, "launched on {} with {}", placed.node, placed.taken)
            }
            Notice::StatusUpdate(task, progress) => {
                info!(%task, healthy = progress.healthy, "{} {}", progress.state.as_str_name(), printable(&progress.message));
            }
            Notice::LaunchFailed { task, message, .. } => {
                warn!(%task, "did not start, and is tried again: {}", printable(message))
            }
            Notice::UpdateRefused(task, cause) => {
                warn!(%task, "runs on without its latest change: {}", printable(cause))
            }
            Notice::ExecutorRefused(node, cause) => {
                warn!(%node, "the executor refused a message: {}", printable(cause))
            }
            Notice::Ended(_, ending) => match (&ending.task, ending.state.as_str_name(), printable(&ending.message)) {
                (Some(task), state, message)
                    if matches!(ending.state, TaskState::TaskFinished | TaskState::TaskKilled) =>
                {
                    info!(%task, "{state} {message}");
                }
                (Some(task), state, message) => warn!(%task, "{state} {message}"),
                (None, ..) => {}
            },
            Notice::UpgradeChanged(node, state, detail) => {
                let detail = detail.as_deref().map(|detail| format!(": {}", printable(detail))).unwrap_or_default();
                match state {
                    RolloutState::Current => info!(%node, "the executor is up to date{detail}"),
                    RolloutState::RolledBack => warn!(%node, "the executor's upgrade has failed{detail}"),
                    _ => warn!(%node, "the executor is not upgraded{detail}"),
                }
            }
            Notice::FetchRefused(node, cause) => warn!(%node, "the executor did not start: {cause}"),
            Notice::SweepEnded(node, None) => info!(%node, "nothing is left of its dead executor"),
            Notice::SweepEnded(node, Some(cause)) => {
                warn!(%node, "cannot clean up after its executor: {}", printable(cause))
            }
            Notice::Adopted(launch) => info!(task = %launch.task, "taken over from an earlier scheduler"),
            Notice::Preempted { victim, by, agent } => info!(%victim, %by, %agent, "preempting a pod"),
            _ => {}
        }
    }

    pub(super) fn handle_error(&mut self, error: &DriverError) {
        let line = error.to_string();
        if line != self.last_error {
            warn!("{}", printable(&line));
            self.last_error = line;
        }
    }
}
