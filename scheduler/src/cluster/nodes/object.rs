//! Reads the fields of a Node that the scheduler needs, and builds new Nodes and patches.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use mesolet_contract::annotations::{AGENT_ID, EXECUTOR_ID, RESTART_CORDON, RESTART_EXECUTOR, RESTART_PING};
use mesolet_network::cni::NetworkProblem;
use mesolet_placement::ATTRIBUTE_PREFIX;
use mesolet_pod::admission::allocatable_patch;
use mesolet_pod::{Bytes, Mebibytes, Millicpus, standard_node_labels};
use mesolet_proto::v1::{AgentId, ExecutorId};
use serde_json::{Value, json};

use super::saved::NodeSettings;
use crate::core::{AgentDescription, NotReady, NotReadyReason};

/// Marks the Nodes that this framework made.
pub const FRAMEWORK_ID: &str = "k8s.mesosphere.io/framework-id";
/// The framework's ConfigMap, as `NAMESPACE/NAME`. A scheduler that has lost the ConfigMap finds its Nodes by this.
pub const CONFIG_MAP: &str = "k8s.mesosphere.io/framework-config-map";
/// Marks a cordon as mesolet's own.
pub(crate) const MAINTENANCE: &str = "k8s.mesosphere.io/maintenance";

/// A node with no executor has no kube-proxy to take a load balancer's traffic.
pub(crate) const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The value of that label when the scheduler sets it, as opposed to an operator.
pub(crate) const IDLE_LABEL_VALUE: &str = "mesolet-idle";
pub(crate) const IDLE_REASON: &str = "NoExecutor";
const IDLE_MESSAGE: &str = "the Mesos agent is registered; an executor starts with its first pod";
const NO_KUBELET_MESSAGE: &str = "no kubelet reports on this Node";
const PRESSURE_CONDITIONS: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

/// The part of a Node that the scheduler keeps in memory.
#[derive(Clone, Debug)]
pub(crate) struct ObservedNode {
    pub(crate) node: Arc<mesolet_placement::Node>,
    pub(crate) uid: Option<String>,
    pub(crate) version: Option<String>,
    pub(crate) deleting: bool,
    pub(super) address: Option<IpAddr>,
    /// The API server puts the taint on every new Node, and the node lifecycle controller removes it.
    pub(crate) has_not_ready_taint: bool,
    has_network_conflict: bool,
    pub(crate) settings: NodeSettings,
    ready_condition: ReadyCondition,
    /// What `status.allocatable` needs to have the extended resources of the capacity.
    allocatable_patch: BTreeMap<String, Option<Quantity>>,
    agent: Option<AgentId>,
    executor: Option<ExecutorId>,
    /// The executor that an operator has asked to have replaced.
    pub(crate) executor_to_restart: Option<ExecutorId>,
    has_restart_cordon: bool,
    has_restart_ping: bool,
    pub(crate) framework: Option<String>,
    pub(crate) config_map: Option<String>,
}

/// The Node's `Ready` condition, as far as the scheduler needs to compare it with what it would write.
#[derive(Clone, Debug, PartialEq, Eq)]
enum ReadyCondition {
    Missing,
    /// As the scheduler writes it for a usable agent whose executor starts on demand.
    Idle,
    /// `False`, as the scheduler writes it.
    NoKubelet(NotReady),
    KubeletReady,
    /// `False` from the kubelet, or `Unknown` from the node lifecycle controller, with this message.
    KubeletNotReady(String),
}

impl ReadyCondition {
    fn of(node: &Node) -> Self {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let Some(ready) = conditions.find(|it| it.type_ == "Ready") else { return Self::Missing };
        let (reason, message) =
            (ready.reason.as_deref().unwrap_or_default(), || ready.message.clone().unwrap_or_default());
        match NotReadyReason::parse(reason) {
            Some(reason) => Self::NoKubelet(NotReady { reason, message: message() }),
            None if reason == IDLE_REASON => Self::Idle,
            None if ready.status == "True" => Self::KubeletReady,
            None => Self::KubeletNotReady(message()),
        }
    }
}

/// Identifies the Nodes that belong to this scheduler.
#[derive(Clone, Debug, Default)]
pub(crate) struct NodeOwner {
    /// `None` until a new framework has subscribed.
    pub(crate) framework: Option<String>,
    /// Earlier frameworks of this scheduler, whose Nodes it takes over.
    pub(crate) removed_frameworks: Vec<String>,
    pub(crate) config_map: String,
}

