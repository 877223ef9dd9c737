//! What the scheduler writes into a Node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use mesolet_contract::annotations::AGENT_ID;
use mesolet_pod::{Bytes, Mebibytes, Millicpus};
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use crate::core::AgentFacts;
use crate::place::ATTRIBUTE_PREFIX;

/// Marks the Nodes that this framework made.
pub const FRAMEWORK_ID: &str = "k8s.mesosphere.io/framework-id";

/// A node with no executor has no kube-proxy to take a load balancer's traffic.
const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Tells the label from the same one set by an operator.
const WHILE_IDLE: &str = "mesolet-idle";
const IDLE_REASON: &str = "NoExecutor";
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

fn annotation<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

/// `None` for a Node that this framework did not make.
pub(super) fn agent_of(node: &Node, framework: &str) -> Option<AgentId> {
    annotation(node, AGENT_ID).filter(|_| annotation(node, FRAMEWORK_ID) == Some(framework)).map(AgentId::new)
}

/// The API server taints every new Node, and a controller lifts that.
pub(super) fn is_unready(node: &Node) -> bool {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .any(|taint| taint.key == "node.kubernetes.io/not-ready")
}

/// The API server would refuse the whole Node for one attribute that is no label.
fn is_label(key: &str, value: &str) -> bool {
    let fits = |text: &str| {
        let plain = |c: char| c.is_ascii_alphanumeric();
        text.len() <= 63
            && text.starts_with(plain)
            && text.ends_with(plain)
            && text.chars().all(|c| plain(c) || "-_.".contains(c))
    };
    fits(key.split_once('/').map_or(key, |(_, name)| name)) && (value.is_empty() || fits(value))
}

fn labels(facts: &AgentFacts) -> BTreeMap<&str, &str> {
    let own = facts.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    own.filter(|(key, value)| is_label(key, value))
        .chain(facts.idle.then_some((NO_LOAD_BALANCERS, WHILE_IDLE)))
        .collect()
}

pub(super) fn new(agent: &AgentId, facts: &AgentFacts, framework: &str, max_pods: u64) -> Value {
    let annotations = json!({AGENT_ID: agent.as_str(), FRAMEWORK_ID: framework});
    let metadata = json!({"name": facts.name, "labels": labels(facts), "annotations": annotations});
    let status = facts.idle.then(|| idle_status(facts, max_pods));
    json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
}

/// A merge patch, if the labels or the agent's ID are not as they should be. Other labels are the operator's.
pub(super) fn metadata_patch(node: &Node, agent: &AgentId, facts: &AgentFacts) -> Option<Value> {
    let (wanted, none) = (labels(facts), BTreeMap::new());
    let present = node.metadata.labels.as_ref().unwrap_or(&none);
    let is_ours =
        |key: &str, value: &str| key.starts_with(ATTRIBUTE_PREFIX) || (key, value) == (NO_LOAD_BALANCERS, WHILE_IDLE);
    let stale = present.iter().filter(|(key, value)| is_ours(key, value) && !wanted.contains_key(key.as_str()));
    let differs = |key: &str, value: &str| present.get(key).is_none_or(|has| has != value && key != NO_LOAD_BALANCERS);
    let missing = wanted.iter().filter(|(key, value)| differs(key, value)).map(|(key, value)| (*key, Some(*value)));
    let changes: BTreeMap<_, _> = stale.map(|(key, _)| (key.as_str(), None)).chain(missing).collect();
    (!changes.is_empty() || annotation(node, AGENT_ID) != Some(agent.as_str())).then(|| {
        json!({"metadata": {"uid": node.metadata.uid, "labels": changes, "annotations": {AGENT_ID: agent.as_str()}}})
    })
}

/// A strategic merge patch, if the Node of an agent with no executor does not say so. Times are the writer's to add.
pub(super) fn idle_status_patch(node: &Node, facts: &AgentFacts, max_pods: u64) -> Option<Value> {
    let conditions = node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let says_so = conditions.iter().any(|it| it.type_ == "Ready" && it.reason.as_deref() == Some(IDLE_REASON));
    (!says_so).then(|| json!({"metadata": {"uid": node.metadata.uid}, "status": idle_status(facts, max_pods)}))
}

fn idle_status(facts: &AgentFacts, max_pods: u64) -> Value {
    let amounts = |(cpus, mem): (Millicpus, Mebibytes)| {
        let [mem, disk] = [mem, facts.disk].map(|size| Bytes::from(size).to_string());
        json!({"cpu": cpus.to_string(), "memory": mem, "ephemeral-storage": disk, "pods": max_pods.to_string()})
    };
    let message = "the Mesos agent is registered; an executor starts with its first pod";
    let condition = |kind, status| json!({"type": kind, "status": status, "reason": IDLE_REASON, "message": message});
    let conditions: Vec<_> =
        PRESSURES.iter().map(|kind| condition(*kind, "False")).chain([condition("Ready", "True")]).collect();
    let internal = facts.ip.map(|ip| json!({"type": "InternalIP", "address": ip}));
    let addresses: Vec<_> = internal.into_iter().chain([json!({"type": "Hostname", "address": facts.name})]).collect();
    json!({
        "capacity": amounts(facts.capacity),
        "allocatable": amounts(facts.allocatable),
        "conditions": conditions,
        "addresses": addresses,
    })
}
