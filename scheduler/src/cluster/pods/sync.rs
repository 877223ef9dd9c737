//! Between the controller and the core: submits the pods that should have a task, removes the others, and follows each
//! task by the core's notices.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::trace;
use mesolet_pod::admission::is_preempted;
use mesolet_pod::{PodBundle, PodExt, PodUid};
use mesolet_proto::v1::TaskState;

use super::PodController;
use super::status::{is_controlled_by, is_deleting, is_terminal};
use super::tracked::{KUBELET_STATUS_TIMEOUT, TaskPhase, annotated_task, node_name};
use crate::cluster::nodes::NodeController;
use crate::core::{Core, Launch, Notice};

/// An executor watches its bound pods, and ends their tasks itself. After these delays the scheduler does it.
const KILL_DELETED_AFTER: Duration = Duration::from_secs(3);
const KILL_FINISHED_AFTER: Duration = Duration::from_secs(30);
/// How long after its grace period, up to this limit, a critical pod's victim is deleted if it still runs.
const DELETE_VICTIM_MARGIN: Duration = Duration::from_secs(15);
const MAX_VICTIM_GRACE: Duration = Duration::from_secs(3600);
const RELAUNCH_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
const SWEEP_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A start that is reported this long after the launch may come from an executor that has since stopped waiting for the
/// bind. Mesos sends the task's end only once the start is acknowledged, so the bind is delayed to let that end arrive.
const STALE_START: Duration = Duration::from_secs(20);
const STALE_START_BIND_DELAY: Duration = Duration::from_secs(2);

impl PodController {
    /// Updates the core from one pod, and queues the pod in case it needs a write.
    pub(super) fn sync(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, uid: &PodUid) {
        self.queue.add(uid);
        self.read_binding(now, core, nodes, uid);
        if let Some(trace) = self.pods.get_mut(uid).and_then(|pod| pod.trace.take_if(|_| pod.bound.is_some())) {
            self.emit_event(uid, false, trace::REASON, trace.end("bound"));
        }
        self.fail_if_already_run(now, core, uid);
        self.release_ended_task(now, core, nodes, uid);
        self.submit_or_remove(now, core, nodes, uid);
        if let Some(tracked) = self.pods.get_mut(uid).filter(|it| is_preempted(&it.pod) && !is_terminal(&it.pod)) {
            let grace = tracked.pod.grace_period().min(MAX_VICTIM_GRACE);
            let deadline = *tracked.delete_victim_at.get_or_insert(now + grace + DELETE_VICTIM_MARGIN);
            if now < deadline {
                self.timers.set_no_later_than(uid.clone(), deadline);
            }
        }
    }

    /// Takes the binding from the pod's annotations, if its Node is this framework's, or was until it was deleted.
    fn read_binding(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, uid: &PodUid) {
        let Some(tracked) = self.pods.get_mut(uid).filter(|tracked| tracked.bound.is_none()) else { return };
        let Some(node) = node_name(&tracked.pod) else { return };
        let Some((task, annotated_agent)) = annotated_task(uid, &tracked.pod) else { return };
        let is_ours = tracked.pod.pod_spec().scheduler_name.as_ref() == Some(&self.scheduler_name);
        let without_node = || annotated_agent.clone().filter(|_| is_ours && nodes.object(node).is_none());
        // The Node's agent is preferred: a pod's owner can edit the pod's annotations, but not the Node's.
        if let Some(agent) = nodes.agent(node).cloned().or_else(|| nodes.former_agent(node)).or_else(without_node) {
            let agent = annotated_agent.filter(|_| is_terminal(&tracked.pod)).unwrap_or(agent);
            tracked.set_bound(now, core, task, agent);
        }
    }

