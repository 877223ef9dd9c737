//! Finds the pods or addresses, and the ports, that a destination leads to.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::ResourceExt;
use kube::api::ListParams;
use mesolet_network::host_ports::Protocol;
use mesolet_network::policy::PodRecord;
use mesolet_pod::PodExt;
use mesolet_scheduler::pod_addresses;

use super::destination::{Destination, Host, PortName};
use super::observed::{End, Path};
use super::reader::{Error, Reader, get, list};

/// A port of the API, with its protocol.
fn port_of(number: Option<i32>, protocol: Option<&String>) -> Option<(Protocol, u16)> {
    Some((Protocol::from_api(protocol.map(String::as_str))?, number?.try_into().ok()?))
}

fn has_address<'a>(texts: impl IntoIterator<Item = &'a String>, address: IpAddr) -> bool {
    texts.into_iter().any(|text| text.parse() == Ok(address))
}

fn service_name(service: &Service) -> String {
    format!("service/{}/{}", service.namespace().unwrap_or_default(), service.name_any())
}

impl Reader {
    pub(super) async fn pod(&self, namespace: &str, name: &str, hint: &'static str) -> Result<Pod, Error> {
        let missing = || Error::NotFound { kind: "pod", name: format!("{namespace}/{name}"), hint };
        get(self.within(namespace), name).await?.ok_or_else(missing)
    }

    /// `namespace` and `node` are the client's.
    pub(super) async fn paths(
        &self,
        namespace: &str,
        node: Option<&str>,
        to: &Destination,
    ) -> Result<Vec<Path>, Error> {
        match &to.host {
            Host::Pod(given, name) => {
                let hint = "; for a Service, write service/NAME";
                Ok(vec![to_pod(&self.pod(given.as_deref().unwrap_or(namespace), name, hint).await?, to)?])
            }
            Host::Service(given, name) => {
                let namespace = given.as_deref().unwrap_or(namespace);
                let missing = || Error::NotFound { kind: "Service", name: format!("{namespace}/{name}"), hint: "" };
                self.endpoints(&get(self.within(namespace), name).await?.ok_or_else(missing)?, node, to).await
            }
            Host::Address(address) => self.behind(*address, node, to).await,
        }
    }

    async fn behind(&self, address: IpAddr, node: Option<&str>, to: &Destination) -> Result<Vec<Path>, Error> {
        if let Some(pod) = self.pod_at(address).await? {
            return Ok(vec![to_pod(&pod, to)?]);
        }
        let services = list::<Service>(self.all(), ListParams::default()).await?;
        let is_cluster_ip =
            |it: &&Service| has_address(it.spec.iter().flat_map(|it| it.cluster_ips.iter().flatten()), address);
        if let Some(service) = services.iter().find(is_cluster_ip) {
            return self.endpoints(service, node, to).await;
        }
        let port = numbered_port(&address.to_string(), to)?;
        if let Some(port) = port
            && let Some(name) = self.forwarded_to(address, port, &services).await?
        {
            return Ok(vec![Path::Forwarded(address, name)]);
        }
        Ok(vec![Path::To(End::of_address(address), port)])
    }

    async fn pod_at(&self, address: IpAddr) -> Result<Option<Pod>, Error> {
        let pods = list::<Pod>(self.all(), ListParams::default().fields(&format!("status.podIP={address}"))).await?;
        Ok(pods
            .into_iter()
            .filter(|pod| pod_addresses(pod).contains(&address))
            .max_by_key(|pod| pod.creation_timestamp()))
    }

