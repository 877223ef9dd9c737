//! Which pod to evict, and in what words. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use mesolet_config::EvictionConfig;
use mesolet_daemon::tree::MAX_DEPTH;
use mesolet_pod::requests::{self, EPHEMERAL_STORAGE};
use mesolet_pod::{Bytes, PodExt, PodUid, Quantity};

use super::Eviction;
use super::pressure::Shortage;
use super::thresholds::Signal;

const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const IMMEDIATE: Duration = Duration::from_secs(1);

/// A pod, and how much it uses of one resource.
pub(crate) struct Consumer {
    pub(super) uid: PodUid,
    pub(super) pod: Arc<Pod>,
    pub(super) total: u64,
    pub(crate) containers: BTreeMap<String, u64>,
    pub(crate) volumes: BTreeMap<String, u64>,
    /// Volumes that could not be measured to the bottom. They count as holding more than any limit or request.
    pub(super) too_deep: BTreeSet<String>,
}

/// With no API server nothing turns a class into a number, so the two built-in classes are known here.
fn priority(pod: &Pod) -> i32 {
    pod.pod_spec().priority.unwrap_or(match pod.pod_spec().priority_class_name.as_deref() {
        Some("system-node-critical") => CRITICAL_PRIORITY + 1000,
        Some("system-cluster-critical") => CRITICAL_PRIORITY,
        _ => 0,
    })
}

pub(super) fn is_critical(pod: &Pod) -> bool {
    priority(pod) >= CRITICAL_PRIORITY
}

/// Pods over their request go first, then those of lower priority, then those furthest over.
pub(super) fn for_shortage(shortage: &Shortage, consumers: &[Consumer], settings: &EvictionConfig) -> Option<Eviction> {
    let resource = super::thresholds::resource(shortage.signal);
    let requestable = [requests::MEMORY, EPHEMERAL_STORAGE].contains(&resource);
    let used = |of: &Consumer| if of.too_deep.is_empty() { of.total } else { u64::MAX };
    let excess = |of: &Consumer| i128::from(used(of)) - i128::from(requests::pod_request(&of.pod, resource).whole());
    let victim = consumers
        .iter()
        .filter(|consumer| !is_critical(&consumer.pod))
        // Requests may add up to the whole ceiling, and a pod that keeps to its own has done nothing wrong.
        .filter(|consumer| shortage.signal != Signal::PodsMemory || excess(consumer) > 0)
        .min_by_key(|consumer| {
            (requestable && excess(consumer) <= 0, priority(&consumer.pod), Reverse(excess(consumer)))
        })?;

    let show = |amount: u64| if requestable { Bytes(amount).to_string() } else { amount.to_string() };
    let in_kibibytes = |amount: u64| show(if requestable { amount & !1023 } else { amount });
    let (threshold, available) = (show(shortage.threshold), in_kibibytes(shortage.available));
    let mut message =
        format!("The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. ");
    for container in victim.pod.all_containers().filter(|_| requestable) {
        let (name, request) = (&container.name, requests::container_request(container, resource).unwrap_or_default());
        if let Some(used) = victim.containers.get(name).filter(|used| **used > request.whole()) {
            let used = in_kibibytes(*used);
            _ = write!(
                message,
                "Container {name} was using {used}, request is {request}, has larger consumption of {resource}. "
            );
        }
    }
    let grace = match u64::try_from(settings.eviction_max_pod_grace_period) {
        _ if !shortage.soft => IMMEDIATE,
        Ok(most) => victim.pod.grace_period().min(Duration::from_secs(most)).max(IMMEDIATE),
        Err(_) => victim.pod.grace_period(),
    };
    Some(Eviction { uid: victim.uid.clone(), message, grace, disruption: true })
}

/// The pod's `emptyDir` volumes on disk, with their size limits. The kernel holds those in memory to theirs.
pub(super) fn disk_volumes(pod: &Pod) -> impl Iterator<Item = (&str, Option<Quantity>)> {
    pod.pod_spec().volumes.iter().flatten().filter_map(|volume| {
        let dir = volume.empty_dir.as_ref().filter(|dir| dir.medium.as_deref().unwrap_or_default().is_empty())?;
        let limit = dir.size_limit.as_ref().and_then(|limit| Quantity::try_from(limit).ok());
        Some((volume.name.as_str(), limit.filter(|limit| !limit.is_zero())))
    })
}

