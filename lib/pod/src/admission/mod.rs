//! Whether a pod fits the node that it is bound to, by the upstream kubelet's rules and with its messages.
//!
//! The kubelet asks this of each new pod. The scheduler asks it of a pod that comes with `nodeName`, since such a pod
//! reaches its kubelet only once Mesos has room for it.

mod allocatable;
mod preemption;
#[cfg(test)]
mod tests;

use std::fmt;

use k8s_openapi::api::core::v1::Pod;

pub use self::allocatable::{Allocatable, PODS, allocatable_patch, is_huge_pages, requested, scalar_requests};
pub use self::preemption::{CRITICAL_PRIORITY, PREEMPT_ANNOTATION, is_critical, is_preempted, priority};
use crate::PodExt;
use crate::requests::{CPU, EPHEMERAL_STORAGE, MEMORY, host_ports};

/// What the caller knows of the node, and of how its labels and taints suit the pod.
#[derive(Clone, Copy)]
pub struct NodeFit<'a> {
    pub allocatable: &'a Allocatable,
    /// The node satisfies the pod's `nodeSelector` and required node affinity.
    pub matches_affinity: bool,
    /// The pod tolerates the node's `NoExecute` taints. Other taints concern only placement.
    pub tolerates_taints: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision<Victim> {
    Admit,
    /// The pod is critical, and fits once these pods have been stopped.
    Preempt(Vec<Victim>),
    Reject(Rejection),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub reason: RejectionReason,
    pub message: String,
}

/// Prints as the `reason` of the pod's status and event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RejectionReason {
    /// With the name of the resource.
    OutOf(String),
    NodeAffinity,
    NodePorts,
    TaintToleration,
    PodOSNotSupported,
    PodOSSelectorNodeLabelDoesNotMatch,
    UnexpectedAdmissionError,
}

impl fmt::Display for RejectionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOf(resource) => write!(f, "OutOf{resource}"),
            other => fmt::Debug::fmt(other, f),
        }
    }
}

const NO_FREE_PORTS: &str = "node(s) didn't have free ports for the requested pod ports";

impl Rejection {
    /// For a host port that is kept from the pod by something other than a pod of the node.
    pub fn host_port(cause: impl fmt::Display) -> Self {
        Self::predicate(RejectionReason::NodePorts, format_args!("{NO_FREE_PORTS}: {cause}"))
    }

    fn predicate(reason: RejectionReason, cause: impl fmt::Display) -> Self {
        Self { message: format!("Predicate {reason} failed: {cause}"), reason }
    }

    /// The `message` of the pod's status.
    pub fn status_message(&self) -> String {
        format!("Pod was rejected: {}", self.message)
    }
}

/// A resource of which the pod wants more than the other pods leave.
struct Shortage<'a> {
    resource: &'a str,
    requested: u64,
    used: u64,
    capacity: u64,
}

pub fn check_os(pod: &Pod) -> Result<(), Rejection> {
    let reject = |reason, cause| Err(Rejection { reason, message: format!("Failed to admit pod as {cause}") });
    let label = pod.metadata.labels.as_ref().and_then(|labels| labels.get("kubernetes.io/os"));
    if label.is_some_and(|os| os != "linux") {
        let cause = "the `kubernetes.io/os` label doesn't match node label";
        reject(RejectionReason::PodOSSelectorNodeLabelDoesNotMatch, cause)
    } else if pod.pod_spec().os.as_ref().is_some_and(|os| os.name != "linux") {
        reject(RejectionReason::PodOSNotSupported, "the OS field doesn't match node OS")
    } else {
        Ok(())
    }
}

/// Checks resources, node affinity, host ports and taints, and reports the first failure in that order. Each of the
/// `others` on the node comes with the name by which it may be preempted, or `None` if it may not be.
pub fn decide<Victim: Clone>(pod: &Pod, node: NodeFit, others: &[(Option<Victim>, &Pod)]) -> Decision<Victim> {
    let (shortages, mismatch) = (shortages(pod, node.allocatable, others), mismatch(pod, node, others));
    match (shortages.first(), mismatch) {
        (None, None) => Decision::Admit,
        (Some(Shortage { resource, requested, used, capacity }), _) if !is_critical(pod) => {
            let amounts = format!("requested: {requested}, used: {used}, capacity: {capacity}");
            let message = format!("Node didn't have enough resource: {resource}, {amounts}");
            Decision::Reject(Rejection { reason: RejectionReason::OutOf((*resource).to_owned()), message })
        }
        (_, Some(rejection)) => Decision::Reject(rejection),
        (Some(_), None) => {
            preemption::victims(pod, &shortages, others).map_or_else(Decision::Reject, Decision::Preempt)
        }
    }
}

fn shortages<'a, V>(pod: &'a Pod, allocatable: &Allocatable, others: &[(V, &Pod)]) -> Vec<Shortage<'a>> {
    let resources = [PODS, CPU, MEMORY, EPHEMERAL_STORAGE].into_iter().chain(scalar_requests(pod).into_keys());
    let shortage = |resource| {
        let (wanted, capacity) = (Some(requested(pod, resource)).filter(|it| *it > 0)?, allocatable.get(resource)?);
        let used = others.iter().map(|(_, other)| requested(other, resource)).fold(0, u64::saturating_add);
        (used.saturating_add(wanted) > capacity).then_some(Shortage { resource, requested: wanted, used, capacity })
    };
    resources.filter_map(shortage).collect()
}

/// The first failure that preemption cannot mend.
fn mismatch<V>(pod: &Pod, node: NodeFit, others: &[(V, &Pod)]) -> Option<Rejection> {
    let wanted = host_ports(pod);
    let mut taken = others.iter().flat_map(|(_, other)| host_ports(other));
    let (reason, cause) = if !node.matches_affinity {
        (RejectionReason::NodeAffinity, "node(s) didn't match Pod's node affinity/selector")
    } else if !wanted.is_empty() && taken.any(|taken| wanted.iter().any(|port| port.conflicts_with(&taken))) {
        (RejectionReason::NodePorts, NO_FREE_PORTS)
    } else if !node.tolerates_taints {
        (RejectionReason::TaintToleration, "node(s) had taints that the pod didn't tolerate")
    } else {
        return None;
    };
    Some(Rejection::predicate(reason, cause))
}