    /// The Service or pod whose node port, external address or host port this is.
    async fn forwarded_to(
        &self,
        address: IpAddr,
        port: (Protocol, u16),
        services: &[Service],
    ) -> Result<Option<String>, Error> {
        let node = list::<Node>(self.all(), ListParams::default()).await?.into_iter().find(|node| {
            has_address(node.status.iter().flat_map(|it| it.addresses.iter().flatten()).map(|it| &it.address), address)
        });
        for (service, spec) in services.iter().filter_map(|service| Some((service, service.spec.as_ref()?))) {
            let ingress =
                service.status.iter().flat_map(|it| &it.load_balancer).flat_map(|it| it.ingress.iter().flatten());
            let is_external =
                has_address(ingress.flat_map(|it| &it.ip).chain(spec.external_ips.iter().flatten()), address);
            let mut served = spec.ports.iter().flatten().flat_map(|it| {
                let numbers = [Some(it.port).filter(|_| is_external), it.node_port.filter(|_| node.is_some())];
                numbers.map(|number| port_of(number, it.protocol.as_ref()))
            });
            if served.any(|served| served == Some(port)) {
                return Ok(Some(service_name(service)));
            }
        }
        let Some(node) = node else { return Ok(None) };
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", node.name_any()));
        let has_host_port = |pod: &Pod| {
            let mut ports = pod.pod_spec().containers.iter().flat_map(|it| it.ports.iter().flatten());
            !pod_addresses(pod).is_empty() && ports.any(|it| port_of(it.host_port, it.protocol.as_ref()) == Some(port))
        };
        Ok(list(self.all(), on_node).await?.into_iter().find(has_host_port).map(|pod| pod.full_name().to_string()))
    }

    async fn endpoints(&self, service: &Service, node: Option<&str>, to: &Destination) -> Result<Vec<Path>, Error> {
        let (namespace, spec) = (service.namespace().unwrap_or_default(), service.spec.clone().unwrap_or_default());
        if let Some(host) = spec.external_name {
            return Err(Error::ExternalName(format!("{namespace}/{}", service.name_any()), host));
        }
        let ports = spec.ports.iter().flatten();
        let ports = Vec::from_iter(
            ports.filter_map(|it| Some((it.name.as_deref(), port_of(Some(it.port), it.protocol.as_ref())?))),
        );
        let asked = ports.iter().filter(|(name, (protocol, number))| to.is_port(*name, *number, *protocol));
        let asked = Vec::from_iter(asked.map(|(name, _)| name.unwrap_or_default()));
        // A headless Service's name leads straight to its pods, on any port.
        let direct = match spec.cluster_ip.as_deref() {
            Some("None") if !matches!(to.port, Some(PortName::Name(_))) => Some(numbered_port("", to)?),
            _ if asked.is_empty() => return Err(no_such_port(&service_name(service), to, ports)),
            _ => None,
        };
        let of_service = ListParams::default().labels(&format!("kubernetes.io/service-name={}", service.name_any()));
        let slices = list::<EndpointSlice>(self.within(&namespace), of_service).await?;
        let (pods, mut paths) = (list::<Pod>(self.within(&namespace), ListParams::default()).await?, Vec::new());
        let is_headless = spec.cluster_ip.as_deref() == Some("None");
        let only_on = node.filter(|_| !is_headless && spec.internal_traffic_policy.as_deref() == Some("Local"));
        let is_used = endpoint_filter(&slices, is_headless, only_on);
        for slice in &slices {
            let targets =
                slice.ports.iter().flatten().filter(|it| asked.contains(&it.name.as_deref().unwrap_or_default()));
            let targets = targets.map(|it| port_of(it.port, it.protocol.as_ref()));
            let targets = direct.map_or_else(|| Vec::from_iter(targets), |port| vec![port]);
            for endpoint in slice.endpoints.iter().filter(|it| is_used(it)) {
                let Some(address) = endpoint.addresses.first().and_then(|text| text.parse().ok()) else { continue };
                let uid = endpoint.target_ref.as_ref().and_then(|target| target.uid.as_ref());
                let server = match pods.iter().find(|pod| pod.metadata.uid.as_ref() == uid) {
                    Some(pod) => End::of_pod(pod),
                    None => self.pod_at(address).await?.map_or(End::of_address(address), |pod| End::of_pod(&pod)),
                };
                paths.extend(targets.iter().map(|port| Path::To(server.clone(), *port)));
            }
        }
        let none = if only_on.is_some() { Path::NoLocalEndpoints } else { Path::NoEndpoints };
        Ok(if paths.is_empty() { vec![none(service_name(service))] } else { paths })
    }
}