impl ObservedNode {
    pub(crate) fn of(node: &Node) -> Box<Self> {
        let annotation = |key| node.metadata.annotations.as_ref()?.get(key);
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Box::new(Self {
            node: Arc::new(mesolet_placement::Node::from_api(node)),
            uid: node.metadata.uid.clone(),
            version: node.metadata.resource_version.clone(),
            address: addresses.find(|it| it.type_ == "InternalIP").and_then(|it| it.address.parse().ok()),
            deleting: node.metadata.deletion_timestamp.is_some(),
            has_not_ready_taint: taints.any(|taint| taint.key == "node.kubernetes.io/not-ready"),
            has_network_conflict: conditions.any(|it| it.reason.as_deref() == Some(NetworkProblem::CONFLICT_REASON)),
            ready_condition: ReadyCondition::of(node),
            allocatable_patch: allocatable_patch(node),
            settings: settings(node),
            agent: annotation(AGENT_ID).map(AgentId::new),
            executor: annotation(EXECUTOR_ID).map(ExecutorId::new),
            has_restart_cordon: annotation(RESTART_CORDON).is_some(),
            has_restart_ping: annotation(RESTART_PING).is_some(),
            executor_to_restart: annotation(RESTART_EXECUTOR).map(ExecutorId::new),
            config_map: annotation(CONFIG_MAP).cloned(),
            framework: annotation(FRAMEWORK_ID).cloned(),
        })
    }

    /// `None` for a Node that this framework did not make.
    pub(crate) fn agent_of(&self, framework: &str) -> Option<&AgentId> {
        self.agent.as_ref().filter(|_| self.framework.as_deref() == Some(framework))
    }

    /// A merge patch, if the scheduler's labels or annotations are out of date. It leaves the operator's labels alone.
    pub(super) fn metadata_patch(&self, agent: &AgentId, info: &AgentDescription, owner: &NodeOwner) -> Option<Value> {
        let (wanted, present) = (labels(info), &self.node.labels);
        let stale = present.iter().filter(|(key, value)| is_own_label(key, value) && !wanted.contains_key(key));
        let differs =
            |key: &str, value: &str| present.get(key).is_none_or(|actual| actual != value && key != NO_LOAD_BALANCERS);
        let missing = wanted.iter().filter(|(key, value)| differs(key, value)).map(|(key, value)| (*key, Some(*value)));
        let changes: BTreeMap<_, _> = stale.map(|(key, _)| (key, None)).chain(missing).collect();
        // Until the master has listed its executors, the annotation is the best guess.
        let executor = info.executor.as_ref().or(self.executor.as_ref().filter(|_| !info.idle));
        let is_annotated = self.agent.as_ref() == Some(agent)
            && self.framework == owner.framework
            && self.executor.as_ref() == executor
            && self.config_map.as_ref() == Some(&owner.config_map);
        (!changes.is_empty() || !is_annotated).then(
            || json!({"metadata": {"uid": self.uid, "labels": changes, "annotations": annotations(agent, executor, owner)}}),
        )
    }

    /// A status patch that makes the capacity's extended resources allocatable, as a kubelet would.
    pub(super) fn extended_resources_patch(&self) -> Option<Value> {
        let patch = &self.allocatable_patch;
        (!patch.is_empty()).then(|| json!({"metadata": {"uid": self.uid}, "status": {"allocatable": patch}}))
    }

    /// A merge patch that removes what a killed `mesolet node restart` has left on a Node that is no longer cordoned. It
    /// would otherwise apply to the operator's next cordon.
    pub(super) fn abandoned_restart_patch(&self) -> Option<Value> {
        let is_abandoned = !self.node.is_cordoned() && (self.has_restart_cordon || self.executor_to_restart.is_some());
        let annotations = || json!({RESTART_CORDON: null, RESTART_EXECUTOR: null});
        is_abandoned.then(|| json!({"metadata": {"resourceVersion": self.version, "annotations": annotations()}}))
    }

    /// A merge patch that shows `mesolet node restart` that a scheduler is running.
    pub(super) fn ping_answer_patch(&self) -> Option<Value> {
        self.has_restart_ping.then(|| json!({"metadata": {"uid": self.uid, "annotations": {RESTART_PING: null}}}))
    }

    pub(super) fn has_ready_kubelet(&self) -> bool {
        self.ready_condition == ReadyCondition::KubeletReady
    }

    pub(super) fn has_unready_kubelet(&self) -> bool {
        matches!(self.ready_condition, ReadyCondition::KubeletNotReady(_))
    }

