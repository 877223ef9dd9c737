//! What a node learns of another node's pod, and the ConfigMap that carries it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use mesolet_pod::PodExt;
use mesolet_pod::selector::{Labels, Selector};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::host_ports::Protocol;

/// Holds the ConfigMaps that the scheduler writes and every node reads.
pub const NAMESPACE: &str = "mesolet-network";
/// Every node keeps every record in memory.
pub const MAX_RECORD_BYTES: usize = 8 << 10;
const NAME_PREFIX: &str = "pod-";
/// The key in the ConfigMap's data. Another version of the format gets another key.
const KEY: &str = "pod.v1";
/// On a mirror pod, the UID that its static pod has on the node.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRecord {
    /// A digest of the pod's UID. The pod's node uses it to tell this record from that of the address's last owner.
    pub id: String,
    pub namespace: String,
    /// `None` if the record would be too large. Only an empty selector then matches the pod.
    pub labels: Option<Labels>,
    pub named_ports: BTreeSet<NamedPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

impl PodRecord {
    pub fn of(pod: &Pod) -> Self {
        let uid = pod.annotations().get(MIRROR_ANNOTATION).or(pod.metadata.uid.as_ref());
        let sidecars = pod.pod_spec().init_containers.iter().flatten();
        let sidecars = sidecars.filter(|container| container.restart_policy.as_deref() == Some("Always"));
        let ports = pod.pod_spec().containers.iter().chain(sidecars).flat_map(|it| it.ports.iter().flatten());
        let named_ports = ports.filter_map(|port| {
            let (name, protocol) = (port.name.clone()?, Protocol::from_api(port.protocol.as_deref())?);
            Some(NamedPort { name, protocol, port: port.container_port.try_into().ok()? })
        });
        Self {
            id: hex::encode(&Sha256::digest(uid.map_or("", String::as_str))[..8]),
            namespace: pod.namespace().unwrap_or_default(),
            labels: Some(pod.labels().clone()),
            named_ports: named_ports.collect(),
        }
    }

    pub(super) fn is_selected_by(&self, selector: &Selector) -> bool {
        selector.is_empty() || self.labels.as_ref().is_some_and(|labels| selector.matches(labels))
    }

    /// The record as other nodes get it: with no labels or ports if it is larger than [`MAX_RECORD_BYTES`].
    pub fn within_limit(self) -> Self {
        if self.encode().len() <= MAX_RECORD_BYTES {
            return self;
        }
        Self { labels: None, named_ports: BTreeSet::new(), ..self }
    }

    pub fn to_config_map(&self, address: IpAddr) -> ConfigMap {
        let metadata =
            ObjectMeta { name: Some(Self::name(address)), namespace: Some(NAMESPACE.to_owned()), ..<_>::default() };
        ConfigMap { metadata, data: Some([(KEY.to_owned(), self.encode())].into()), ..<_>::default() }
    }

    /// `None` if it holds no record that this release can read.
    pub fn from_config_map(config_map: &ConfigMap) -> Option<Self> {
        serde_json::from_str(config_map.data.as_ref()?.get(KEY)?).ok()
    }

    /// The name of an address's ConfigMap, such as `pod-10-244-1-7`.
    pub fn name(address: IpAddr) -> String {
        let parts = match address {
            IpAddr::V4(address) => address.octets().map(|octet| octet.to_string()).join("-"),
            IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:x}")).join("-"),
        };
        format!("{NAME_PREFIX}{parts}")
    }

    /// The reverse of [`Self::name`].
    pub fn address(name: &str) -> Option<IpAddr> {
        let parts = name.strip_prefix(NAME_PREFIX)?;
        let address = [".", ":"].into_iter().find_map(|separator| parts.replace('-', separator).parse().ok())?;
        (Self::name(address) == name).then_some(address)
    }

    fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(labels: serde_json::Value) -> Pod {
        let container = |name: &str, restart: Option<&str>| {
            let ports = json!([{"name": name, "containerPort": 53, "protocol": "UDP"}, {"containerPort": 80}]);
            json!({"name": "secret", "image": "secret", "restartPolicy": restart, "ports": ports})
        };
        let metadata = json!({"name": "secret", "namespace": "shop", "uid": "secret", "labels": labels});
        let init = [container("init", None), container("sidecar", Some("Always"))];
        let spec = json!({"containers": [container("main", None)], "initContainers": init});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[test]
    fn version_1_holds_only_the_namespace_labels_and_named_ports() {
        let record = PodRecord::of(&pod(json!({"app": "web"})));
        let config_map = record.to_config_map([10, 244, 1, 7].into());
        let stored: serde_json::Value = serde_json::from_str(&config_map.data.as_ref().unwrap()["pod.v1"]).unwrap();
        let ports = ["main", "sidecar"].map(|name| json!({"name": name, "protocol": "udp", "port": 53}));
        let expected =
            json!({"id": "2bb80d537b1da3e3", "namespace": "shop", "labels": {"app": "web"}, "namedPorts": ports});
        assert_eq!((config_map.name_any().as_str(), stored), ("pod-10-244-1-7", expected));
        assert_eq!(PodRecord::from_config_map(&config_map), Some(record));
    }

    #[test]
    fn each_address_has_one_name() {
        for address in ["10.244.1.7", "fd00::", "::1"].map(|text| text.parse().unwrap()) {
            assert_eq!(PodRecord::address(&PodRecord::name(address)), Some(address));
        }
        assert_eq!(["mesos", "pod-10.244.1.7", "pod-fd00--1"].map(PodRecord::address), [None; 3]);
    }

    #[test]
    fn a_record_past_the_limit_matches_only_an_empty_selector() {
        let labels = (0..500).map(|index| (format!("key-{index}"), json!("a-long-value")));
        let record = PodRecord::of(&pod(labels.collect())).within_limit();
        let absent = json!({"matchExpressions": [{"key": "key-1", "operator": "DoesNotExist"}]});
        let absent = Selector::new(Some(&serde_json::from_value(absent).unwrap()));
        assert!(record.is_selected_by(&Selector::default()) && !record.is_selected_by(&absent));
    }
}
