//! A pod's quality-of-service class.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;

use crate::requests::{CPU, MEMORY, limit_in, request_in};
use crate::{PodExt, Quantity};

/// Ordered from the first to be evicted to the last. Prints as `status.qosClass` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl QosClass {
    /// If the pod has pod-level resources, only they count.
    pub fn of(pod: &Pod) -> Self {
        let pod_level = pod.pod_spec().resources.as_ref();
        let has_pod_level =
            [CPU, MEMORY].iter().any(|name| request_in(pod_level, name).or(limit_in(pod_level, name)).is_some());
        let deciding =
            if has_pod_level { vec![pod_level] } else { pod.all_containers().map(|c| c.resources.as_ref()).collect() };
        let amounts: Vec<(Quantity, Quantity)> = deciding
            .into_iter()
            .flat_map(|resources| [CPU, MEMORY].map(|name| (request_in(resources, name), limit_in(resources, name))))
            .map(|(request, limit)| (request.unwrap_or_default(), limit.unwrap_or_default()))
            .collect();
        if amounts.iter().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
            Self::BestEffort
        } else if amounts.iter().all(|(request, limit)| request == limit && !limit.is_zero()) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }
}

impl fmt::Display for QosClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_class_follows_cpu_and_memory_of_every_container() {
        let both = json!({"cpu": "1", "memory": "1Gi"});
        let exact = json!({"requests": both, "limits": both});
        let disk = json!({"requests": {"cpu": "0", "ephemeral-storage": "1Gi"}});
        for (spec, class) in [
            (json!({"containers": [{"resources": disk}]}), QosClass::BestEffort),
            (json!({"containers": [{"resources": exact}]}), QosClass::Guaranteed),
            (json!({"containers": [{"resources": exact}], "initContainers": [{}]}), QosClass::Burstable),
            (json!({"containers": [{}], "resources": exact}), QosClass::Guaranteed),
        ] {
            assert_eq!(QosClass::of(&serde_json::from_value(json!({"spec": spec})).unwrap()), class, "{spec}");
        }
    }
}
