//! In-place resize: a pod's resources as a value, and whether the node can take a new size.
//!
//! As upstream, a pod has three sizes. Its spec has the *desired* one, `pods` accepts that as the *allocated* one, and
//! the planner then makes it the *actuated* one. A worker sees only the pod with its allocated resources.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use mesolet_pod::requests::{CPU, MEMORY, pod_request};
use mesolet_pod::{PodBundle, PodExt, PodUid, Quantity};
use serde::{Deserialize, Serialize};

use crate::{Capacity, api_pod};

// The types of the conditions that a pod has during a resize.
pub(crate) const PENDING: &str = "PodResizePending";
pub(crate) const IN_PROGRESS: &str = "PodResizeInProgress";

/// The most that each pod may request, on a machine whose resources the kubelet's caller must first obtain from someone
/// else. A pod with no entry is limited only by the node.
pub type Grants = BTreeMap<PodUid, Capacity>;

/// What a pod's grant must cover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PodRequests {
    /// The greater of the allocated and the actuated requests.
    pub in_use: Capacity,
    /// The requests of a resize that is `Deferred`.
    pub deferred: Option<Capacity>,
}

/// Why the desired resources are not allocated. These are the reasons of the condition `PodResizePending`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ResizePending {
    Infeasible { message: String },
    Deferred { message: String, requests: Capacity },
}

/// The requests and limits of a pod and its containers. This is part of the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PodResources {
    pub(crate) pod: ResourceRequirements,
    pub(crate) containers: BTreeMap<String, ResourceRequirements>,
}

impl PodResources {
    pub(crate) fn of(pod: &Pod) -> Self {
        let containers = pod.all_containers().map(|it| (it.name.clone(), it.resources.clone().unwrap_or_default()));
        Self { pod: pod.pod_spec().resources.clone().unwrap_or_default(), containers: containers.collect() }
    }

    /// What the pod's status shows of the containers that have started, and what its spec says of the rest.
    pub(crate) fn of_status(pod: &Pod) -> Self {
        let mut resources = Self::of(pod);
        for status in api_pod::container_statuses(pod.status.as_ref()) {
            if let Some((known, shown)) = resources.containers.get_mut(&status.name).zip(status.resources.as_ref()) {
                known.clone_from(shown);
            }
        }
        resources
    }

    /// The pod with these resources.
    pub(crate) fn apply(&self, pod: &Pod) -> Pod {
        let mut pod = pod.clone();
        let spec = pod.spec.get_or_insert_default();
        spec.resources = Some(self.pod.clone()).filter(|it| *it != ResourceRequirements::default());
        for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
            container.resources = self.containers.get(&container.name).cloned().or(container.resources.take());
        }
        pod
    }

    /// Raises each request and limit to the one in `other`. A limit that either lacks is removed.
    pub(crate) fn widen(&mut self, other: &Self) {
        widen(&mut self.pod, &other.pod);
        for (name, resources) in &mut self.containers {
            if let Some(other) = other.containers.get(name) {
                widen(resources, other);
            }
        }
    }

    /// The pod with these resources, or `None` if it has them already.
    pub(crate) fn revert(&self, desired: &PodBundle) -> Option<PodBundle> {
        (*self != Self::of(desired.pod()))
            .then(|| PodBundle::new(desired.uid().clone(), self.apply(desired.pod()), <_>::default()))
    }
}

fn widen(resources: &mut ResourceRequirements, other: &ResourceRequirements) {
    for (name, amount) in other.requests.iter().flatten() {
        raise(resources.requests.get_or_insert_default().entry(name.clone()).or_insert(amount.clone()), amount);
    }
    if let Some(limits) = &mut resources.limits {
        limits.retain(|name, limit| {
            let other = other.limits.as_ref().and_then(|limits| limits.get(name));
            other.inspect(|other| raise(limit, other)).is_some()
        });
    }
}

fn raise(amount: &mut ApiQuantity, to: &ApiQuantity) {
    if parse(amount) < parse(to) {
        amount.clone_from(to);
    }
}

fn parse(amount: &ApiQuantity) -> Option<Quantity> {
    amount.try_into().ok()
}

