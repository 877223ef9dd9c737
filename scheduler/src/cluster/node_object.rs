//! What the scheduler reads of a Node, and writes into it.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Taint};
use mesolet_contract::annotations::AGENT_ID;
use mesolet_pod::{Bytes, Mebibytes, Millicpus, standard_node_labels};
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use super::saved_nodes::NodeSettings;
use crate::core::AgentFacts;
use crate::place::{self, ATTRIBUTE_PREFIX};

/// Marks the Nodes that this framework made.
pub const FRAMEWORK_ID: &str = "k8s.mesosphere.io/framework-id";
/// The framework's ConfigMap, as `NAMESPACE/NAME`. It tells a scheduler that has lost it which Nodes are its own.
pub(super) const RECORD: &str = "k8s.mesosphere.io/framework-config-map";
/// Marks a cordon as mesolet's own.
pub(super) const MAINTENANCE: &str = "k8s.mesosphere.io/maintenance";

/// A node with no executor has no kube-proxy to take a load balancer's traffic.
const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Tells the label from the same one set by an operator.
const WHILE_IDLE: &str = "mesolet-idle";
const IDLE_REASON: &str = "NoExecutor";
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

/// All that is kept of a Node.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub(super) node: Arc<place::Node>,
    pub(super) uid: Option<String>,
    pub(super) version: Option<String>,
    pub(super) deleting: bool,
    /// The API server taints every new Node, and a controller lifts that.
    pub(super) unready: bool,
    pub(super) settings: NodeSettings,
    says_idle: bool,
    agent: Option<AgentId>,
    pub(super) framework: Option<String>,
    pub(super) record: Option<String>,
}

/// Whose the Nodes are.
#[derive(Clone, Debug, Default)]
pub(super) struct NodeOwner {
    /// `None` until a new framework has subscribed.
    pub(super) framework: Option<String>,
    /// Earlier frameworks of this scheduler, whose Nodes it takes over.
    pub(super) removed_frameworks: Vec<String>,
    pub(super) record: String,
}

impl Seen {
    pub(super) fn of(node: &Node) -> Box<Self> {
        let annotation = |key| node.metadata.annotations.as_ref()?.get(key);
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Box::new(Self {
            node: Arc::new(place::Node::from_api(node)),
            uid: node.metadata.uid.clone(),
            version: node.metadata.resource_version.clone(),
            deleting: node.metadata.deletion_timestamp.is_some(),
            unready: taints.any(|taint| taint.key == "node.kubernetes.io/not-ready"),
            says_idle: conditions.any(|it| it.type_ == "Ready" && it.reason.as_deref() == Some(IDLE_REASON)),
            settings: settings(node),
            agent: annotation(AGENT_ID).map(AgentId::new),
            record: annotation(RECORD).cloned(),
            framework: annotation(FRAMEWORK_ID).cloned(),
        })
    }

    /// `None` for a Node that this framework did not make.
    pub(super) fn agent_of(&self, framework: &str) -> Option<&AgentId> {
        self.agent.as_ref().filter(|_| self.framework.as_deref() == Some(framework))
    }
}

/// Without what follows from the state of the agent or the kubelet, and so comes back by itself.
fn settings(node: &Node) -> NodeSettings {
    let (spec, metadata) = (node.spec.clone().unwrap_or_default(), &node.metadata);
    let is_controllers = |key: &str| {
        ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"].iter().any(|prefix| key.starts_with(prefix))
            && key != "node.kubernetes.io/out-of-service"
    };
    let taints = spec.taints.into_iter().flatten().filter(|taint| !is_controllers(&taint.key));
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
    key.starts_with(ATTRIBUTE_PREFIX) || (key, value) == (NO_LOAD_BALANCERS, WHILE_IDLE)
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
    facts
        .node
        .labels
        .iter()
        .filter(|(key, value)| is_label(key, value))
        .chain(facts.idle.then_some((NO_LOAD_BALANCERS, WHILE_IDLE)))
        .collect()
}

fn annotations(agent: &AgentId, owner: &NodeOwner) -> Value {
    json!({AGENT_ID: agent.as_str(), FRAMEWORK_ID: owner.framework, RECORD: owner.record})
}

pub(super) fn new(agent: &AgentId, facts: &AgentFacts, owner: &NodeOwner, saved: NodeSettings, max_pods: u64) -> Value {
    let NodeSettings { pod_cidrs, unschedulable, taints, labels: saved_labels } = saved;
    let mut labels = labels(facts);
    for (key, value) in &saved_labels {
        if key == NO_LOAD_BALANCERS || !labels.contains_key(key.as_str()) {
            labels.insert(key, value);
        }
    }
    let metadata = json!({"name": facts.node.name, "labels": labels, "annotations": annotations(agent, owner)});
    let spec =
        json!({"podCIDR": pod_cidrs.first(), "podCIDRs": pod_cidrs, "unschedulable": unschedulable, "taints": taints});
    let status = if facts.idle { idle_status(facts, max_pods) } else { json!({"addresses": addresses(facts)}) };
    json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status})
}

/// A merge patch, if the labels or the annotations are not as they should be. Other labels are the operator's.
pub(super) fn metadata_patch(node: &Seen, agent: &AgentId, facts: &AgentFacts, owner: &NodeOwner) -> Option<Value> {
    let (wanted, present) = (labels(facts), &node.node.labels);
    let stale = present.iter().filter(|(key, value)| is_own_label(key, value) && !wanted.contains_key(key));
    let differs = |key: &str, value: &str| present.get(key).is_none_or(|has| has != value && key != NO_LOAD_BALANCERS);
    let missing = wanted.iter().filter(|(key, value)| differs(key, value)).map(|(key, value)| (*key, Some(*value)));
    let changes: BTreeMap<_, _> = stale.map(|(key, _)| (key, None)).chain(missing).collect();
    let is_marked = node.agent.as_ref() == Some(agent)
        && node.framework == owner.framework
        && node.record.as_ref() == Some(&owner.record);
    (!changes.is_empty() || !is_marked)
        .then(|| json!({"metadata": {"uid": node.uid, "labels": changes, "annotations": annotations(agent, owner)}}))
}

/// A strategic merge patch, if the Node of an agent with no executor does not say so. Times are the writer's to add.
pub(super) fn idle_status_patch(node: &Seen, facts: &AgentFacts, max_pods: u64) -> Option<Value> {
    (!node.says_idle).then(|| json!({"metadata": {"uid": node.uid}, "status": idle_status(facts, max_pods)}))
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
    json!({
        "capacity": amounts(facts.capacity),
        "allocatable": amounts(facts.allocatable),
        "conditions": conditions,
        "addresses": addresses(facts),
    })
}

fn addresses(facts: &AgentFacts) -> Vec<Value> {
    let internal = facts.ip.map(|ip| json!({"type": "InternalIP", "address": ip}));
    internal.into_iter().chain([json!({"type": "Hostname", "address": facts.node.name})]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_node_is_known_as_its_frameworks() {
        let stored: Node =
            serde_json::from_str(include_str!("../../../integration/fixtures/df55a1e/api/node.json")).unwrap();
        let annotations = stored.metadata.annotations.clone().unwrap();
        let agent = AgentId::new(&annotations["k8s.mesosphere.io/agent-id"]);
        assert_eq!(Seen::of(&stored).agent_of(&annotations["k8s.mesosphere.io/framework-id"]), Some(&agent));
    }
}
