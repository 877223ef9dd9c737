//! The host ports that no pod may have, since a port mapping would take the traffic of the cluster's own programs.

use std::collections::BTreeMap;

pub(crate) const MESOS_MASTER: &str = "the Mesos master";
pub(crate) const MESOS_AGENT: &str = "the Mesos agent";
pub(crate) const ZOOKEEPER: &str = "ZooKeeper";
pub(crate) const KUBELET: &str = "the kubelet";
pub(crate) const KUBE_PROXY: &str = "kube-proxy";
pub(crate) const VXLAN: &str = "VXLAN";

/// Each port with the program that it belongs to. It starts with their default ports.
#[derive(Clone, Debug)]
pub struct ReservedPorts(BTreeMap<u16, &'static str>);

impl Default for ReservedPorts {
    fn default() -> Self {
        Self(BTreeMap::from([
            (2181, ZOOKEEPER),
            (2888, ZOOKEEPER),
            (3888, ZOOKEEPER),
            (5050, MESOS_MASTER),
            (5051, MESOS_AGENT),
            (10249, KUBE_PROXY),
            (10250, KUBELET),
            (10256, KUBE_PROXY),
        ]))
    }
}

impl ReservedPorts {
    pub(crate) fn add(&mut self, ports: impl IntoIterator<Item = u16>, owner: &'static str) {
        self.0.extend(ports.into_iter().map(|port| (port, owner)));
    }

    pub fn owner(&self, port: u16) -> Option<&'static str> {
        self.0.get(&port).copied()
    }
}
