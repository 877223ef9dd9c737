//! The API server, the scheduler's permissions there, and the Nodes' pod CIDRs.

use ipnet::IpNet;
use mesolet_runtime::PodNetworkMode;

use super::release;
use crate::doctor::observed::{Flags, ObservedAgent, ObservedKubernetes, ObservedNode};
use crate::doctor::{ClusterCheck, Findings};

const KUBERNETES: (u32, u32) = (1, 34);
const OLDEST_API_SERVER: (u32, u32) = (1, 33);
/// An API server may be this many releases newer than a kubelet.
const VERSION_SKEW: u32 = 3;
const ALLOCATE_CIDRS_FIX: &str = "give kube-controller-manager --allocate-node-cidrs and a --cluster-cidr with room for every \
                        agent (kubeadm: podSubnet), unless the agents' own CNI network hands out addresses";

pub(super) fn check(report: &mut Findings, options: &ClusterCheck, api: &ObservedKubernetes, agents: &[ObservedAgent]) {
    let (major, minor) = KUBERNETES;
    let found = format!("Kubernetes {} at {}", api.version, api.url);
    if release(&api.version).is_some_and(|it| (OLDEST_API_SERVER..=(major, minor + VERSION_SKEW)).contains(&it)) {
        report.ok("api-server", found);
    } else {
        let fix =
            format!("run a control plane from {major}.{} to {major}.{}", OLDEST_API_SERVER.1, minor + VERSION_SKEW);
        report.warn("api-server", format!("{found}, and mesolet's kubelet is that of {major}.{minor}"), fix);
    }
    let advertised = options.node.api_server.as_ref().unwrap_or(&api.url);
    let url = url::Url::parse(advertised).ok().filter(|url| url.scheme() == "https");
    let has_remote_agents = agents.iter().any(ObservedAgent::is_remote);
    let is_unusable = match url.as_ref().and_then(url::Url::host) {
        Some(url::Host::Ipv4(ip)) => ip.is_loopback() && has_remote_agents,
        Some(url::Host::Ipv6(ip)) => ip.is_loopback() && has_remote_agents,
        Some(url::Host::Domain(name)) => name == "localhost" && has_remote_agents,
        None => true,
    };
    if is_unusable {
        let fix = "give --advertise-api-server an https:// address that they reach";
        report.fail("api-server", format!("agents would be told to use {advertised}"), fix);
    }
    permissions(report, api);
    let network = &options.node.runtime.network;
    if let Some(mode) = network.cluster_mode() {
        pod_cidrs(report, api, agents, mode == PodNetworkMode::Cni);
    }
}

fn permissions(report: &mut Findings, observed: &ObservedKubernetes) {
    let user = observed.user.as_deref().unwrap_or("the kubeconfig's user");
    let fix = "apply deploy/rbac.yaml, with this user, --framework-name and --namespace in it";
    match observed.missing_permissions.as_deref() {
        Ok([]) => report.ok("permissions", format!("{user} may do all that a scheduler does")),
        Ok(missing) => report.fail("permissions", format!("{user} may not {}", missing.join(", ")), fix),
        Err(cause) => report.fail("permissions", cause, "use a kubeconfig that this API server accepts"),
    }
}

/// `own_network` is whether pods are on a CNI network, which may not need the ranges.
fn pod_cidrs(report: &mut Findings, observed: &ObservedKubernetes, agents: &[ObservedAgent], own_network: bool) {
    let nodes = match &observed.nodes {
        Ok(nodes) => nodes,
        Err(cause) => return report.unknown("pod-cidrs", cause, "let the kubeconfig's user list nodes"),
    };
    let wanted = nodes.len() + agents.iter().filter(|agent| !nodes.contains_key(&agent.name)).count();
    let capacity = observed.controller_flags.as_ref().map(pod_cidr_capacity);
    let add = if own_network { Findings::warn } else { Findings::fail };
    let no_range = |report: &mut Findings, message: String| add(report, "pod-cidrs", message, ALLOCATE_CIDRS_FIX);
    for agent in agents {
        report.for_agent(&agent.name, |report| match (nodes.get(&agent.name), capacity) {
            (Some(node), _) if !node.made_by_mesolet => {
                let message = "a Node that mesolet did not make has the agent's name, so the agent gets no pods";
                let fix = "delete that Node, or give the agent another --hostname";
                report.fail("pod-cidrs", message, fix);
            }
            (Some(ObservedNode { pod_cidr: Some(range), .. }), _) => {
                let Some(inside) = agents.iter().find(|it| it.ip.is_some_and(|ip| range.contains(&ip))) else {
                    return report.ok("pod-cidrs", "its Node has a range for pods");
                };
                let message = format!("its pods' range, {range}, holds the address of the agent {}", inside.name);
                let fix = "give kube-controller-manager a --cluster-cidr that no machine is in, and delete the Nodes";
                report.fail("pod-cidrs", message, fix);
            }
            (Some(_), _) => no_range(report, "its Node has no podCIDR, so its pods wait for a network".to_owned()),
            (None, Some(0)) => no_range(report, "the controller manager gives Nodes no range for pods".to_owned()),
            (None, Some(capacity)) if capacity < wanted as u128 => {
                no_range(report, format!("the controller manager has {capacity} ranges for {wanted} Nodes"));
            }
            (None, Some(_)) => {
                report.ok("pod-cidrs", "it has no Node yet, and the controller manager has a range for one")
            }
            (None, None) => report.unknown("pod-cidrs", "it has no Node yet", "start the scheduler, and check again"),
        });
    }
}

/// How many Nodes the controller manager with these flags can give a pod CIDR.
fn pod_cidr_capacity(flags: &Flags) -> u128 {
    let allocates = flags.get("allocate-node-cidrs").is_some_and(|it| it == "true");
    let cluster = flags.get("cluster-cidr").and_then(|list| list.split(',').next()?.parse::<IpNet>().ok());
    let Some(cluster) = cluster.filter(|_| allocates) else { return 0 };
    let (family, default) = if cluster.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
    let size = flags.get("node-cidr-mask-size").or(flags.get(&format!("node-cidr-mask-size-{family}")));
    let size = size.and_then(|size| size.parse::<u8>().ok()).unwrap_or(default);
    size.checked_sub(cluster.prefix_len()).map_or(0, |bits| 1 << bits.min(127))
}
