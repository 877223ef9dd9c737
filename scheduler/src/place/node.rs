//! An agent as a pod's constraints see it.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1;
use mesolet_pod::selector::{NodeAffinity, NodeTerm};
use mesolet_pod::{Quantity, standard_node_labels};
use mesolet_proto::v1::{Attribute, DomainInfo};

use super::{ATTRIBUTE_PREFIX, NodeLabels};

pub(super) const HOSTNAME: &str = "kubernetes.io/hostname";
pub(super) const REGION: &str = "topology.kubernetes.io/region";
pub(super) const ZONE: &str = "topology.kubernetes.io/zone";

/// Mesos gives the name and some labels. The rest comes only from a Node of an API server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) labels: NodeLabels,
    /// It is an API server's.
    pub(super) registered: bool,
    pub(super) taints: Vec<Taint>,
    pub(super) cordoned: bool,
    pub(super) max_pods: Option<u64>,
    /// Their sizes in bytes.
    pub(super) images: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Taint {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effect {
    PreferNoSchedule,
    NoSchedule,
    NoExecute,
}

impl Effect {
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "PreferNoSchedule" => Some(Self::PreferNoSchedule),
            "NoSchedule" => Some(Self::NoSchedule),
            "NoExecute" => Some(Self::NoExecute),
            _ => None,
        }
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{:?}", self.key, self.value, self.effect)
    }
}

impl Node {
    pub(crate) fn new(hostname: &str, port: u16, attributes: &[Attribute], domain: Option<&DomainInfo>) -> Self {
        let name = mesolet_contract::node_name(hostname, port);
        // Mesos does not tell an agent's architecture, and one that runs the scheduler's own binary has the scheduler's.
        let mut labels = standard_node_labels(&name);
        if let Some(fault_domain) = domain.and_then(|domain| domain.fault_domain.as_ref()) {
            labels.insert(REGION.to_owned(), fault_domain.region.name.clone());
            labels.insert(ZONE.to_owned(), fault_domain.zone.name.clone());
        }
        // Ranges and sets have no spelling as a label's value.
        labels.extend(attributes.iter().filter_map(|attribute| {
            let text = attribute.text.as_ref().map(|text| text.value.clone());
            let value = text.or_else(|| Some(attribute.scalar.as_ref()?.value.to_string()))?;
            Some((format!("{ATTRIBUTE_PREFIX}{}", attribute.name), value))
        }));
        Self { name, labels: NodeLabels::new(&labels), ..Self::default() }
    }

    pub(crate) fn from_api(node: &v1::Node) -> Self {
        let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
        let taints = spec.iter().flat_map(|spec| spec.taints.iter().flatten()).filter_map(|taint| {
            let value = taint.value.clone().unwrap_or_default();
            Some(Taint { key: taint.key.clone(), value, effect: Effect::named(&taint.effect)? })
        });
        let images = status.iter().flat_map(|status| status.images.iter().flatten()).flat_map(|image| {
            let size = image.size_bytes.and_then(|size| size.try_into().ok()).unwrap_or(0);
            image.names.iter().flatten().map(move |name| (full_image_name(name), size))
        });
        let max_pods = status.and_then(|status| Quantity::try_from(status.allocatable.as_ref()?.get("pods")?).ok());
        Self {
            name: node.metadata.name.clone().unwrap_or_default(),
            registered: true,
            labels: node.metadata.labels.as_ref().map(NodeLabels::new).unwrap_or_default(),
            taints: taints.collect(),
            cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
            max_pods: max_pods.map(Quantity::whole),
            images: images.collect(),
        }
    }

    pub(super) fn meets(&self, term: &NodeTerm) -> bool {
        term.matches_by(&self.name, |key| self.labels.get(key))
    }

    pub(super) fn meets_any(&self, affinity: &NodeAffinity) -> bool {
        affinity.0.iter().any(|term| self.meets(term))
    }
}

/// One spelling for all the names of an image.
pub(super) fn full_image_name(name: &str) -> String {
    let name = name.strip_prefix("docker.io/").unwrap_or(name);
    let name = name.strip_prefix("library/").unwrap_or(name);
    if name.rfind(':') > name.rfind('/') { name.to_owned() } else { format!("{name}:latest") }
}
