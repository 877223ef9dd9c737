//! Chooses the pod to evict, and writes the eviction's message as upstream does.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use mesolet_config::{Choice, EvictionConfig, Signal};
use mesolet_daemon::tree::MAX_DEPTH;
use mesolet_pod::admission::{is_critical, priority};
use mesolet_pod::requests::{self, EPHEMERAL_STORAGE};
use mesolet_pod::{Bytes, PodBundle, PodExt, PodUid, Quantity};

use super::pressure::{self, Shortage};
use crate::PodReport;
use crate::pod_error::Reason;
use crate::stats::{PodUsage, disk_volumes};

const MIN_GRACE: Duration = Duration::from_secs(1);

/// The decision to fail a pod, with the reason `Evicted` or `Preempting`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Eviction {
    pub(crate) uid: PodUid,
    pub(crate) reason: Reason,
    pub(crate) message: String,
    pub(crate) grace: Duration,
    /// The cause is not the pod's own limit, so the pod gets the `DisruptionTarget` condition.
    pub(crate) disruption: bool,
    /// Upstream's name for the threshold or limit that was passed. Empty for a preemption.
    pub(crate) signal: &'static str,
}

impl Eviction {
    /// To make room for a critical pod.
    pub(crate) fn preemption(victim: &PodBundle) -> Self {
        let (message, grace) = ("Preempted in order to admit critical pod".to_owned(), victim.pod().grace_period());
        Self {
            uid: victim.uid().clone(),
            reason: Reason::Preempting,
            message,
            grace: grace.max(MIN_GRACE),
            disruption: true,
            signal: "",
        }
    }
}

/// A running pod, and its use of the resource that is short.
type Candidate = (Arc<PodReport>, PodUsage);

/// Pods that exceed their request go first; among them, those of lower priority; and then those with the largest
/// excess.
pub(super) fn for_shortage(shortage: &Shortage, pods: &[Candidate], settings: &EvictionConfig) -> Option<Eviction> {
    let resource = pressure::resource(shortage.signal);
    let requestable = [requests::MEMORY, EPHEMERAL_STORAGE].contains(&resource);
    let excess = |(report, usage): &Candidate| {
        let used = if usage.too_deep.is_empty() { usage.total } else { u64::MAX };
        i128::from(used) - i128::from(requests::pod_request(&report.pod, resource).whole())
    };
    let (victim, usage) = pods
        .iter()
        .filter(|(report, _)| !is_critical(&report.pod))
        // Requests alone may fill the pods' shared memory limit, so that signal evicts only pods above their request.
        .filter(|pod| shortage.signal != Signal::PodsMemory || excess(pod) > 0)
        .min_by_key(|pod| (requestable && excess(pod) <= 0, priority(&pod.0.pod), Reverse(excess(pod))))?;

    let show = |amount: u64| if requestable { Bytes(amount).to_string() } else { amount.to_string() };
    let in_kibibytes = |amount: u64| show(if requestable { amount & !1023 } else { amount });
    let (threshold, available) = (show(shortage.threshold), in_kibibytes(shortage.available));
    let mut message =
        format!("The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. ");
    for container in victim.pod.all_containers().filter(|_| requestable) {
        let (name, request) = (&container.name, requests::container_request(container, resource).unwrap_or_default());
        if let Some(used) = usage.containers.get(name).filter(|used| **used > request.whole()) {
            let amounts = format!("{}, request is {request}", in_kibibytes(*used));
            message += &format!("Container {name} was using {amounts}, has larger consumption of {resource}. ");
        }
    }
    let grace = match u64::try_from(settings.eviction_max_pod_grace_period) {
        _ if !shortage.soft => MIN_GRACE,
        Ok(max) => victim.pod.grace_period().min(Duration::from_secs(max)).max(MIN_GRACE),
        Err(_) => victim.pod.grace_period(),
    };
    Some(Eviction {
        uid: victim.uid.clone(),
        reason: Reason::Evicted,
        message,
        grace,
        disruption: true,
        signal: shortage.signal.name(),
    })
}

