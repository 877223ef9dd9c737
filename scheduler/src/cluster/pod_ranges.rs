//! The addresses that are pods', at which Mesos's ports stay open. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use mesolet_kubeapi::Watched;
use mesolet_pod::PodExt;
use tokio::sync::watch;

use super::network::pod_addresses;

/// Every node gets the whole list at each change. A pod beyond it cannot be reached on those ports from other nodes.
const MAX_RANGES: usize = 10_000;

pub(super) enum RangeSource {
    /// On mesolet's network: the ranges of the framework's Nodes.
    Nodes,
    /// Another network need not use the Nodes' ranges, so there it is the pods that declare one of these ports.
    Pods(BTreeSet<u16>),
}

pub(super) struct PodRanges {
    source: RangeSource,
    /// With [`RangeSource::Pods`], by the pod's UID.
    by_pod: BTreeMap<String, Vec<IpNet>>,
    merged: watch::Sender<BTreeSet<IpNet>>,
}

impl PodRanges {
    pub(super) fn new(source: RangeSource) -> Self {
        Self { source, by_pod: BTreeMap::new(), merged: <_>::default() }
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<BTreeSet<IpNet>> {
        self.merged.subscribe()
    }

    pub(super) fn set_node_ranges(&self, ranges: impl Iterator<Item = IpNet>) {
        if let RangeSource::Nodes = self.source {
            self.merge(ranges);
        }
    }

    pub(super) fn handle_pods(&mut self, event: &Watched<Pod>) {
        let RangeSource::Pods(ports) = &self.source else { return };
        let entry = |pod: &Pod| {
            let mut declared = pod.all_containers().flat_map(|container| container.ports.iter().flatten());
            let listens = declared.any(|it| it.container_port.try_into().is_ok_and(|port| ports.contains(&port)));
            let addresses = if listens { pod_addresses(pod) } else { Vec::new() };
            (pod.uid().unwrap_or_default(), Vec::from_iter(addresses.into_iter().map(IpNet::from)))
        };
        let is_changed = match event {
            Watched::Listed(all) => {
                self.by_pod = all.iter().map(entry).filter(|(_, ranges)| !ranges.is_empty()).collect();
                true
            }
            Watched::Applied(pod) => match entry(pod) {
                (uid, ranges) if ranges.is_empty() => self.by_pod.remove(&uid).is_some(),
                (uid, ranges) => self.by_pod.insert(uid, ranges.clone()) != Some(ranges),
            },
            Watched::Deleted(pod) => self.by_pod.remove(&entry(pod).0).is_some(),
            Watched::Failed(_) => false,
        };
        if is_changed {
            self.merge(self.by_pod.values().flatten().copied());
        }
    }

    fn merge(&self, ranges: impl Iterator<Item = IpNet>) {
        self.merged.send_replace(IpNet::aggregate(&ranges.collect()).into_iter().take(MAX_RANGES).collect());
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