    /// The message of a `Ready` condition that is not `True`.
    pub(super) fn why_not_ready(&self) -> Option<&str> {
        match &self.ready_condition {
            ReadyCondition::NoKubelet(NotReady { message, .. }) | ReadyCondition::KubeletNotReady(message) => {
                Some(message)
            }
            ReadyCondition::Missing | ReadyCondition::Idle | ReadyCondition::KubeletReady => None,
        }
    }

    /// Whether the scheduler writes the status and renews the Lease: there is no kubelet, or it has yet to report.
    pub(super) fn lacks_kubelet(&self, info: &AgentDescription) -> bool {
        let has_reported =
            matches!(self.ready_condition, ReadyCondition::KubeletReady | ReadyCondition::KubeletNotReady(_));
        info.idle || (info.not_ready.is_some() && !has_reported)
    }

    /// A strategic merge patch for a Node that lacks a kubelet, unless it has that status. The writer adds the timestamps.
    pub(super) fn status_patch(&self, info: &AgentDescription, max_pods: u64) -> Option<Value> {
        let wanted = info.not_ready.clone().map_or(ReadyCondition::Idle, ReadyCondition::NoKubelet);
        let mut metadata = json!({"uid": self.uid});
        if !info.idle {
            // The kubelet may report at any moment, and its status must stay.
            metadata["resourceVersion"] = json!(self.version);
        }
        (self.ready_condition != wanted).then(|| {
            let mut status = status_without_kubelet(info, max_pods);
            // Its taint would keep away the pod that starts the next kubelet, which alone could clear it.
            if let Some(conditions) = status["conditions"].as_array_mut().filter(|_| self.has_network_conflict) {
                conditions.push(false_without_kubelet(NetworkProblem::CONFLICT_CONDITION));
            }
            json!({"metadata": metadata, "status": status})
        })
    }
}

/// Leaves out the labels and taints that follow from the state of the agent or the kubelet, since those come back
/// anyway.
fn settings(node: &Node) -> NodeSettings {
    let (spec, metadata) = (node.spec.clone().unwrap_or_default(), &node.metadata);
    let is_controller_taint = |key: &str| {
        ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"].iter().any(|prefix| key.starts_with(prefix))
            && key != "node.kubernetes.io/out-of-service"
    };
    let taints = spec.taints.into_iter().flatten().filter(|taint| !is_controller_taint(&taint.key));
    let (mut labels, standard) = (metadata.labels.clone().unwrap_or_default(), standard_node_labels(""));
    labels.retain(|key, value| !is_own_label(key, value) && !standard.contains_key(key));
    let in_maintenance = metadata.annotations.as_ref().is_some_and(|all| all.contains_key(MAINTENANCE));
    NodeSettings {
        pod_cidrs: spec.pod_cidrs.unwrap_or_else(|| Vec::from_iter(spec.pod_cidr)),
        unschedulable: spec.unschedulable == Some(true) && !in_maintenance,
        taints: taints.map(|taint| Taint { time_added: None, ..taint }).collect(),
        labels,
    }
}

fn is_own_label(key: &str, value: &str) -> bool {
    key.starts_with(ATTRIBUTE_PREFIX) || (key, value) == (NO_LOAD_BALANCERS, IDLE_LABEL_VALUE)
}

/// The API server would refuse the whole Node for one attribute that is not a valid label.
fn is_valid_label(key: &str, value: &str) -> bool {
    let is_valid = |text: &str| {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        text.len() <= 63
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
    };
    is_valid(key.split_once('/').map_or(key, |(_, name)| name)) && (value.is_empty() || is_valid(value))
}

fn labels(info: &AgentDescription) -> BTreeMap<&str, &str> {
    let valid = info.node.labels.iter().filter(|(key, value)| is_valid_label(key, value));
    valid.chain(info.idle.then_some((NO_LOAD_BALANCERS, IDLE_LABEL_VALUE))).collect()
}

/// In a patch, `None` removes an annotation.
fn annotations(
    agent: &AgentId,
    executor: Option<&ExecutorId>,
    owner: &NodeOwner,
) -> BTreeMap<&'static str, Option<String>> {
    let mut annotations = BTreeMap::from([
        (AGENT_ID, Some(agent.to_string())),
        (EXECUTOR_ID, executor.map(ToString::to_string)),
        (FRAMEWORK_ID, owner.framework.clone()),
        (CONFIG_MAP, Some(owner.config_map.clone())),
    ]);
    if executor.is_none() {
        // Its routes and its VXLAN device have gone with the executor, so other nodes must not count on them.
        annotations.insert(mesolet_network::PEER_ANNOTATION, None);
    }
    annotations
}

