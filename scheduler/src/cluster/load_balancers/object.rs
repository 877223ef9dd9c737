//! Reads the fields of Services and EndpointSlices that the controller needs, and builds a Service's status.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::ResourceExt;
use mesolet_contract::service::Port;
use mesolet_pod::NamespacedName;
use mesolet_pod::requests::Protocol;
use serde_json::{Value, json};

/// On a Service: rules like those of `--load-balancer-selector`, which its Nodes must match too.
pub(super) const SELECTOR: &str = "k8s.mesosphere.io/load-balancer-selector";
/// With `VIP`, every kube-proxy would take the traffic of a port as soon as it is added to the Service, even that of
/// sshd or the Mesos agent.
const IP_MODE: &str = "Proxy";

/// The addresses in a status, each with the ports that are served there, sorted.
pub(super) type Addresses = BTreeMap<IpAddr, Vec<Port>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ObservedService {
    pub(super) name: NamespacedName,
    pub(super) uid: String,
    pub(super) version: Option<String>,
    pub(super) created: Option<Time>,
    /// The ports that kube-proxy serves for it: node ports, with no address, and those of its `externalIPs`.
    pub(super) proxied: Vec<(Option<IpAddr>, Port)>,
    /// `None` for another type of Service.
    pub(super) load_balancer: Option<LoadBalancerSpec>,
    ingress: Vec<LoadBalancerIngress>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct LoadBalancerSpec {
    pub(super) class: Option<String>,
    pub(super) selector: String,
    /// An annotation that is probably a misspelling of [`SELECTOR`].
    pub(super) unknown_annotation: Option<String>,
    pub(super) address: Option<String>,
    pub(super) ports: Vec<Port>,
    pub(super) families: Vec<String>,
    pub(super) is_local: bool,
}

/// What a Service's status should say.
#[derive(Debug, PartialEq)]
pub(super) struct Status {
    pub(super) addresses: Addresses,
    pub(super) reason: &'static str,
    pub(super) message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ObservedSlice {
    pub(super) name: NamespacedName,
    pub(super) service: Option<NamespacedName>,
    /// The Nodes that have a ready endpoint.
    pub(super) nodes: BTreeSet<String>,
}

fn is_misspelt_selector(key: &str) -> bool {
    let name = key.strip_prefix("k8s.mesosphere.io/").unwrap_or_default().to_lowercase();
    key != SELECTOR && (name.starts_with("load") || name.ends_with("selector"))
}

fn name_beside(object: &impl ResourceExt, name: String) -> NamespacedName {
    NamespacedName { namespace: object.namespace().unwrap_or_default(), name }
}

fn port(number: Option<i32>, protocol: Option<&str>) -> Option<Port> {
    let protocol = Protocol::from_api(protocol);
    Some(Port { number: number?.try_into().ok().filter(|number| *number != 0)?, protocol })
}

impl ObservedService {
    pub(crate) fn of(service: &Service) -> Box<Self> {
        let (spec, status) = (service.spec.clone().unwrap_or_default(), service.status.clone().unwrap_or_default());
        let ports = |number: fn(&ServicePort) -> Option<i32>| {
            BTreeSet::from_iter(spec.ports.iter().flatten().filter_map(|it| port(number(it), it.protocol.as_deref())))
        };
        let (node_ports, ports) = (ports(|it| it.node_port), ports(|it| Some(it.port)));
        let node_ports = node_ports.into_iter().chain(port(spec.health_check_node_port, None));
        let mut proxied = Vec::from_iter(node_ports.map(|port| (None, port)));
        for address in spec.external_ips.iter().flatten().filter_map(|text| text.parse().ok()) {
            proxied.extend(ports.iter().map(|port| (Some(address), *port)));
        }
        let load_balancer = (spec.type_.as_deref() == Some("LoadBalancer")).then(|| LoadBalancerSpec {
            class: spec.load_balancer_class,
            selector: service.annotations().get(SELECTOR).cloned().unwrap_or_default(),
            unknown_annotation: service.annotations().keys().find(|key| is_misspelt_selector(key)).cloned(),
            address: spec.load_balancer_ip.filter(|text| !text.is_empty()),
            ports: Vec::from_iter(ports),
            families: spec.ip_families.unwrap_or_default(),
            is_local: spec.external_traffic_policy.as_deref() == Some("Local"),
        });
        Box::new(Self {
            name: name_beside(service, service.name_any()),
            uid: service.uid().unwrap_or_default(),
            version: service.resource_version(),
            created: service.creation_timestamp(),
            proxied,
            load_balancer,
            ingress: status.load_balancer.and_then(|it| it.ingress).unwrap_or_default(),
            conditions: status.conditions.unwrap_or_default(),
        })
    }

    pub(super) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// The addresses in the status, or `None` if another controller has written them. The controller's condition, of
    /// this `kind`, is true exactly while it publishes some.
    pub(super) fn own_addresses(&self, kind: &str) -> Option<Addresses> {
        let has_published = self.condition(kind).is_some_and(|condition| condition.status == "True");
        let own = |it: &LoadBalancerIngress| {
            let is_own = has_published && it.ip_mode.as_deref() == Some(IP_MODE);
            let ports = it.ports.as_ref()?.iter().filter_map(|it| port(Some(it.port), Some(&it.protocol)));
            Some((it.ip.as_ref().filter(|_| is_own)?.parse().ok()?, ports.collect()))
        };
        self.ingress.iter().map(own).collect()
    }

    /// Whether another controller has removed the addresses that this one published.
    pub(super) fn was_cleared(&self, kind: &str) -> bool {
        self.load_balancer.is_some()
            && self.ingress.is_empty()
            && self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// A merge patch, unless the Service has that status. With `None` it removes all that the controller has written.
    /// The writer adds the condition's time.
    pub(super) fn status_patch(&self, kind: &str, wanted: Option<&Status>) -> Option<Value> {
        let old = self.condition(kind);
        let mut conditions = Vec::from_iter(self.conditions.iter().filter(|it| it.type_ != kind).map(|it| json!(it)));
        let mut ingress = if self.own_addresses(kind).is_some() { json!([]) } else { json!(self.ingress) };
        if let Some(Status { addresses, reason, message }) = wanted {
            let entry = |(ip, ports): (&IpAddr, &Vec<Port>)| {
                let ports = ports.iter().map(|it| json!({"port": it.number, "protocol": it.protocol}));
                json!({"ip": ip, "ipMode": IP_MODE, "ports": Value::from_iter(ports)})
            };
            ingress = addresses.iter().map(entry).collect();
            let status = if addresses.is_empty() { "False" } else { "True" };
            let since = old.filter(|old| old.status == status).map(|old| &old.last_transition_time);
            let condition = json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": since});
            if condition == json!(old) && ingress == json!(self.ingress) {
                return None;
            }
            conditions.push(condition);
        } else if old.is_none() {
            return None;
        }
        let status = json!({"loadBalancer": {"ingress": ingress}, "conditions": conditions});
        Some(json!({"metadata": {"uid": self.uid, "resourceVersion": self.version}, "status": status}))
    }
}

impl ObservedSlice {
    pub(crate) fn of(slice: &EndpointSlice) -> Self {
        let service = slice.labels().get("kubernetes.io/service-name").map(|name| name_beside(slice, name.clone()));
        let ready = slice.endpoints.iter().filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
        let nodes = ready.filter_map(|endpoint| endpoint.node_name.clone()).collect();
        Self { name: name_beside(slice, slice.name_any()), service, nodes }
    }
}
