//! Brings the pod's cgroup and its running containers to the allocated resources, and reports how far that has got.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, PodCondition, ResourceRequirements};
use mesolet_pod::PodExt;
use mesolet_runtime::ContainerState;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::container::TrackedContainer;
use super::step::{PlanStep, RetryPolicy, RetryState, after};
use super::{Action, Planner, Resized};
use crate::resize::{self, PodResources, ResizePending};
use crate::{PodRequests, Stage};

/// Any growth is deferred for the moment that its grant takes to come, which is not worth a warning.
const DEFERRAL_EVENT_DELAY: Duration = Duration::from_secs(2);

/// This is part of the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sizes {
    pub(super) allocated: PodResources,
    actuated: PodResources,
    /// What the limits of the pod's cgroup are computed from. During a resize it allows for the old and the new size.
    cgroup: PodResources,
}

#[derive(Debug, Default)]
pub(super) struct Resize {
    pub(super) sizes: Sizes,
    /// The generation of the pod whose resources were allocated.
    generation: Option<i64>,
    pub(super) call: RetryState,
    error: Option<String>,
    pending: Option<ResizePending>,
    /// When to record an event about `pending`.
    event_at: Option<Timestamp>,
}

impl Sizes {
    fn are_equal(&self) -> bool {
        self.actuated == self.allocated && self.cgroup == self.allocated
    }
}

impl Resize {
    /// `saved` is from the checkpoint of an earlier kubelet process.
    pub(super) fn new(pod: &Pod, saved: Option<Sizes>) -> Self {
        let allocated = PodResources::of(pod);
        let mut sizes = saved.unwrap_or_else(|| Sizes {
            actuated: allocated.clone(),
            cgroup: allocated.clone(),
            allocated: <_>::default(),
        });
        sizes.cgroup.widen(&allocated);
        Self { sizes: Sizes { allocated, ..sizes }, generation: pod.metadata.generation, ..Self::default() }
    }

    /// For the checkpoint. A pod with no resources cannot be resized.
    pub(super) fn saved(&self) -> Option<Sizes> {
        let PodResources { pod, containers } = &self.sizes.allocated;
        let has_resources = containers.values().chain([pod]).any(|it| *it != ResourceRequirements::default());
        has_resources.then(|| self.sizes.clone())
    }

    /// The resources that the container's status shows.
    pub(super) fn actuated(&self, container: &TrackedContainer) -> ResourceRequirements {
        let actuated = self.sizes.actuated.containers.get(container.name()).filter(|_| container.live_run().is_some());
        actuated.or(container.spec.resources.as_ref()).cloned().unwrap_or_default()
    }
}

impl Planner {
    /// The pod from which the limits of its cgroup are computed, if that is not the allocated one.
    pub(crate) fn pod_for_cgroup(&self) -> Option<Arc<Pod>> {
        let Sizes { allocated, cgroup, .. } = &self.resize.sizes;
        (cgroup != allocated).then(|| Arc::new(cgroup.apply(&self.pod)))
    }

    pub(crate) fn requests(&self) -> PodRequests {
        let (sizes, mut in_use) = (&self.resize.sizes, resize::requests_of(&self.pod));
        if !sizes.are_equal() {
            in_use = in_use.max(resize::requests_of(&sizes.actuated.apply(&self.pod)));
        }
        let deferred = match self.resize.pending {
            Some(ResizePending::Deferred { requests, .. }) => Some(requests),
            _ => None,
        };
        PodRequests { in_use, deferred }
    }

    /// Runs after each update of the pod.
    pub(super) fn handle_allocation(&mut self) {
        let (allocated, resize) = (PodResources::of(&self.pod), &mut self.resize);
        if allocated == resize.sizes.allocated {
            return;
        }
        // As upstream, new resources end a crash loop's back-off, since they may be its cure.
        for container in &mut self.containers {
            let changed =
                allocated.containers.get(container.name()) != resize.sizes.allocated.containers.get(container.name());
            if let Some(run) = container.current.as_mut().filter(|_| changed) {
                run.backoff = Duration::ZERO;
            }
        }
        resize.sizes.cgroup.widen(&allocated);
        (resize.sizes.allocated, resize.generation, resize.error) = (allocated, self.pod.metadata.generation, None);
        resize.call.skip_backoff();
    }

    pub(super) fn handle_resize_pending(&mut self, pending: Option<ResizePending>, now: Timestamp) {
        let resize = &mut self.resize;
        match (&resize.pending, &pending) {
            (_, None) => resize.event_at = None,
            (Some(ResizePending::Deferred { .. }), Some(ResizePending::Deferred { .. })) => {}
            (_, Some(ResizePending::Deferred { .. })) => resize.event_at = Some(after(now, DEFERRAL_EVENT_DELAY)),
            (before, Some(ResizePending::Infeasible { .. })) if *before != pending => resize.event_at = Some(now),
            (_, Some(ResizePending::Infeasible { .. })) => {}
        }
        resize.pending = pending;
    }

