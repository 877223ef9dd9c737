//! An agent as a pod's constraints see it: a name and labels.

use std::collections::BTreeMap;

use mesolet_proto::v1::{Attribute, DomainInfo};

const ATTRIBUTE_PREFIX: &str = "k8s.mesosphere.io/attribute-";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) labels: BTreeMap<String, String>,
}

impl Node {
    pub(crate) fn new(hostname: &str, port: u16, attributes: &[Attribute], domain: Option<&DomainInfo>) -> Self {
        let name = mesolet_contract::node_name(hostname, port);
        let mut labels = BTreeMap::from([
            ("kubernetes.io/hostname".to_owned(), name.clone()),
            ("kubernetes.io/os".to_owned(), "linux".to_owned()),
            // Mesos does not tell, and an agent that runs the scheduler's own binary has its architecture.
            ("kubernetes.io/arch".to_owned(), architecture().to_owned()),
        ]);
        if let Some(fault_domain) = domain.and_then(|domain| domain.fault_domain.as_ref()) {
            labels.insert("topology.kubernetes.io/region".to_owned(), fault_domain.region.name.clone());
            labels.insert("topology.kubernetes.io/zone".to_owned(), fault_domain.zone.name.clone());
        }
        // Ranges and sets have no spelling as a label's value.
        labels.extend(attributes.iter().filter_map(|attribute| {
            let text = attribute.text.as_ref().map(|text| text.value.clone());
            let value = text.or_else(|| Some(attribute.scalar.as_ref()?.value.to_string()))?;
            Some((format!("{ATTRIBUTE_PREFIX}{}", attribute.name), value))
        }));
        Self { name, labels }
    }
}

/// By Go's names.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        other => other,
    }
}
