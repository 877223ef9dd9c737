//! Earlier names and constructors, kept until their callers have moved to the present ones.

use mesolet_proto::v1::{Attribute, DomainInfo};

pub use crate::amount::ResourceAmount as Amount;
use crate::node::{ATTRIBUTE_PREFIX, Node, REGION, ZONE};

pub type Miss = crate::reasons::UnschedulableReason;

impl Node {
    pub fn new(hostname: &str, port: u16, attributes: &[Attribute], domain: Option<&DomainInfo>) -> Self {
        let name = mesolet_contract::node_name(hostname, port);
        let mut labels = mesolet_pod::standard_node_labels(&name);
        if let Some(fault_domain) = domain.and_then(|domain| domain.fault_domain.as_ref()) {
            labels.insert(REGION.to_owned(), fault_domain.region.name.clone());
            labels.insert(ZONE.to_owned(), fault_domain.zone.name.clone());
        }
        labels.extend(attributes.iter().filter_map(|attribute| {
            let text = attribute.text.as_ref().map(|text| text.value.clone());
            let value = text.or_else(|| Some(attribute.scalar.as_ref()?.value.to_string()))?;
            Some((format!("{ATTRIBUTE_PREFIX}{}", attribute.name), value))
        }));
        Self::unregistered(name, &labels)
    }
}

impl crate::reasons::Explanation {
    pub fn passing(message: String) -> Self {
        Self::waiting(message)
    }
}
