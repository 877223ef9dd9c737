//! Decides which pods get the resources that their specs desire.

use std::cmp::Reverse;

use mesolet_pod::{PodBundle, PodExt, QosClass};

use crate::Capacity;
use crate::resize::{Grants, ResizePending, Room, requests_of};

/// A pod whose spec desires other resources than are allocated to it.
#[derive(Debug)]
pub(super) struct RequestedResize {
    pub(super) desired: PodBundle,
    /// Orders the requests by age.
    pub(super) position: i64,
}

/// Decides in upstream's order: first the pods that need no more room, then by priority, QoS class and age. `used` is
/// the sum of all allocated requests, and each request comes with its pod's.
pub(super) fn decide(
    mut requests: Vec<(&RequestedResize, Capacity)>,
    mut used: Capacity,
    allocatable: Capacity,
    grants: &Grants,
) -> Vec<(PodBundle, Result<(), ResizePending>)> {
    requests.sort_by_cached_key(|(request, allocated)| {
        let pod = request.desired.pod();
        let importance = (pod.pod_spec().priority.unwrap_or(0), QosClass::of(pod));
        (!allocated.covers(requests_of(pod)), Reverse(importance), request.position)
    });
    let mut decisions = Vec::new();
    for (RequestedResize { desired, .. }, allocated) in requests {
        let room = Room { allocatable, used: used - allocated, grant: grants.get(desired.uid()).copied() };
        let decision = room.check(allocated, requests_of(desired.pod()));
        if decision.is_ok() {
            used = room.used + requests_of(desired.pod());
        }
        decisions.push((desired.clone(), decision));
    }
    decisions
}
