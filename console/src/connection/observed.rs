//! What has been read from the API server about a connection.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use mesolet_config::Endpoints;
use mesolet_network::host_ports::Protocol;
use mesolet_network::policy::{Namespaces, PodRecord, Policy, over_namespace_limit};
use mesolet_pod::PodExt;
use mesolet_scheduler::{PolicyEnforcement, pod_addresses};

use super::report::EndReport;

pub(super) struct Observed {
    pub(super) enforcement: PolicyEnforcement,
    /// Those of the client's and the servers' namespaces.
    pub(super) policies: Vec<Policy>,
    pub(super) namespaces: Namespaces,
    /// What the scheduler has published for each address. An address is left out if that could not be read.
    pub(super) records: BTreeMap<IpAddr, Option<PodRecord>>,
    /// Nodes that no mesolet made.
    pub(super) foreign_nodes: BTreeSet<String>,
    /// Nodes whose executor has not announced itself, as none does that is too old to have a firewall.
    pub(super) unannounced_nodes: BTreeSet<String>,
    /// As `NAMESPACE/NAME`, the policies that a node has lately refused or that pass their namespace's limit.
    pub(super) refused_policies: BTreeSet<String>,
    pub(super) mesos: Endpoints,
    /// The scheduler's `--mesos-access-namespaces`.
    pub(super) mesos_access_namespaces: Vec<String>,
}

impl Observed {
    /// Adds the policies of one namespace. `address` gives the pods' IP family.
    pub(super) fn add_policies(&mut self, mut objects: Vec<NetworkPolicy>, address: Option<IpAddr>) {
        objects.sort_by_key(ResourceExt::creation_timestamp);
        let policies = Vec::from_iter(objects.iter().map(Policy::new));
        let refused = address.map_or_else(Vec::new, |address| over_namespace_limit(&policies, address));
        self.refused_policies.extend(refused.iter().map(|it| format!("{}/{}", it.namespace, it.name)));
        self.policies.extend(policies);
    }
}

/// One end of a connection.
#[derive(Clone, Default)]
pub(super) struct End {
    pub(super) report: EndReport,
    /// `None` for anything outside the pod network, including a `hostNetwork` pod.
    pub(super) pod: Option<PodRecord>,
    /// The pod's `containerPort`s.
    pub(super) declared_ports: Vec<i32>,
}

pub(super) enum Path {
    To(End, Option<(Protocol, u16)>),
    /// The named Service has no ready endpoint.
    NoEndpoints(String),
    /// The named Service has `internalTrafficPolicy: Local`, and no endpoint on the client's node.
    NoLocalEndpoints(String),
    /// A node passes this address and port on to the named Service or pod.
    Forwarded(IpAddr, String),
}

impl End {
    pub(super) fn of_pod(pod: &Pod) -> Self {
        let is_on_host = pod.pod_spec().host_network == Some(true);
        let address = match is_on_host {
            true => {
                pod.status.as_ref().and_then(|status| status.host_ip.as_ref().or(status.pod_ip.as_ref())?.parse().ok())
            }
            false => pod_addresses(pod).into_iter().next(),
        };
        let (node, labels) = (pod.pod_spec().node_name.clone(), pod.metadata.labels.clone().unwrap_or_default());
        let report = EndReport { name: pod.full_name().to_string(), address, node, labels };
        let containers = pod.pod_spec().init_containers.iter().flatten().chain(&pod.pod_spec().containers);
        let declared_ports = containers.flat_map(|it| it.ports.iter().flatten()).map(|it| it.container_port).collect();
        Self { report, pod: (!is_on_host).then(|| PodRecord::of(pod)), declared_ports }
    }

    pub(super) fn of_address(address: IpAddr) -> Self {
        Self {
            report: EndReport { name: address.to_string(), address: Some(address), ..<_>::default() },
            ..Self::default()
        }
    }

    pub(super) fn is_on(&self, nodes: &BTreeSet<String>) -> bool {
        self.report.node.as_ref().is_some_and(|node| nodes.contains(node))
    }

    pub(super) fn is_host_network_pod(&self) -> bool {
        self.pod.is_none() && self.report.node.is_some()
    }
}