    /// Lets the core acknowledge a task's end once the pod's phase is stored, or the pod is free to be launched again.
    fn release_ended_task(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, uid: &PodUid) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        let TaskPhase::Ended { termination, write_at } = &mut tracked.task_phase else { return };
        if let Some((state, message)) = tracked.end_from_master.take()
            && (termination.summary.is_none() && state != termination.state)
        {
            // The kubelet may still have the pod and know more, so it gets time to write the phase first.
            (termination.state, termination.message, *write_at) = (state, message, now + KUBELET_STATUS_TIMEOUT);
            self.timers.set(uid.clone(), *write_at);
        }
        let executor_died = termination.summary.is_none()
            && matches!(termination.state, TaskState::TaskFailed | TaskState::TaskGone | TaskState::TaskLost);
        let may_still_run = tracked.bound.as_ref().zip(node_name(&tracked.pod)).is_some_and(|((_, agent), node)| {
            // A pod that awaits a sweep keeps waiting while the agent is unlisted, unless its Node is deleted.
            core.is_sweeping(agent)
                || (tracked.awaits_sweep && nodes.agent(node).is_some() && core.needs_sweep(agent, node))
        });
        tracked.awaits_sweep = executor_died && may_still_run && is_controlled_by(&tracked.pod, "StatefulSet");
        if tracked.awaits_sweep {
            self.timers.set(uid.clone(), (now + SWEEP_POLL_INTERVAL).max(*write_at));
        }
        if is_terminal(&tracked.pod) {
            tracked.task_phase = TaskPhase::NO_TASK;
            core.acknowledge_end(uid);
        } else if tracked.bound.is_none() && !self.queue.is_in_flight(uid) {
            let delay = tracked.relaunch_backoff.get_or_insert(RELAUNCH_BACKOFF).next_delay();
            let (cause, relaunch_at) = (termination.message.clone(), now + delay);
            tracked.task_phase = TaskPhase::NoTask { not_before: Some(relaunch_at) };
            self.timers.set(uid.clone(), relaunch_at);
            if !is_deleting(&tracked.pod) && !cause.is_empty() {
                self.report_relaunch(uid, &cause);
            }
            core.acknowledge_end(uid);
        }
    }

    fn submit_or_remove(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, uid: &PodUid) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        let pod = tracked.pod.clone();
        let (terminal, deleting, has_node) = (is_terminal(&pod), is_deleting(&pod), node_name(&pod).is_some());
        let pinned_to = node_name(&pod).and_then(|node| nodes.agent(node)).cloned();
        let should_run = match &mut tracked.task_phase {
            TaskPhase::Ended { .. } | TaskPhase::Launched { killed: true, .. } => false,
            TaskPhase::NoTask { not_before } => {
                let spec = pod.pod_spec();
                let gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
                let is_ours =
                    pinned_to.is_some() || (!has_node && spec.scheduler_name.as_ref() == Some(&self.scheduler_name));
                let backing_off = not_before.is_some_and(|time| now < time);
                let is_over = terminal || deleting || tracked.bound.is_some() || tracked.rejection.is_some();
                is_ours && !gated && !is_over && !backing_off
            }
            TaskPhase::Launched { launch, bind_at, kill_at, killed, .. } => {
                let on_wrong_node = has_node && pinned_to.as_ref() != Some(&launch.agent);
                let kill_delay = match tracked.bound {
                    Some(_) if deleting => Some(KILL_DELETED_AFTER),
                    Some(_) => terminal.then_some(KILL_FINISHED_AFTER),
                    None => (deleting || terminal || on_wrong_node).then_some(Duration::ZERO),
                };
                *kill_at = kill_at.iter().copied().chain(kill_delay.map(|delay| now + delay)).min();
                *killed = kill_at.is_some_and(|time| now >= time);
                if *killed {
                    let grace = pod.metadata.deletion_grace_period_seconds.filter(|seconds| *seconds > 0);
                    tracked.submitted = None;
                    core.remove_pod(now, uid, grace.map(|seconds| Duration::from_secs(seconds.unsigned_abs())));
                } else if let Some(time) = kill_at {
                    self.timers.set(uid.clone(), *time);
                } else if now < *bind_at {
                    self.timers.set(uid.clone(), *bind_at);
                }
                !*killed
            }
        };
        if !should_run {
            if tracked.submitted.is_some() {
                core.remove_pod(now, uid, None);
            }
        } else if let Some(bundle) = PodBundle::from_api_server(pod.clone()) {
            match &tracked.submitted {
                Some((old, agent)) if *agent == pinned_to && same_for_placement(old, &pod) => {
                    core.update_pod_status(bundle)
                }
                _ => core.upsert_from_api(now, bundle, pinned_to.clone()),
            }
        }
        // Replace the pod even if placement sees no change, so that its earlier version is freed.
        tracked.submitted = should_run.then_some((pod, pinned_to));
    }

    /// Follows each pod's task from its launch to its end.
    pub(crate) fn handle_notice(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, notice: &Notice) {
        let uid = match notice {
            Notice::Pending(uid, ..)
            | Notice::Ended(uid, _)
            | Notice::Nominated(uid, _)
            | Notice::Rejected(uid, _)
            | Notice::PreemptedForCritical { victim: uid, .. }
            | Notice::Preempted { victim: uid, .. } => uid,
            Notice::Launched(Launch { task, .. }, _) | Notice::Adopted(Launch { task, .. }) => task.uid(),
            Notice::StatusUpdate(task, _) | Notice::LaunchFailed { task, .. } => task.uid(),
            _ => return,
        };
        let Some(tracked) = self.pods.get_mut(uid) else { return core.acknowledge_end(uid) };
        match (notice, &mut tracked.task_phase) {
            (Notice::Pending(_, _, explanation), _) => self.report_unschedulable(uid, explanation.for_api_server()),
            (Notice::Nominated(_, agent), _) => tracked.nominated.clone_from(agent),
            (Notice::Preempted { by, agent, .. }, _) => {
                let message = format!("Preempted by pod {by} on node {}", nodes.name(agent).unwrap_or_default());
                let cause = format!("{}: preempting to accommodate a higher priority pod", self.scheduler_name);
                tracked.preemption_message = Some(cause);
                self.emit_event(uid, false, "Preempted", message);
            }
            (Notice::PreemptedForCritical { .. }, _) => tracked.preempted_for_critical = true,
            (Notice::Rejected(_, rejection), _) => tracked.rejection = Some(rejection.clone().into()),
            (Notice::Launched(launch, _) | Notice::Adopted(launch), _) if tracked.bound.is_none() => {
                (tracked.unschedulable_message, tracked.nominated) = (None, None);
                tracked.preempted_for_critical = false;
                if let Some(trace) = &mut tracked.trace {
                    trace.mark("launched");
                }
                tracked.adopted = matches!(notice, Notice::Adopted(_));
                let stale_from = if tracked.adopted { now } else { now + STALE_START };
                tracked.task_phase = TaskPhase::launched(now, launch.clone(), stale_from);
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
                tracked.task_phase = TaskPhase::NO_TASK;
                self.report_relaunch(uid, message);
            }
            (Notice::Ended(_, termination), TaskPhase::Launched { launch, .. })
                if termination.task.as_ref() == Some(&launch.task) =>
            {
                // A summary comes from the kubelet, which then writes the phase itself.
                let write_at = if termination.summary.is_some() { now + KUBELET_STATUS_TIMEOUT } else { now };
                (tracked.task_phase, tracked.submitted) =
                    (TaskPhase::Ended { termination: termination.clone(), write_at }, None);
                self.timers.set(uid.clone(), write_at);
                // The sync after the previous notice may have submitted the pod again.
                core.remove_pod(now, uid, None);
            }
            // The pod was not bound to the task that ended, so there is no phase to store.
            (Notice::Ended(..), TaskPhase::NoTask { .. } | TaskPhase::Launched { .. }) => core.acknowledge_end(uid),
            _ => {}
        }
        self.sync(now, core, nodes, uid);
    }
}

fn same_for_placement(a: &Arc<Pod>, b: &Arc<Pod>) -> bool {
    let (x, y) = (&a.metadata, &b.metadata);
    Arc::ptr_eq(a, b)
        || ((&x.labels, &x.annotations, &x.deletion_timestamp) == (&y.labels, &y.annotations, &y.deletion_timestamp)
            && a.spec == b.spec)
}
