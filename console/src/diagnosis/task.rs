//! Diagnoses a pod whose task cannot start, cannot be reached, or has ended without a status from the kubelet.

use mesolet_proto::acl::Acl;
use mesolet_proto::is_fetch_failure;
use mesolet_proto::v1::TaskState;
use mesolet_scheduler::inspect::FailedLaunches;

use super::with_detail;
use crate::report::Diagnosis;
use crate::report::PodHealth::{Failed, Failing, Running, Starting, Stopping, Succeeded, Unreachable, Unready};

pub(crate) fn failed_launches(FailedLaunches { node, message, count }: &FailedLaunches) -> Diagnosis {
    let tries = if *count > 1 { format!(" ({count} tries)") } else { String::new() };
    let install = "Or install mesolet on every agent, and give the scheduler --executor-path.";
    let failing = |cause, what: &str| Diagnosis::new(Failing, cause, with_detail(format!("{what}{tries}"), message));
    // Mesos has no `Reason` for a failed fetch or a wrong hash, so only the message tells the causes apart.
    if message.contains(&Acl::RunTasks.advice()) {
        failing("unauthorized", &format!("Mesos does not allow its task on {node}"))
            .fix(format!("Allow run_tasks as root in the --acls of the master and of {node}, and restart them."))
            .fix("`mesolet doctor` says which of them refuses.")
    } else if is_fetch_failure(message) {
        failing("executor-fetch", &format!("{node} cannot fetch the executor"))
            .fix(
                "Let agents reach the scheduler: give it --fetch-listen IP:PORT with an address that they can route to \
                 and a port that is open, and behind NAT --fetch-advertise HOST:PORT.",
            )
            .fix(install)
            .fix(format!("Mesos gives the cause only in stderr, in the sandbox of the last executor on {node}."))
    } else if mesolet_contract::is_fetch_check_failure(message) {
        failing("executor-hash", &format!("{node} does not run the executor that it fetched"))
            .fix("Find out what answers agents at the scheduler's --fetch-listen or --fetch-advertise address.")
            .fix(install)
    } else {
        failing("executor-failed", &format!("its task does not start on {node}"))
            .fix(format!("Read stderr in the sandbox of the last executor on {node}, and run `mesolet doctor` there."))
            .fix(
                "With --executor-path, check that the file is there; without it, that the scheduler is a static build.",
            )
    }
}

/// A live task with no container summary: it is new, or was adopted and has sent no update since.
pub(crate) fn without_summary(node: &str, state: TaskState, ready: Option<bool>) -> Diagnosis {
    match state {
        TaskState::TaskRunning if ready == Some(false) => {
            Diagnosis::new(Unready, "not-ready", format!("it runs on {node}, and is not ready"))
                .fix(format!("Its last status went to an earlier scheduler. Read its logs in /var/log/pods on {node}."))
        }
        TaskState::TaskRunning => Diagnosis::new(Running, "running", format!("it runs on {node}")),
        TaskState::TaskStaging => {
            Diagnosis::new(Starting, "starting", format!("its task is being sent to the executor on {node}"))
        }
        _ => Diagnosis::new(Starting, "starting", format!("the executor on {node} has its task")),
    }
}

/// `marked_unreachable` is whether the master has stopped waiting for the agent to reconnect.
pub(crate) fn unreachable(node: &str, agent: &str, marked_unreachable: bool) -> Diagnosis {
    let how = if marked_unreachable { "is unreachable" } else { "has lost its connection to the master" };
    let message = format!("its agent {node} {how}; the pod may still run there, so it is not started elsewhere");
    let restore =
        format!("Bring the Mesos agent on {node} back: check the machine, the process, and its route to the master.");
    Diagnosis::new(Unreachable, "agent-unreachable", message)
        .fix(restore)
        .fix(format!("If the machine is off for good, send the master MARK_AGENT_GONE for the agent {agent}."))
        .fix("The scheduler's --unreachable-timeout gives such pods up by itself, at the risk of two copies.")
}

pub(crate) fn stopping() -> Diagnosis {
    Diagnosis::new(Stopping, "stopping", "it has been told to stop, and has its grace period to do so")
}

/// `state` is absent if only the message is known.
pub(crate) fn ended(state: Option<TaskState>, message: &str) -> Diagnosis {
    let how = state.map(|state| format!(" as {}", state.as_str_name())).unwrap_or_default();
    let description = with_detail(format!("its task ended{how}"), message);
    match state {
        Some(TaskState::TaskFinished) => Diagnosis::new(Succeeded, "completed", description),
        Some(TaskState::TaskKilled) => Diagnosis::new(Failed, "stopped", description),
        _ => failed(&description),
    }
}

pub(super) fn failed(message: &str) -> Diagnosis {
    Diagnosis::new(Failed, "task-ended", if message.is_empty() { "its task ended" } else { message })
        .fix("If its executor or agent was lost, the agent's log and stderr in the executor's sandbox say why.")
}
