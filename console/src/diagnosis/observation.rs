//! What the kubelet has reported about a pod, through its task's status or through the API server.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_contract::{ContainerState, ContainerSummary, Redactor, StatusSummary, StatusUpdate};
use mesolet_pod::PodExt;

use crate::report::TimelineEntry;

/// An event that repeats is written at least every five minutes, and restarts are at most as far apart.
const MAX_EVENT_AGE: SignedDuration = SignedDuration::from_mins(11);

pub(crate) struct PodObservation<'a> {
    pub(super) now: Timestamp,
    pub(super) pod: &'a Pod,
    pub(super) node: &'a str,
    pub(super) summary: &'a StatusSummary,
    pub(super) ready: Option<bool>,
    /// When any container last exited.
    pub(crate) last_exit: Option<Timestamp>,
    /// The pod's Events, sorted by time. `None` if they were not read from an API server.
    pub(crate) events: Option<&'a [TimelineEntry]>,
    /// Whether fixes may suggest `kubectl`.
    pub(crate) has_api_server: bool,
    /// False for a finished pod whose node has removed its logs.
    pub(crate) has_logs: bool,
}

impl<'a> PodObservation<'a> {
    /// `None` if the status says nothing of the containers. It starts with no events, an API server, and logs.
    pub(crate) fn new(now: Timestamp, pod: &'a Pod, node: &'a str, status: &'a StatusUpdate) -> Option<Self> {
        let (summary, ready, last_exit) = (status.summary.as_ref()?, status.healthy, last_exit(pod));
        Some(Self { now, pod, node, summary, ready, last_exit, events: None, has_api_server: true, has_logs: true })
    }

    pub(super) fn spec(&self, container: &ContainerSummary) -> Option<&Container> {
        self.pod.all_containers().find(|spec| spec.name == container.name)
    }

    /// The latest matching event about a container, or about the pod itself, unless it is too old.
    pub(super) fn recent_event(
        &self,
        container: Option<&str>,
        matches: impl Fn(&TimelineEntry) -> bool,
    ) -> Option<&TimelineEntry> {
        let mut recent = self.events?.iter().rev().take_while(|it| self.now.duration_since(it.time) < MAX_EVENT_AGE);
        recent.find(|it| it.container.as_deref() == container && matches(it))
    }

    /// Where a container's logs can be read, as a phrase for a fix.
    pub(super) fn logs(&self, container: &ContainerSummary) -> String {
        let (pod, name) = (self.pod.full_name(), &container.name);
        if self.has_api_server {
            let restarted = container.state == ContainerState::Running && container.restarts > 0;
            let previous = if restarted { " --previous" } else { "" };
            format!("`kubectl logs -n {} {} -c {name}{previous}`", pod.namespace, pod.name)
        } else {
            format!("the files in /var/log/pods/{}_{}*/{name} on {}", pod.namespace, pod.name, self.node)
        }
    }
}

/// The status that the kubelet wrote to the API server. `None` until that has containers, or a reason for having none.
pub(crate) fn stored_status(pod: &Pod, redactor: &Redactor) -> Option<StatusUpdate> {
    let status = StatusUpdate::of_pod(pod, pod.status.as_ref()?, redactor);
    let summary = status.summary.as_ref()?;
    (!summary.containers.is_empty() || summary.reason.is_some()).then_some(status)
}

pub(crate) fn total_restarts(status: &StatusUpdate) -> u32 {
    status.summary.iter().flat_map(|summary| &summary.containers).map(|container| container.restarts).sum()
}

fn last_exit(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let ends = containers.filter_map(|it| it.last_state.as_ref()?.terminated.as_ref()?.finished_at.as_ref());
    ends.map(|time| time.0).max()
}