/// Whether the request or the limit of one resource has another value, however it is spelt.
pub(crate) fn differ(a: &ResourceRequirements, b: &ResourceRequirements, resource: &str) -> bool {
    let amounts =
        |it: &ResourceRequirements| [&it.requests, &it.limits].map(|list| parse(list.as_ref()?.get(resource)?));
    amounts(a) != amounts(b)
}

pub(crate) fn requests_of(pod: &Pod) -> Capacity {
    Capacity { cpus: pod_request(pod, CPU).millicpus(), memory: pod_request(pod, MEMORY).bytes() }
}

/// What a pod's desired requests must fit in.
pub(crate) struct Room {
    pub(crate) allocatable: Capacity,
    /// The requests of the other pods.
    pub(crate) used: Capacity,
    pub(crate) grant: Option<Capacity>,
}

impl Room {
    /// Only a request that rises above the `allocated` one is checked. The first two messages are upstream's.
    pub(crate) fn check(&self, allocated: Capacity, desired: Capacity) -> Result<(), ResizePending> {
        type Amount = fn(Capacity) -> u64;
        let amounts: [(&str, Amount); 2] = [(MEMORY, |it| it.memory.0), (CPU, |it| it.cpus.0)];
        let rising = Vec::from_iter(amounts.into_iter().filter(|(_, of)| of(desired) > of(allocated)));
        if let Some((name, of)) = rising.iter().find(|(_, of)| of(desired) > of(self.allocatable)) {
            let amounts = format!("requested: {}, capacity: {}", of(desired), of(self.allocatable));
            return Err(ResizePending::Infeasible {
                message: format!("Node didn't have enough capacity: {name}, {amounts}"),
            });
        }
        for (name, of) in rising {
            let (requested, used, capacity) = (of(desired), of(self.used), of(self.allocatable));
            let message = if used.saturating_add(requested) > capacity {
                format!(
                    "Node didn't have enough resource: {name}, requested: {requested}, used: {used}, capacity: {capacity}"
                )
            } else if let Some(granted) = self.grant.map(of).filter(|granted| requested > *granted) {
                format!("Waiting for an offer of more {name}: requested: {requested}, granted: {granted}")
            } else {
                continue;
            };
            return Err(ResizePending::Deferred { message, requests: desired });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::{Bytes, Millicpus};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn resources(main: Value) -> PodResources {
        PodResources { containers: [("main".to_owned(), from_value(main).unwrap())].into(), ..Default::default() }
    }

    #[test]
    fn widening_takes_the_greater_amounts_and_keeps_only_the_limits_that_both_have() {
        let mut wide = resources(json!({"requests": {"cpu": "1"}, "limits": {"cpu": "2", "memory": "1Gi"}}));
        wide.widen(&resources(json!({"requests": {"cpu": "900m", "memory": "1Mi"}, "limits": {"memory": "2000Mi"}})));
        assert_eq!(wide, resources(json!({"requests": {"cpu": "1", "memory": "1Mi"}, "limits": {"memory": "2000Mi"}})));
    }

    #[test]
    fn another_spelling_is_no_difference() {
        let limit = |memory| from_value(json!({"limits": {"memory": memory}})).unwrap();
        assert!(!differ(&limit("1Ki"), &limit("1024"), MEMORY) && differ(&limit("1Ki"), &limit("1000"), MEMORY));
    }

    #[test]
    fn only_a_rise_must_fit_the_node_the_other_pods_and_the_grant() {
        let cpus = |cpus| Capacity { cpus: Millicpus(cpus), memory: Bytes(0) };
        let room = Room { allocatable: cpus(1000), used: cpus(400), grant: Some(cpus(500)) };
        let outcome = |allocated, desired| match room.check(cpus(allocated), cpus(desired)) {
            Ok(()) => String::new(),
            Err(ResizePending::Infeasible { message }) => format!("Infeasible: {message}"),
            Err(ResizePending::Deferred { message, .. }) => message,
        };
        assert_eq!([outcome(100, 500), outcome(2000, 1500)], ["", ""]);
        assert_eq!(outcome(100, 600), "Waiting for an offer of more cpu: requested: 600, granted: 500");
        assert_eq!(
            outcome(100, 601),
            "Node didn't have enough resource: cpu, requested: 601, used: 400, capacity: 1000"
        );
        assert_eq!(
            outcome(100, 1001),
            "Infeasible: Node didn't have enough capacity: cpu, requested: 1001, capacity: 1000"
        );
    }
}
