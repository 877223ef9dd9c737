//! Which pods a node stops to make room for a critical pod.

use std::fmt::Write;

use k8s_openapi::api::core::v1::Pod;

use super::{Rejection, RejectionReason, Shortage, requested};
use crate::requests::{CPU, MEMORY};
use crate::{PodExt, QosClass};

pub const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// With this the scheduler has a pod's kubelet stop it for a critical pod. The value is the pod's UID, so that a copy
/// of the annotation on another pod means nothing.
pub const PREEMPT_ANNOTATION: &str = "k8s.mesosphere.io/preempt";

/// Only an API server resolves `priorityClassName`, so the two built-in classes are resolved here for other pods.
pub fn priority(pod: &Pod) -> i32 {
    pod.pod_spec().priority.unwrap_or(match pod.pod_spec().priority_class_name.as_deref() {
        Some("system-node-critical") => CRITICAL_PRIORITY + 1000,
        Some("system-cluster-critical") => CRITICAL_PRIORITY,
        _ => 0,
    })
}

pub fn is_critical(pod: &Pod) -> bool {
    priority(pod) >= CRITICAL_PRIORITY
}

/// Whether the pod has its [`PREEMPT_ANNOTATION`].
pub fn is_preempted(pod: &Pod) -> bool {
    let named = pod.metadata.annotations.as_ref().and_then(|all| all.get(PREEMPT_ANNOTATION));
    named.is_some() && named == pod.metadata.uid.as_ref()
}

/// How much of each resource has yet to be freed.
type Missing<'a> = Vec<(&'a str, u64)>;

/// Spares Guaranteed pods first, then Burstable ones. Within a class it takes the fewest pods, and then the smallest.
pub(super) fn victims<V: Clone>(
    pod: &Pod,
    shortages: &[Shortage],
    others: &[(Option<V>, &Pod)],
) -> Result<Vec<V>, Rejection> {
    let lacking = |it: &Shortage| it.used.saturating_add(it.requested) - it.capacity;
    let mut missing = Missing::from_iter(shortages.iter().map(|it| (it.resource, lacking(it))));
    let lower = others.iter().filter(|(_, other)| priority(other) < priority(pod));
    let mut candidates = Vec::from_iter(lower.filter_map(|(name, other)| Some((name.as_ref()?, *other))));
    let out_of_reach = without(&missing, candidates.iter().map(|(_, other)| *other));
    if !out_of_reach.is_empty() {
        return Err(cannot_free(&out_of_reach));
    }
    let mut victims = Vec::new();
    for class in [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort] {
        let mut of_class = Vec::from_iter(candidates.extract_if(.., |(_, other)| QosClass::of(other) == class));
        // This class gives up only what all pods of the lower classes together cannot.
        let mut share = without(&missing, candidates.iter().map(|(_, other)| *other));
        while !share.is_empty()
            && let Some(best) = closest(&share, of_class.iter().map(|(_, other)| *other))
        {
            let (name, victim) = of_class.swap_remove(best);
            (share, missing) = (without(&share, [victim].into_iter()), without(&missing, [victim].into_iter()));
            victims.push(name.clone());
        }
    }
    Ok(victims)
}

fn without<'a, 'p>(missing: &Missing<'a>, gone: impl Iterator<Item = &'p Pod> + Clone) -> Missing<'a> {
    let rest = |&(resource, amount): &(&'a str, u64)| {
        (resource, gone.clone().fold(amount, |rest, pod| rest.saturating_sub(requested(pod, resource))))
    };
    missing.iter().map(rest).filter(|(_, amount)| *amount > 0).collect()
}

/// The index of the pod that leaves the least missing, with each resource counted as a fraction.
fn closest<'p>(missing: &Missing, pods: impl Iterator<Item = &'p Pod>) -> Option<usize> {
    let rank = |pod: &Pod| {
        let left =
            |&(resource, amount): &(&str, u64)| amount.saturating_sub(requested(pod, resource)) as f64 / amount as f64;
        (missing.iter().map(|it| left(it).powi(2)).sum::<f64>(), [MEMORY, CPU].map(|resource| requested(pod, resource)))
    };
    let best = pods.map(rank).enumerate().min_by(|(_, a), (_, b)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    best.map(|(index, _)| index)
}

fn cannot_free(missing: &Missing) -> Rejection {
    let mut message =
        "Unexpected error while attempting to recover from admission failure: preemption: error finding a \
                       set of pods to preempt: no set of running pods found to reclaim resources: ["
            .to_owned();
    for (resource, amount) in missing {
        _ = write!(message, "(res: {resource}, q: {amount}), ");
    }
    Rejection { reason: RejectionReason::UnexpectedAdmissionError, message: message + "]" }
}