/// Evicts the pod if it uses more disk than one of its own limits allows.
pub(super) fn for_own_limit(report: &PodReport, usage: &PodUsage) -> Option<Eviction> {
    let (pod, pod_limit) = (&report.pod, requests::declared_limit(&report.pod, EPHEMERAL_STORAGE));
    let exceeded = |limit: Option<Quantity>, used: Option<&u64>| {
        limit.filter(|limit| !limit.is_zero() && used.is_some_and(|used| *used > limit.whole()))
    };
    let volume = disk_volumes(pod).find_map(|(name, limit)| {
        let limit = exceeded(limit, usage.volumes.get(name))?;
        Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "))
    });
    let whole = exceeded(pod_limit, Some(&usage.total))
        .map(|limit| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "));
    let container = pod.all_containers().find_map(|container| {
        let name = &container.name;
        let limit = exceeded(requests::container_limit(container, EPHEMERAL_STORAGE), usage.containers.get(name))?;
        Some(format!("Container {name} exceeded its local ephemeral storage limit \"{limit}\". "))
    });
    let unmeasured = disk_volumes(pod)
        .find(|(name, limit)| usage.too_deep.contains(*name) && (pod_limit.is_some() || limit.is_some()))
        .map(|(name, _)| format!("EmptyDir volume {name:?} is over {MAX_DEPTH} directories deep, so its usage cannot be held to a limit. "));
    let causes = [
        ("emptydirfs.limit", volume),
        ("ephemeralpodfs.limit", whole),
        ("ephemeralcontainerfs.limit", container),
        ("emptydirfs.limit", unmeasured),
    ];
    let cause = causes.into_iter().find_map(|(signal, message)| Some((signal, message?)));
    let (signal, message) = cause.filter(|_| !is_critical(pod))?;
    Some(Eviction {
        uid: report.uid.clone(),
        reason: Reason::Evicted,
        message,
        grace: MIN_GRACE,
        disruption: false,
        signal,
    })
}

#[cfg(test)]
mod tests {
    use mesolet_pod::admission::CRITICAL_PRIORITY;
    use serde_json::{Value, json};

    use super::*;
    use crate::Stage;
    use crate::testing::{self, settings};

    fn candidate(uid: &str, spec: Value, mebibytes: u64) -> Candidate {
        let (pod, total) = (Arc::new(serde_json::from_value(json!({"spec": spec})).unwrap()), mebibytes << 20);
        let report = PodReport { pod, ..testing::report(uid, Stage::Running) };
        (Arc::new(report), PodUsage { total, containers: [("main".to_owned(), total)].into(), ..PodUsage::default() })
    }

    fn too_deep(empty_dir: Value) -> Candidate {
        let (report, usage) =
            candidate("deep", json!({"containers": [], "volumes": [{"name": "v", "emptyDir": empty_dir}]}), 1);
        (report, PodUsage { too_deep: ["v".to_owned()].into(), ..usage })
    }

    #[test]
    fn a_volume_too_deep_to_measure_exceeds_any_limit() {
        let evict = |(report, usage): Candidate| for_own_limit(&report, &usage);
        assert!(evict(too_deep(json!({"sizeLimit": "1Ti"}))).unwrap().message.contains("directories deep"));
        assert_eq!(evict(too_deep(json!({}))), None);
    }

    #[test]
    fn a_pod_with_a_volume_too_deep_to_measure_is_evicted_first() {
        let pods = [candidate("large", json!({"containers": []}), 900), too_deep(json!({}))];
        assert_eq!(for_shortage(&shortage(Signal::NodeFs, false), &pods, &settings(&[])).unwrap().uid.as_str(), "deep");
    }

    fn requesting(uid: &str, request: &str, priority: i32, used: u64) -> Candidate {
        let main = json!({"name": "main", "resources": {"requests": {"memory": request}}});
        candidate(uid, json!({"priority": priority, "containers": [main]}), used)
    }

    fn shortage(signal: Signal, soft: bool) -> Shortage {
        Shortage { signal, soft, threshold: 100 << 20, available: 5000 }
    }

    #[test]
    fn pods_are_evicted_by_excess_and_priority_and_critical_ones_stay() {
        let order = |signal| {
            let mut pods = vec![
                requesting("within", "900Mi", -5, 800),
                requesting("critical", "1Mi", CRITICAL_PRIORITY, 900),
                requesting("important", "1Mi", 10, 500),
                requesting("just-over", "100Mi", 0, 110),
                requesting("far-over", "10Mi", 0, 50),
            ];
            let mut order = Vec::new();
            while let Some(eviction) = for_shortage(&shortage(signal, false), &pods, &settings(&[])) {
                pods.retain(|(report, _)| report.uid != eviction.uid);
                order.push(eviction.uid.to_string());
            }
            order
        };
        assert_eq!(order(Signal::Memory), ["far-over", "just-over", "important", "within"]);
        assert_eq!(order(Signal::PodsMemory), ["far-over", "just-over", "important"]);
        assert_eq!(order(Signal::Pids), ["within", "just-over", "far-over", "important"]);
    }

    fn evict(soft: bool, max_grace: &str) -> Eviction {
        let settings = settings(&[("eviction-max-pod-grace-period", max_grace)]);
        for_shortage(&shortage(Signal::Memory, soft), &[requesting("a", "10Mi", 0, 50)], &settings).unwrap()
    }

    #[test]
    fn an_eviction_has_upstreams_message() {
        assert_eq!(
            evict(false, "0").message,
            "The node was low on resource: memory. Threshold quantity: 100Mi, available: 4Ki. \
             Container main was using 50Mi, request is 10Mi, has larger consumption of memory. "
        );
    }

    #[test]
    fn only_a_soft_eviction_has_a_grace_period() {
        let graces = [(false, "20"), (true, "0"), (true, "20"), (true, "99"), (true, "-1")];
        assert_eq!(graces.map(|(soft, max)| evict(soft, max).grace.as_secs()), [1, 1, 20, 30, 30]);
    }

    #[test]
    fn the_message_names_the_disk_limit_that_the_pod_exceeds() {
        let limited = |name| json!({"name": name, "resources": {"limits": {"ephemeral-storage": "10Mi"}}});
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]);
        let message = |used, in_volume: u64| {
            let (report, mut usage) =
                candidate("a", json!({"containers": [limited("main"), limited("b")], "volumes": volumes}), used);
            usage.volumes.insert("v".to_owned(), in_volume << 20);
            for_own_limit(&report, &usage).map(|eviction| eviction.message).unwrap_or_default()
        };
        assert_eq!(message(10, 1), "");
        assert_eq!(message(10, 2), "Usage of EmptyDir volume \"v\" exceeds the limit \"1Mi\". ");
        assert_eq!(message(11, 1), "Container main exceeded its local ephemeral storage limit \"10Mi\". ");
        assert_eq!(message(21, 1), "Pod ephemeral local storage usage exceeds the total limit of containers 20Mi. ");
    }
}
