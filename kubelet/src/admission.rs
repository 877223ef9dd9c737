//! Decides whether a new pod may run on this node: whether it is allowed, and whether it fits.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use mesolet_config::KubeletConfig;
use mesolet_network::host_ports;
use mesolet_pod::admission::{self, Allocatable, Decision, NodeFit, PODS, Rejection};
use mesolet_pod::requests::{CPU, MEMORY};
use mesolet_pod::{PodExt, PodUid, is_sidecar, selector, standard_node_labels, support, toleration};
use mesolet_podsource::Source;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::cluster::NodeCache;
use crate::pod_error::{PodError, Reason};
use crate::sync::WatchExt;
use crate::{MachineInfo, NodePolicy, api_pod, huge_pages, spec};

/// Each container costs memory in the kubelet and threads in the runtime, and none of its pod's limits covers those.
const MAX_CONTAINERS: usize = 100;

/// Rejects a pod while the node is short of memory, disk or process IDs.
pub(crate) type PressureCheck = Box<dyn Fn(&Pod) -> Result<(), PodError> + Send + Sync>;

pub(crate) struct Admitter {
    pub(crate) node_name: String,
    pub(crate) policy: NodePolicy,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) check_pressure: PressureCheck,
    /// `None` with no API server.
    pub(crate) node_cache: Option<Arc<NodeCache>>,
}

/// The other pods on the node, against whose requests and host ports a new pod must fit.
#[derive(Default)]
pub(crate) struct OtherPods<'a> {
    pub(crate) running: Vec<(&'a PodUid, &'a Pod)>,
    pub(crate) stopping: Vec<(&'a PodUid, &'a Pod)>,
    /// Orphans are still being stopped. Their specs are unknown, so they may hold any resource.
    pub(crate) has_running_orphans: bool,
    /// Pods were found on the node that no source has named yet.
    pub(crate) has_unnamed_pods: bool,
}

pub(crate) enum Admission {
    Decided {
        result: Result<(), PodError>,
        /// One message for each field of the pod that has no effect.
        ignored_fields: Vec<String>,
    },
    /// The pod is critical. It waits until these pods have been stopped for it.
    Preempt(Vec<PodUid>),
}

impl Admitter {
    /// `None` if the pod must wait, for another to stop or for the Node to be read. An `adopted` pod was running before this kubelet started.
    pub(crate) fn decide(&self, pod: &Pod, source: Source, adopted: bool, others: &OtherPods<'_>) -> Option<Admission> {
        let from_api_server = source == Source::ApiServer;
        let review = if from_api_server { support::review_from_api_server(pod) } else { support::review(pod) };
        let decided = |result| Some(Admission::Decided { result, ignored_fields: Vec::new() });
        let reject = |reason, message: &str| decided(Err(PodError::new(reason, message)));
        if from_api_server
            && !adopted
            && let Err(rejection) = admission::check_os(pod)
        {
            return decided(Err(rejection.into()));
        }
        // An earlier release may have started a pod without seeing a field that is now refused.
        let was_started = adopted && from_api_server;
        if !review.refusals.is_empty() && !was_started {
            let causes: Vec<_> = review.refusals.iter().map(ToString::to_string).collect();
            return reject(Reason::UnsupportedField, &causes.join("; "));
        }
        if adopted && !self.policy.readmit_adopted_pods {
            return decided(Ok(()));
        }
        let (settings, machine) = (self.settings.current(), self.machine.current());
        let is_scheduled = from_api_server || self.policy.scheduled_source == Some(source);
        let allowed = spec::admit(pod, source, is_scheduled, &settings.admission);
        if allowed.is_err() || adopted || from_api_server && api_pod::is_terminal(pod) {
            return decided(allowed);
        }
        if let Err(error) = spec::check_runtime_features(pod, &self.runtime.features()) {
            return decided(Err(error));
        }
        // Init containers that are not sidecars run one at a time, so they do not count.
        let count = pod.containers().len() + pod.init_containers().iter().filter(|init| is_sidecar(init)).count();
        if count > MAX_CONTAINERS {
            let cause = format!("the pod has {count} containers and sidecars, and at most {MAX_CONTAINERS} may run");
            return reject(Reason::TooManyContainers, &format!("{cause}; split it"));
        }
        let name = pod.full_name();
        if others.has_running_orphans || others.stopping.iter().any(|(_, other)| other.full_name() == name) {
            return None;
        }
        let cache = self.node_cache.as_ref().filter(|_| from_api_server);
        let node = cache.and_then(|cache| cache.get());
        let allocatable = allocatable(node.as_deref(), &machine, &settings);
        let fit = NodeFit {
            allocatable: &allocatable,
            matches_affinity: self.matches_affinity(pod, node.as_deref(), is_scheduled),
            tolerates_taints: node.as_deref().is_none_or(|node| tolerates_no_execute_taints(pod, node)),
        };
        let beside = |others: &[(&PodUid, &Pod)]| {
            let others = Vec::from_iter(others.iter().map(|(uid, other)| (Some(PodUid::clone(uid)), *other)));
            admission::decide(pod, fit, &others)
        };
        let decision = beside(&others.running);
        // A Mesos scheduler has checked the Node already, so its pods need not wait for the first list.
        let lacks_node = node.is_none() && self.policy.scheduled_source.is_none();
        if (lacks_node || decision != Decision::Admit) && cache.is_some_and(|cache| !cache.ensure_current()) {
            return None;
        }
        match decision {
            Decision::Reject(rejection) => return decided(Err(rejection.into())),
            Decision::Preempt(victims) => return Some(Admission::Preempt(victims)),
            Decision::Admit if others.stopping.is_empty() => {}
            Decision::Admit if beside(&[&others.running[..], &others.stopping].concat()) == Decision::Admit => {}
            Decision::Admit => return None,
        }
        if self.policy.check_host_listeners
            && let Err(taken) = host_ports::check_free(spec::port_mappings(pod), [].iter())
        {
            // A pod on the host's network may listen on ports that it does not declare.
            let may_end = others.has_unnamed_pods || others.stopping.iter().any(|(_, other)| other.uses_host_network());
            return if may_end { None } else { decided(Err(Rejection::host_port(taken).into())) };
        }
        let ignored_fields = review.warnings.iter().map(ToString::to_string).collect();
        Some(Admission::Decided { result: (self.check_pressure)(pod), ignored_fields })
    }