/// For a pod that uses more disk than one of its own limits allows.
pub(super) fn for_own_limit(consumer: &Consumer) -> Option<Eviction> {
    let pod = &consumer.pod;
    let passed = |limit: Option<Quantity>, used: Option<&u64>| {
        limit.filter(|limit| !limit.is_zero() && used.is_some_and(|used| *used > limit.whole()))
    };
    let volume = disk_volumes(pod).find_map(|(name, limit)| {
        let limit = passed(limit, consumer.volumes.get(name))?;
        Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "))
    });
    let whole = passed(requests::declared_limit(pod, EPHEMERAL_STORAGE), Some(&consumer.total))
        .map(|limit| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "));
    let container = pod.all_containers().find_map(|container| {
        let name = &container.name;
        let limit = passed(requests::container_limit(container, EPHEMERAL_STORAGE), consumer.containers.get(name))?;
        Some(format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". "))
    });
    let has_limit = requests::declared_limit(pod, EPHEMERAL_STORAGE).is_some();
    let unmeasured = disk_volumes(pod)
        .find(|(name, limit)| consumer.too_deep.contains(*name) && (has_limit || limit.is_some()))
        .map(|(name, _)| format!("EmptyDir volume {name:?} is over {MAX_DEPTH} directories deep, so its usage cannot be held to a limit. "));
    let message = volume.or(whole).or(container).or(unmeasured).filter(|_| !is_critical(pod))?;
    Some(Eviction { uid: consumer.uid.clone(), message, grace: IMMEDIATE, disruption: false })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::reclaim::tests::settings;

    fn consumer(uid: &str, spec: Value, mebibytes: u64) -> Consumer {
        let (pod, total) = (Arc::new(serde_json::from_value(json!({"spec": spec})).unwrap()), mebibytes << 20);
        let containers = [("main".to_owned(), total)].into();
        Consumer {
            uid: PodUid::new(uid).unwrap(),
            pod,
            total,
            containers,
            volumes: BTreeMap::new(),
            too_deep: BTreeSet::new(),
        }
    }

    #[test]
    fn a_volume_too_deep_to_measure_is_over_any_limit() {
        let deep = |volume: Value| Consumer {
            too_deep: ["v".to_owned()].into(),
            ..consumer("deep", json!({"containers": [], "volumes": [{"name": "v", "emptyDir": volume}]}), 1)
        };
        assert!(for_own_limit(&deep(json!({"sizeLimit": "1Ti"}))).unwrap().message.contains("directories deep"));
        assert_eq!(for_own_limit(&deep(json!({}))), None);
        let pods = [consumer("large", json!({"containers": []}), 900), deep(json!({}))];
        assert_eq!(for_shortage(&shortage(Signal::NodeFs, false), &pods, &settings(&[])).unwrap().uid.as_str(), "deep");
    }

    fn asking(uid: &str, request: &str, priority: i32, used: u64) -> Consumer {
        let main = json!({"name": "main", "resources": {"requests": {"memory": request}}});
        consumer(uid, json!({"priority": priority, "containers": [main]}), used)
    }

    fn shortage(signal: Signal, soft: bool) -> Shortage {
        Shortage { signal, soft, threshold: 100 << 20, available: 5000 }
    }

    #[test]
    fn pods_go_by_excess_over_their_request_then_priority_and_critical_ones_stay() {
        let order = |signal| {
            let mut pods = vec![
                asking("within", "900Mi", -5, 800),
                asking("critical", "1Mi", CRITICAL_PRIORITY, 900),
                asking("important", "1Mi", 10, 500),
                asking("just-over", "100Mi", 0, 110),
                asking("far-over", "10Mi", 0, 50),
            ];
            let mut order = Vec::new();
            while let Some(eviction) = for_shortage(&shortage(signal, false), &pods, &settings(&[])) {
                pods.retain(|pod| pod.uid != eviction.uid);
                order.push(eviction.uid.to_string());
            }
            order
        };
        assert_eq!(order(Signal::Memory), ["far-over", "just-over", "important", "within"]);
        assert_eq!(order(Signal::PodsMemory), ["far-over", "just-over", "important"]);
        assert_eq!(order(Signal::Pids), ["within", "just-over", "far-over", "important"]);
    }

    #[test]
    fn an_eviction_has_upstreams_words_and_only_a_soft_one_has_grace() {
        let evict = |soft, most| {
            let settings = settings(&[("eviction-max-pod-grace-period", most)]);
            for_shortage(&shortage(Signal::Memory, soft), &[asking("a", "10Mi", 0, 50)], &settings).unwrap()
        };
        assert_eq!(
            evict(false, "0").message,
            "The node was low on resource: memory. Threshold quantity: 100Mi, available: 4Ki. \
             Container main was using 50Mi, request is 10Mi, has larger consumption of memory. "
        );
        let graces = [(false, "20"), (true, "0"), (true, "20"), (true, "99"), (true, "-1")];
        assert_eq!(graces.map(|(soft, most)| evict(soft, most).grace.as_secs()), [1, 1, 20, 30, 30]);
    }

    #[test]
    fn each_limit_of_a_pods_own_disk_use_is_named_when_passed() {
        let limited = |name| json!({"name": name, "resources": {"limits": {"ephemeral-storage": "10Mi"}}});
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]);
        let message = |used, in_volume: u64| {
            let mut pod =
                consumer("a", json!({"containers": [limited("main"), limited("b")], "volumes": volumes}), used);
            pod.volumes.insert("v".to_owned(), in_volume << 20);
            for_own_limit(&pod).map(|eviction| eviction.message).unwrap_or_default()
        };
        assert_eq!(message(10, 1), "");
        assert_eq!(message(10, 2), "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\". ");
        assert_eq!(message(11, 1), "Container main exceeded its local ephemeral storage limit \"10Mi\". ");
        assert_eq!(message(21, 1), "Pod ephemeral local storage usage exceeds the total limit of containers 20Mi. ");
    }
}
