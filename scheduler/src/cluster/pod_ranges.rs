//! The addresses that are pods', at which Mesos's ports stay open. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use mesolet_kubeapi::Watched;
use mesolet_pod::PodExt;
use tokio::sync::watch;

use super::network::pod_addresses;
use super::nodes::object::ObservedNode;

/// Every node gets the whole list at each change. A pod beyond it cannot be reached on those ports from other nodes.
const MAX_RANGES: usize = 10_000;

pub(super) enum RangeSource {
    /// On mesolet's network: the ranges of the Nodes that name this ConfigMap as their framework's.
    Nodes(String),
    /// Another network need not use the Nodes' ranges, so there it is the pods that declare one of these ports.
    Pods(BTreeSet<u16>),
}

pub(super) struct PodRanges {
    source: RangeSource,
    /// By the Node's name, or the pod's UID.
    ranges: BTreeMap<String, Vec<IpNet>>,
    merged: watch::Sender<BTreeSet<IpNet>>,
}

impl PodRanges {
    pub(super) fn new(source: RangeSource) -> Self {
        Self { source, ranges: BTreeMap::new(), merged: <_>::default() }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<BTreeSet<IpNet>> {
        self.merged.subscribe()
    }

    pub(super) fn handle_nodes(&mut self, event: &Watched<Box<ObservedNode>>) {
        let RangeSource::Nodes(owner) = &self.source else { return };
        let is_changed = update(&mut self.ranges, event, |node| {
            let is_own = node.config_map.as_ref() == Some(owner);
            (node.node.name.to_string(), if is_own { node.settings.pod_ranges() } else { Vec::new() })
        });
        self.merge_if(is_changed);
    }

    pub(super) fn handle_pods(&mut self, event: &Watched<Pod>) {
        let RangeSource::Pods(ports) = &self.source else { return };
        let is_changed = update(&mut self.ranges, event, |pod| {
            let mut declared = pod.all_containers().flat_map(|container| container.ports.iter().flatten());
            let listens = declared.any(|it| it.container_port.try_into().is_ok_and(|port| ports.contains(&port)));
            let addresses = if listens { pod_addresses(pod) } else { Vec::new() };
            (pod.uid().unwrap_or_default(), addresses.into_iter().map(IpNet::from).collect())
        });
        self.merge_if(is_changed);
    }

    fn merge_if(&self, is_changed: bool) {
        if is_changed {
            let merged = IpNet::aggregate(&self.ranges.values().flatten().copied().collect());
            self.merged.send_replace(merged.into_iter().take(MAX_RANGES).collect());
        }
    }
}

/// Returns whether anything may have changed.
fn update<K>(
    known: &mut BTreeMap<String, Vec<IpNet>>,
    event: &Watched<K>,
    entry: impl Fn(&K) -> (String, Vec<IpNet>),
) -> bool {
    match event {
        Watched::Listed(all) => {
            *known = all.iter().map(entry).filter(|(_, ranges)| !ranges.is_empty()).collect();
            true
        }
        Watched::Applied(object) => match entry(object) {
            (key, ranges) if ranges.is_empty() => known.remove(&key).is_some(),
            (key, ranges) => known.insert(key, ranges.clone()) != Some(ranges),
        },
        Watched::Deleted(object) => known.remove(&entry(object).0).is_some(),
        Watched::Failed(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(host: u8, port: u16, host_network: bool) -> Pod {
        let containers = json!([{"name": "c", "ports": [{"containerPort": port}]}]);
        let spec = json!({"nodeName": "n", "hostNetwork": host_network, "containers": containers});
        let address = format!("10.0.0.{host}");
        let status = json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]});
        serde_json::from_value(json!({"metadata": {"uid": address}, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn on_another_network_only_a_pod_with_its_own_address_that_declares_the_port_is_listed() {
        let mut ranges = PodRanges::new(RangeSource::Pods([5050].into()));
        ranges.handle_pods(&Watched::Listed(vec![pod(1, 5050, false), pod(3, 80, false), pod(5, 5050, true)]));
        assert_eq!(*ranges.subscribe().borrow(), ["10.0.0.1/32".parse().unwrap()].into());
        ranges.handle_pods(&Watched::Deleted(pod(1, 5050, false)));
        assert!(ranges.subscribe().borrow().is_empty());
    }
}