pub(super) fn new_node(
    agent: &AgentId,
    info: &AgentDescription,
    owner: &NodeOwner,
    saved: NodeSettings,
    max_pods: u64,
) -> Value {
    let NodeSettings { pod_cidrs, unschedulable, taints, labels: saved_labels } = saved;
    let mut labels = labels(info);
    for (key, value) in &saved_labels {
        if key == NO_LOAD_BALANCERS || !labels.contains_key(key.as_str()) {
            labels.insert(key, value);
        }
    }
    let mut annotations = annotations(agent, info.executor.as_ref(), owner);
    annotations.retain(|_, value| value.is_some());
    let metadata = json!({"name": info.node.name, "labels": labels, "annotations": annotations});
    let spec =
        json!({"podCIDR": pod_cidrs.first(), "podCIDRs": pod_cidrs, "unschedulable": unschedulable, "taints": taints});
    let mut status = status_without_kubelet(info, max_pods);
    if !info.idle && info.not_ready.is_none() {
        status["conditions"] = json!([]);
    }
    json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status})
}

fn status_without_kubelet(info: &AgentDescription, max_pods: u64) -> Value {
    let amounts = |(cpus, mem): (Millicpus, Mebibytes)| {
        let [mem, disk] = [mem, info.disk].map(|size| Bytes::from(size).to_string());
        json!({"cpu": cpus.to_string(), "memory": mem, "ephemeral-storage": disk, "pods": max_pods.to_string()})
    };
    let condition =
        |kind, status, reason, message| json!({"type": kind, "status": status, "reason": reason, "message": message});
    let mut conditions = PRESSURE_CONDITIONS.map(false_without_kubelet).to_vec();
    conditions.push(match &info.not_ready {
        Some(NotReady { reason, message }) => condition("Ready", "False", reason.as_str(), message.as_str()),
        None => condition("Ready", "True", IDLE_REASON, IDLE_MESSAGE),
    });
    json!({
        "capacity": amounts(info.capacity),
        "allocatable": amounts(info.allocatable),
        "conditions": conditions,
        "addresses": addresses(info),
        // Mesos may give the last kubelet's port to another framework.
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 0}},
    })
}

fn false_without_kubelet(kind: &str) -> Value {
    json!({"type": kind, "status": "False", "reason": IDLE_REASON, "message": NO_KUBELET_MESSAGE})
}

fn addresses(info: &AgentDescription) -> Vec<Value> {
    let internal = info.ip.map(|ip| json!({"type": "InternalIP", "address": ip}));
    internal.into_iter().chain([json!({"type": "Hostname", "address": info.node.name})]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarts_annotations_are_removed_only_from_an_uncordoned_node() {
        let patch = |annotations: Value, unschedulable: bool| {
            let node = json!({"metadata": {"name": "a", "annotations": annotations}, "spec": {"unschedulable": unschedulable}});
            ObservedNode::of(&serde_json::from_value(node).unwrap()).abandoned_restart_patch().is_some()
        };
        assert!(patch(json!({RESTART_CORDON: "true"}), false) && patch(json!({RESTART_EXECUTOR: "e"}), false));
        assert!(!patch(json!({RESTART_CORDON: "true"}), true) && !patch(json!({}), false));
    }

    #[test]
    fn a_ping_is_answered_on_a_cordoned_node_too() {
        let answer = |annotations: Value| {
            let node = json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": true}});
            ObservedNode::of(&serde_json::from_value(node).unwrap()).ping_answer_patch()
        };
        let patch = answer(json!({RESTART_PING: "true", RESTART_CORDON: "true"})).unwrap();
        assert_eq!(patch["metadata"]["annotations"], json!({RESTART_PING: null}));
        assert_eq!(answer(json!({RESTART_CORDON: "true"})), None);
    }

    #[test]
    fn a_node_written_by_an_earlier_release_names_its_framework_and_agent() {
        let stored: Node =
            serde_json::from_str(include_str!("../../../../integration/fixtures/df55a1e/api/node.json")).unwrap();
        let annotations = stored.metadata.annotations.clone().unwrap();
        let agent = AgentId::new(&annotations["k8s.mesosphere.io/agent-id"]);
        assert_eq!(ObservedNode::of(&stored).agent_of(&annotations["k8s.mesosphere.io/framework-id"]), Some(&agent));
    }
}
