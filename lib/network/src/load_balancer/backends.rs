//! Where a Service's connections go, from the Service and its EndpointSlices.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{EndpointConditions, EndpointSlice};
use kube::ResourceExt;

use crate::host_ports::Protocol;

/// The older form of `spec.loadBalancerSourceRanges`.
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const DEFAULT_AFFINITY_SECONDS: u32 = 10800;
/// Each endpoint of each port is a rule, so a Service's ports share this many.
const MAX_ENDPOINTS: usize = 500;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Backends {
    pub(super) endpoints: BTreeMap<(Protocol, u16), BTreeSet<SocketAddr>>,
    /// `None` admits every client.
    pub(super) source_ranges: Option<Vec<IpNet>>,
    /// `externalTrafficPolicy: Local`: the endpoints are this node's, and see the client's address.
    pub(super) is_local: bool,
    /// How long a client stays with its endpoint, under `sessionAffinity: ClientIP`.
    pub(super) affinity_seconds: Option<u32>,
}

impl Backends {
    /// Takes only these `ports`, and the addresses that have the family of `address`.
    pub(super) fn of(
        service: &Service,
        slices: &[&EndpointSlice],
        ports: &BTreeSet<(Protocol, u16)>,
        node: &str,
        address: IpAddr,
    ) -> Self {
        let Some(spec) = service.spec.as_ref().filter(|it| it.type_.as_deref() == Some("LoadBalancer")) else {
            return Self::default();
        };
        let is_local = spec.external_traffic_policy.as_deref() == Some("Local");
        let is_in_family = |other: IpAddr| other.is_ipv4() == address.is_ipv4();
        let endpoints = spec.ports.iter().flatten().filter_map(|port| {
            let key = (Protocol::from_api(port.protocol.as_deref())?, port.port.try_into().ok()?);
            let key = *ports.get(&key)?;
            let (mut ready, mut terminating) = (BTreeSet::new(), BTreeSet::new());
            for slice in slices {
                let name = port.name.as_deref().unwrap_or_default();
                let target = slice.ports.iter().flatten().find(|it| it.name.as_deref().unwrap_or_default() == name);
                let Some(target) = target.and_then(|it| u16::try_from(it.port?).ok()) else { continue };
                for endpoint in slice.endpoints.iter().filter(|it| !is_local || it.node_name.as_deref() == Some(node)) {
                    let ip = endpoint.addresses.first().and_then(|text| text.parse().ok());
                    let Some(ip) = ip.filter(|ip| is_in_family(*ip)) else { continue };
                    match endpoint.conditions.clone().unwrap_or_default() {
                        EndpointConditions { ready: None | Some(true), .. } => ready.insert((ip, target).into()),
                        EndpointConditions { serving: None | Some(true), terminating: Some(true), .. } => {
                            terminating.insert((ip, target).into())
                        }
                        _ => false,
                    };
                }
            }
            // As in kube-proxy, pods that are stopping take the connections that would otherwise fail.
            let endpoints = if ready.is_empty() { terminating } else { ready };
            Some((key, subset(endpoints, MAX_ENDPOINTS / ports.len(), node)))
        });
        let mut ranges = Vec::from_iter(spec.load_balancer_source_ranges.iter().flatten().map(String::as_str));
        if let Some(text) =
            service.annotations().get(SOURCE_RANGES).filter(|it| ranges.is_empty() && !it.trim().is_empty())
        {
            ranges.extend(text.split(','));
        }
        let networks = ranges.iter().filter_map(|text| text.trim().parse::<IpNet>().ok());
        let timeout = spec.session_affinity_config.as_ref().and_then(|it| it.client_ip.as_ref()?.timeout_seconds);
        Self {
            endpoints: endpoints.collect(),
            source_ranges: (!ranges.is_empty()).then(|| networks.filter(|it| is_in_family(it.addr())).collect()),
            is_local,
            affinity_seconds: (spec.session_affinity.as_deref() == Some("ClientIP"))
                .then(|| timeout.map_or(DEFAULT_AFFINITY_SECONDS, i32::unsigned_abs)),
        }
    }
}

/// Each node takes another subset, so that together they spread the load. It changes little when an endpoint does.
fn subset(endpoints: BTreeSet<SocketAddr>, count: usize, node: &str) -> BTreeSet<SocketAddr> {
    let mut endpoints = Vec::from_iter(endpoints);
    endpoints.sort_by_cached_key(|endpoint| {
        let mut hasher = DefaultHasher::new();
        (node, endpoint).hash(&mut hasher);
        hasher.finish()
    });
    endpoints.into_iter().take(count).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// `endpoints` has each one's last byte, node and conditions.
    fn backends(mut spec: Value, annotations: Value, endpoints: &[(u8, &str, Value)]) -> Backends {
        (spec["type"], spec["ports"]) = (json!("LoadBalancer"), json!([{"name": "web", "port": 80}]));
        let service = serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap();
        let endpoints = endpoints.iter().map(|(byte, node, conditions)| {
            json!({"addresses": [format!("10.1.0.{byte}")], "nodeName": node, "conditions": conditions})
        });
        let ports = json!([{"name": "other", "port": 1}, {"name": "web", "port": 8080}]);
        let slice = json!({"addressType": "IPv4", "endpoints": Value::from_iter(endpoints), "ports": ports});
        let ports = (80..84).map(|port| (Protocol::Tcp, port)).collect();
        Backends::of(&service, &[&serde_json::from_value(slice).unwrap()], &ports, "a", [10, 0, 0, 1].into())
    }

    #[test]
    fn stopping_pods_are_used_only_where_none_is_ready() {
        let endpoints = [
            (1, "a", json!({"ready": false, "serving": true, "terminating": true})),
            (2, "a", json!({"ready": false, "serving": false})),
            (3, "b", json!({})),
        ];
        let used = |policy| backends(json!({"externalTrafficPolicy": policy}), json!({}), &endpoints).endpoints;
        let only = |endpoint: &str| BTreeMap::from([((Protocol::Tcp, 80), [endpoint.parse().unwrap()].into())]);
        assert_eq!([used("Cluster"), used("Local")], [only("10.1.0.3:8080"), only("10.1.0.1:8080")]);
    }

    #[test]
    fn a_large_service_gets_another_subset_of_its_endpoints_on_each_node() {
        let endpoints = Vec::from_iter((0..=255).map(|byte| (byte, "a", json!({}))));
        let used = backends(json!({}), json!({}), &endpoints).endpoints.into_values().next().unwrap();
        assert_eq!(used.len(), MAX_ENDPOINTS / 4);
        assert_ne!(subset(used.clone(), 10, "a"), subset(used, 10, "b"));
    }

    #[test]
    fn source_ranges_that_cannot_be_used_admit_nobody() {
        let ranges = |field: &[&str], annotation: &str| {
            backends(json!({"loadBalancerSourceRanges": field}), json!({SOURCE_RANGES: annotation}), &[]).source_ranges
        };
        let ten = Some(vec!["10.0.0.0/8".parse().unwrap()]);
        assert_eq!([ranges(&[" 10.0.0.0/8"], "0.0.0.0/0"), ranges(&[], "::/0, 10.0.0.0/8")], [ten.clone(), ten]);
        assert_eq!([ranges(&["::/0", "010.0.0.0/88"], ""), ranges(&[], "")], [Some(Vec::new()), None]);
    }
}