/// Accepts the ready endpoints. If there are none, kube-proxy uses those that still serve as they terminate, but DNS
/// does not list them for a headless Service.
fn endpoint_filter(slices: &[EndpointSlice], is_headless: bool, only_on: Option<&str>) -> impl Fn(&Endpoint) -> bool {
    let is_near = move |it: &Endpoint| only_on.is_none_or(|node| it.node_name.as_deref() == Some(node));
    let is_ready = |it: &Endpoint| it.conditions.as_ref().and_then(|it| it.ready) != Some(false);
    let is_draining = |it: &Endpoint| {
        it.conditions.as_ref().is_some_and(|it| it.serving != Some(false) && it.terminating == Some(true))
    };
    let only_ready = is_headless || slices.iter().flat_map(|it| &it.endpoints).any(|it| is_near(it) && is_ready(it));
    move |it| is_near(it) && if only_ready { is_ready(it) } else { is_draining(it) }
}

fn to_pod(pod: &Pod, to: &Destination) -> Result<Path, Error> {
    let (server, named) = (End::of_pod(pod), PodRecord::of(pod).named_ports);
    let Some(PortName::Name(_)) = to.port else { return Ok(Path::To(server, numbered_port("", to)?)) };
    match named.iter().find(|it| to.is_port(Some(&it.name), it.port, it.protocol)) {
        Some(found) => Ok(Path::To(server, Some((found.protocol, found.port)))),
        None => {
            Err(no_such_port(&server.report.name, to, named.iter().map(|it| (Some(&*it.name), (it.protocol, it.port)))))
        }
    }
}

/// `host` has no named ports.
fn numbered_port(host: &str, to: &Destination) -> Result<Option<(Protocol, u16)>, Error> {
    match to.port {
        Some(PortName::Number(number)) => Ok(Some((to.protocol.unwrap_or(Protocol::Tcp), number))),
        Some(PortName::Name(_)) => Err(no_such_port(host, to, [])),
        None => Ok(None),
    }
}

fn no_such_port<'a>(
    name: &str,
    to: &Destination,
    ports: impl IntoIterator<Item = (Option<&'a str>, (Protocol, u16))>,
) -> Error {
    let show = |(name, (protocol, number)): (Option<&str>, _)| match name {
        Some(name) => format!("{number}/{protocol} ({name})"),
        None => format!("{number}/{protocol}"),
    };
    let others = Vec::from_iter(ports.into_iter().map(show)).join(", ");
    let port = to.port.iter().map(ToString::to_string).chain(to.protocol.map(|it| format!("/{it}"))).collect();
    Error::NoSuchPort {
        name: name.to_owned(),
        port,
        others: if others.is_empty() { others } else { format!("; it has {others}") },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_terminating_endpoint_is_used_only_where_kube_proxy_has_no_ready_one() {
        let on = |node, ready: bool, serving| {
            let conditions = json!({"ready": ready, "serving": serving, "terminating": !ready});
            json!({"addresses": [], "nodeName": node, "conditions": conditions})
        };
        let endpoints = [on("a", true, true), on("b", false, true), on("b", false, false)];
        let slices = [serde_json::from_value(json!({"addressType": "IPv4", "endpoints": endpoints})).unwrap()];
        let used = |only_on| {
            Vec::from_iter(
                slices[..]
                    .iter()
                    .flat_map(|it: &EndpointSlice| &it.endpoints)
                    .map(endpoint_filter(&slices, false, only_on)),
            )
        };
        assert_eq!(used(None), [true, false, false]);
        assert_eq!(used(Some("b")), [false, true, false]);
        assert_eq!(used(Some("c")), [false; 3]);
    }
}