    /// With no Node, only a scheduler knows the labels by which it has placed its pods.
    fn matches_affinity(&self, pod: &Pod, node: Option<&Node>, is_scheduled: bool) -> bool {
        let (spec, name) = (pod.pod_spec(), &self.node_name);
        match node.and_then(|node| node.metadata.labels.as_ref()) {
            Some(labels) => selector::admits_node(spec, name, labels),
            None => is_scheduled || selector::admits_node(spec, name, &standard_node_labels(name)),
        }
    }
}

/// What the kubelet measures itself, and from the Node what others have added, such as extended resources.
fn allocatable(node: Option<&Node>, machine: &MachineInfo, settings: &KubeletConfig) -> Allocatable {
    let mut allocatable = node.map(Allocatable::of).unwrap_or_default();
    allocatable.set(PODS, machine.pod_capacity(settings));
    allocatable.set(CPU, machine.allocatable.cpus.0);
    allocatable.set(MEMORY, machine.allocatable.memory.0);
    allocatable.lists_huge_pages = true;
    for (resource, amount) in huge_pages::capacity() {
        allocatable.set(&resource, amount.whole());
    }
    allocatable
}

fn tolerates_no_execute_taints(pod: &Pod, node: &Node) -> bool {
    let mut taints =
        node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).filter(|it| it.effect == "NoExecute");
    taints.all(|it| toleration::tolerates(pod.pod_spec(), &it.key, it.value.as_deref().unwrap_or_default(), &it.effect))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use mesolet_pod::{Bytes, Millicpus};
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{Capacity, testing};

    fn pod(name: &str, mut container: Value, mut spec: Value) -> Pod {
        (container["name"], container["image"]) = (json!("c"), json!("i"));
        spec["containers"] = json!([container]);
        from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    fn requesting(name: &str, requests: Value) -> Pod {
        pod(name, json!({"resources": {"requests": requests}}), json!({}))
    }

    fn admitter(flags: &[(&str, &str)]) -> Admitter {
        let capacity = Capacity { cpus: Millicpus(1500), memory: Bytes(1 << 30) };
        Admitter {
            node_name: "node1".to_owned(),
            policy: NodePolicy { check_host_listeners: true, ..NodePolicy::default() },
            settings: watch::channel(Arc::new(testing::settings(flags))).1,
            machine: watch::channel(MachineInfo { capacity, allocatable: capacity, allocated: None }).1,
            runtime: Arc::new(mesolet_runtime::fake::FakeRuntime::default()),
            check_pressure: Box::new(|_| Ok(())),
            node_cache: None,
        }
    }

    fn with_node(node: Value) -> (Admitter, Arc<NodeCache>) {
        let cache = Arc::new(NodeCache::default());
        cache.store_if_newer(Arc::new(from_value(node).unwrap()));
        (Admitter { node_cache: Some(cache.clone()), ..admitter(&[]) }, cache)
    }

    fn outcome(admitter: &Admitter, pod: &Pod, running: &[&Pod], stopping: &[&Pod]) -> String {
        let uid = PodUid::new("other").unwrap();
        let [running, stopping] = [running, stopping].map(|pods| pods.iter().map(|pod| (&uid, *pod)).collect());
        match admitter.decide(pod, Source::ApiServer, false, &OtherPods { running, stopping, ..OtherPods::default() }) {
            None => "waits".to_owned(),
            Some(Admission::Preempt(victims)) => format!("preempts {}", victims.len()),
            Some(Admission::Decided { result: Ok(()), .. }) => "admitted".to_owned(),
            Some(Admission::Decided { result: Err(error), .. }) => error.reason_text().into_owned(),
        }
    }

    #[test]
    fn a_pod_is_rejected_for_a_running_pod_and_waits_for_a_stopping_one() {
        let (admitter, other) = (admitter(&[]), requesting("other", json!({"cpu": "750m", "memory": "512Mi"})));
        for (resource, exact, more) in [("cpu", "750m", "751m"), ("memory", "512Mi", "513Mi")] {
            let [exact, more] = [exact, more].map(|amount| requesting("p", json!({resource: amount})));
            assert_eq!(outcome(&admitter, &exact, &[&other], &[]), "admitted");
            assert_eq!(outcome(&admitter, &more, &[&other], &[]), format!("OutOf{resource}"));
            assert_eq!(outcome(&admitter, &more, &[], &[&other]), "waits");
        }
    }

    #[test]
    fn the_lower_of_max_pods_and_pods_per_core_applies() {
        let (idle, other) = (requesting("p", json!({})), requesting("other", json!({})));
        let (by_pods, by_cores) =
            (admitter(&[("max-pods", "1"), ("pods-per-core", "9")]), admitter(&[("pods-per-core", "1")]));
        assert_eq!(outcome(&by_pods, &idle, &[&other], &[]), "OutOfpods");
        assert_eq!(outcome(&by_cores, &idle, &[&other], &[]), "admitted");
        assert_eq!(outcome(&by_cores, &idle, &[&other, &other], &[]), "OutOfpods");
    }

    #[test]
    fn a_critical_pod_preempts_instead_of_being_rejected() {
        let container = json!({"resources": {"requests": {"cpu": "1"}}});
        let critical = pod("p", container, json!({"priorityClassName": "system-node-critical"}));
        assert_eq!(outcome(&admitter(&[]), &critical, &[&requesting("other", json!({"cpu": "1"}))], &[]), "preempts 1");
    }

    #[test]
    fn a_listener_on_the_host_keeps_out_a_new_pod_but_not_an_adopted_one_or_a_successor() {
        let (admitter, listener) = (admitter(&[]), TcpListener::bind("127.0.0.1:0").unwrap());
        let port = listener.local_addr().unwrap().port();
        let on = |ip| pod("p", json!({"ports": [{"containerPort": 80, "hostPort": port, "hostIP": ip}]}), json!({}));
        assert_eq!(outcome(&admitter, &on("0.0.0.0"), &[], &[]), "NodePorts");
        assert_eq!(outcome(&admitter, &on("127.0.0.2"), &[], &[]), "admitted");
        let on_host_network = pod("earlier", json!({}), json!({"hostNetwork": true}));
        assert_eq!(outcome(&admitter, &on("0.0.0.0"), &[], &[&on_host_network]), "waits");
        let adopted = admitter.decide(&on("0.0.0.0"), Source::ApiServer, true, &OtherPods::default());
        assert!(matches!(adopted, Some(Admission::Decided { result: Ok(()), .. })));
    }

    #[tokio::test(start_paused = true)]
    async fn the_node_rejects_a_pod_only_after_it_has_been_read_again() {
        let dongle = json!({"example.com/dongle": "1"});
        let with_dongle = |name| pod(name, json!({"resources": {"requests": dongle, "limits": dongle}}), json!({}));
        let selecting = pod("p", json!({}), json!({"nodeSelector": {"disk": "ssd"}}));
        for (node, pod, reason) in [
            (json!({"metadata": {"labels": {"disk": "hdd"}}}), &selecting, "NodeAffinity"),
            (json!({"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]}}), &with_dongle("p"), "TaintToleration"),
            (json!({"status": {"allocatable": dongle}}), &with_dongle("p"), "OutOfexample.com/dongle"),
        ] {
            let (admitter, cache) = with_node(node);
            assert_eq!(outcome(&admitter, pod, &[&with_dongle("other")], &[]), "waits");
            cache.finish_read();
            assert_eq!(outcome(&admitter, pod, &[&with_dongle("other")], &[]), reason);
        }
        let (admitter, _) = with_node(json!({"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}));
        assert_eq!(outcome(&admitter, &with_dongle("p"), &[], &[]), "admitted");
    }
}