    pub(super) fn handle_resized(&mut self, Resized { to, containers, result }: Resized, now: Timestamp) {
        let resize = &mut self.resize;
        resize.call.end(result.is_ok(), RetryPolicy::POD_FAILURE, now);
        for name in containers {
            resize.sizes.actuated.containers.extend(to.containers.get(&name).map(|it| (name, it.clone())));
        }
        if to != resize.sizes.allocated {
            // The pod was resized again in the meantime, so this outcome is not worth showing.
            resize.call.skip_backoff();
        } else if let Some(message) = result.as_ref().err()
            && resize.error.replace(message.clone()).is_none()
        {
            self.queued.push(Action::warning(None, "ResizeError", format!("Pod resize error: {message}")));
        }
        if result.is_ok() {
            (resize.sizes.actuated.pod, resize.sizes.cgroup, resize.error) = (to.pod.clone(), to, None);
            if resize.sizes.are_equal() {
                let describe = |it: &Container| json!({"name": it.name, "resources": it.resources});
                let mut summary = json!({"containers": Vec::from_iter(self.pod.containers().iter().map(describe))});
                if !self.pod.init_containers().is_empty() {
                    summary["initContainers"] = self.pod.init_containers().iter().map(describe).collect();
                }
                self.queued.push(Action::normal(None, "ResizeCompleted", format!("Pod resize completed: {summary}")));
            } else {
                resize.sizes.cgroup.widen(&resize.sizes.allocated);
            }
        }
    }

    pub(super) fn report_pending_resize(&mut self, step: &mut PlanStep) {
        if self.resize.event_at.take_if(|time| step.reached(*time)).is_none() {
            return;
        }
        step.actions.extend(self.resize.pending.as_ref().map(|pending| match pending {
            ResizePending::Infeasible { message } => {
                Action::warning(None, "ResizeInfeasible", format!("Pod resize Infeasible: {message}"))
            }
            ResizePending::Deferred { message, .. } => {
                Action::warning(None, "ResizeDeferred", format!("Pod resize Deferred: {message}"))
            }
        }));
    }

    /// `Action::Prepare` widens the pod's cgroup, which must come before any container outgrows it.
    pub(super) fn is_widening_cgroup(&self) -> bool {
        (self.needs_prepare || self.preparation.in_progress) && !self.resize.sizes.are_equal()
    }

    /// Runs before any container is created, and only while the planner knows the runtime's state.
    pub(super) fn resize_containers(&mut self, step: &mut PlanStep) {
        let has_wide_cgroup = self.prepared && !self.is_widening_cgroup();
        let Resize { sizes, call, .. } = &mut self.resize;
        if sizes.are_equal() {
            return;
        }
        let (deadline, mut in_place, mut must_wait) = (after(step.now, self.pod.grace_period()), Vec::new(), false);
        for container in &mut self.containers {
            let name = container.name().to_owned();
            let Some((allocated, actuated)) =
                sizes.allocated.containers.get(&name).zip(sizes.actuated.containers.get_mut(&name))
            else {
                continue;
            };
            // A container with no limit of its own has the pod's.
            if allocated == actuated && sizes.allocated.pod == sizes.actuated.pod {
                continue;
            }
            match container.current.as_mut().filter(|run| run.exit().is_none()) {
                None if !container.creation.in_progress => actuated.clone_from(allocated),
                Some(run) if matches!(run.state, ContainerState::Running { .. }) && run.stop.is_none() => {
                    if !requires_restart(&container.spec, actuated, allocated) {
                        in_place.push((name, run.id.clone()));
                        continue;
                    }
                    if has_wide_cgroup {
                        run.request_stop(deadline, format!("Container {name} resize requires restart"), true);
                    }
                    must_wait = true;
                }
                _ => must_wait = true,
            }
        }
        if has_wide_cgroup && !must_wait && call.begin(step) {
            step.push(Action::Resize { from: Arc::new(sizes.actuated.apply(&self.pod)), containers: in_place });
        }
    }

    /// The conditions have no transition time yet.
    pub(super) fn resize_conditions(&self) -> Vec<(&'static str, PodCondition)> {
        let Resize { sizes, generation, error, pending, .. } = &self.resize;
        let condition = |reason: Option<&str>, message: Option<&String>| {
            let (reason, message) = (reason.map(str::to_owned), message.cloned());
            PodCondition { status: "True".to_owned(), reason, message, ..Default::default() }
        };
        let pending = pending.as_ref().map(|pending| match pending {
            ResizePending::Infeasible { message } => condition(Some("Infeasible"), Some(message)),
            ResizePending::Deferred { message, .. } => condition(Some("Deferred"), Some(message)),
        });
        let in_progress = (!sizes.are_equal()).then(|| PodCondition {
            observed_generation: *generation,
            ..condition(error.as_ref().map(|_| "Error"), error.as_ref())
        });
        let both = [(resize::PENDING, pending), (resize::IN_PROGRESS, in_progress)].into_iter();
        both.filter(|_| self.stage == Stage::Running).filter_map(|(name, it)| Some((name, it?))).collect()
    }
}

fn requires_restart(spec: &Container, actuated: &ResourceRequirements, allocated: &ResourceRequirements) -> bool {
    let mut policies = spec.resize_policy.iter().flatten();
    policies.any(|it| it.restart_policy == "RestartContainer" && resize::differ(actuated, allocated, &it.resource_name))
}
