//! From the core to the controller: follows each pod's task from launch to end.

use std::time::{Duration, Instant};

use super::PodController;
use super::tracked::{TaskPhase, WRITE_PHASE_AFTER};
use crate::cluster::nodes::NodeController;
use crate::core::{Core, Launch, Notice};

/// A start that is reported this long after the launch may come from an executor that has since stopped waiting for the
/// bind. Mesos sends the task's end only once the start is acknowledged, so the bind is delayed to let that end arrive.
const STALE_START: Duration = Duration::from_secs(20);
const STALE_START_BIND_DELAY: Duration = Duration::from_secs(2);

impl PodController {
    pub(crate) fn handle_notice(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, notice: &Notice) {
        let uid = match notice {
            Notice::Pending(uid, ..)
            | Notice::Ended(uid, _)
            | Notice::Nominated(uid, _)
            | Notice::Preempted { victim: uid, .. } => uid,
            Notice::Launched(Launch { task, .. }, _) | Notice::Adopted(Launch { task, .. }) => task.uid(),
            Notice::StatusUpdate(task, _) | Notice::LaunchFailed { task, .. } => task.uid(),
            _ => return,
        };
        let Some(tracked) = self.pods.get_mut(uid) else { return core.acknowledge_end(uid) };
        match (notice, &mut tracked.phase) {
            (Notice::Pending(_, _, explanation), _) => self.report_unschedulable(uid, explanation.message.clone()),
            (Notice::Nominated(_, agent), _) => tracked.nominated.clone_from(agent),
            (Notice::Preempted { by, agent, .. }, _) => {
                let message = format!("Preempted by pod {by} on node {}", nodes.name(agent).unwrap_or_default());
                tracked.preemption_message = Some(message.clone());
                self.emit_event(uid, false, "Preempted", message);
            }
            (Notice::Launched(launch, _) | Notice::Adopted(launch), _) if tracked.bound.is_none() => {
                (tracked.unschedulable_message, tracked.nominated) = (None, None);
                if let Some(trace) = &mut tracked.trace {
                    trace.mark("launched");
                }
                tracked.adopted = matches!(notice, Notice::Adopted(_));
                let stale_from = if tracked.adopted { now } else { now + STALE_START };
                tracked.phase = TaskPhase::launched(now, launch.clone(), stale_from);
            }
            (Notice::StatusUpdate(task, _), TaskPhase::Launched { launch, stale_from, bind_at, .. })
                if launch.task == *task =>
            {
                let had_started = std::mem::replace(&mut launch.started, core.has_started(task));
                if !had_started && let Some(trace) = &mut tracked.trace {
                    trace.mark("executor answered");
                }
                if !had_started && now >= *stale_from {
                    *bind_at = now + STALE_START_BIND_DELAY;
                }
            }
            (Notice::LaunchFailed { task, message, .. }, TaskPhase::Launched { launch, .. })
                if launch.task == *task =>
            {
                tracked.phase = TaskPhase::NO_TASK;
                self.report_relaunch(uid, message);
            }
            (Notice::Ended(_, termination), TaskPhase::Launched { launch, .. })
                if termination.task.as_ref() == Some(&launch.task) =>
            {
                // A summary comes from the kubelet, which then writes the phase itself.
                let write_at = if termination.summary.is_some() { now + WRITE_PHASE_AFTER } else { now };
                (tracked.phase, tracked.submitted) =
                    (TaskPhase::Ended { termination: termination.clone(), write_at }, None);
                self.timers.set(uid.clone(), write_at);
                // The sync after the previous notice may have submitted the pod again.
                core.remove(now, uid, None);
            }
            // The pod was not bound to the task that ended, so there is no phase to store.
            (Notice::Ended(..), TaskPhase::NoTask { .. } | TaskPhase::Launched { .. }) => core.acknowledge_end(uid),
            _ => {}
        }
        self.sync(now, core, nodes, uid);
    }
}
