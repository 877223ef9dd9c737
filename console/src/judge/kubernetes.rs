//! The API server, the scheduler's rights there, and the Nodes' ranges.

use ipnet::IpNet;
use mesolet_runtime::NetworkPlugin;

use super::release;
use crate::SchedulerPlan;
use crate::facts::{Agent, Flags, Kubernetes};
use crate::report::Notes;

const KUBERNETES: (u32, u32) = (1, 34);
/// An API server may be this many releases newer than a kubelet, and no older.
const VERSION_SKEW: u32 = 3;
const ALLOCATE: &str = "give kube-controller-manager --allocate-node-cidrs and a --cluster-cidr with room for every \
                        agent (kubeadm: podSubnet), unless the agents' own CNI network hands out addresses";

pub(super) fn judge(
    notes: &mut Notes,
    plan: &SchedulerPlan,
    facts: Option<&Result<Kubernetes, String>>,
    agents: &[Agent],
) {
    match facts {
        Some(Ok(facts)) => {
            api_server(notes, plan, facts, agents);
            permissions(notes, facts);
            let network = &plan.node.runtime.network;
            if network.network_plugin != Some(NetworkPlugin::Runtime) {
                pod_cidrs(notes, facts, agents, network.cni_conf_dir.is_some());
            }
        }
        Some(Err(cause)) => notes.fail("api-server", cause, "correct --kubeconfig, or start the API server"),
        None if plan.node.cluster => notes.unknown(
            "api-server",
            "there is no kubeconfig",
            "give the scheduler's --kubeconfig; KUBECONFIG is read only when no cluster is named",
        ),
        None => {}
    }
}

fn api_server(notes: &mut Notes, plan: &SchedulerPlan, facts: &Kubernetes, agents: &[Agent]) {
    let (major, minor) = KUBERNETES;
    let found = format!("Kubernetes {} at {}", facts.version, facts.url);
    if release(&facts.version).is_some_and(|it| (KUBERNETES..=(major, minor + VERSION_SKEW)).contains(&it)) {
        notes.ok("api-server", found);
    } else {
        notes.warn(
            "api-server",
            format_args!("{found}, and mesolet's kubelet is that of {major}.{minor}"),
            format_args!("run a control plane from {major}.{minor} to {major}.{}", minor + VERSION_SKEW),
        );
    }
    let told = plan.node.api_server.as_ref().unwrap_or(&facts.url);
    let host =
        url::Url::parse(told).ok().filter(|url| url.scheme() == "https").and_then(|it| Some(it.host()?.to_owned()));
    let loopback = match &host {
        Some(url::Host::Ipv4(ip)) => ip.is_loopback(),
        Some(url::Host::Ipv6(ip)) => ip.is_loopback(),
        Some(url::Host::Domain(name)) => name == "localhost",
        None => false,
    };
    if host.is_none() || loopback && agents.iter().any(|agent| agent.ip.is_some_and(|ip| !ip.is_loopback())) {
        notes.fail(
            "api-server",
            format_args!("agents would be told to use {told}"),
            "give --advertise-api-server an https:// address that they reach",
        );
    }
}

fn permissions(notes: &mut Notes, facts: &Kubernetes) {
    let user = facts.user.as_deref().unwrap_or("the kubeconfig's user");
    match &facts.lacking {
        Ok(lacking) if lacking.is_empty() => {
            notes.ok("permissions", format_args!("{user} may do all that a scheduler does"))
        }
        Ok(lacking) => notes.fail(
            "permissions",
            format_args!("{user} may not {}", lacking.join(", ")),
            "apply deploy/rbac.yaml, with this user, --framework-name and --namespace in it",
        ),
        Err(cause) => notes.fail("permissions", cause, "use a kubeconfig that this API server accepts"),
    }
}

/// `own_network` is whether the operator has said that the agents have a CNI configuration.
fn pod_cidrs(notes: &mut Notes, facts: &Kubernetes, agents: &[Agent], own_network: bool) {
    let nodes = match &facts.nodes {
        Ok(nodes) => nodes,
        Err(cause) => return notes.unknown("pod-cidrs", cause, "let the kubeconfig's user list nodes"),
    };
    let wanted = nodes.len() + agents.iter().filter(|agent| !nodes.contains_key(&agent.name)).count();
    let room = facts.controller_flags.as_ref().map(ranges_to_give);
    let report = if own_network { Notes::warn } else { Notes::fail };
    let wanting = |notes: &mut Notes, message: String| report(notes, "pod-cidrs", message, ALLOCATE);
    for agent in agents {
        notes.about(&agent.name, |notes| match (nodes.get(&agent.name), room) {
            (Some(node), _) if !node.made_by_mesolet => notes.fail(
                "pod-cidrs",
                "a Node that mesolet did not make has the agent's name, so the agent gets no pods",
                "delete that Node, or give the agent another --hostname",
            ),
            (Some(node), _) => match node.pod_cidr {
                None => wanting(notes, "its Node has no podCIDR, so its pods wait for a network".to_owned()),
                Some(range) => match agents.iter().find(|it| it.ip.is_some_and(|ip| range.contains(&ip))) {
                    Some(inside) => notes.fail(
                        "pod-cidrs",
                        format_args!("its pods' range, {range}, holds the address of the agent {}", inside.name),
                        "give kube-controller-manager a --cluster-cidr that no machine is in, and delete the Nodes",
                    ),
                    None => notes.ok("pod-cidrs", "its Node has a range for pods"),
                },
            },
            (None, Some(0)) => wanting(notes, "the controller manager gives Nodes no range for pods".to_owned()),
            (None, Some(room)) if room < wanted as u128 => {
                wanting(notes, format!("the controller manager has {room} ranges for {wanted} Nodes"));
            }
            (None, Some(_)) => {
                notes.ok("pod-cidrs", "it has no Node yet, and the controller manager has a range for one")
            }
            (None, None) => notes.unknown("pod-cidrs", "it has no Node yet", "start the scheduler, and check again"),
        });
    }
}

fn ranges_to_give(flags: &Flags) -> u128 {
    let allocates = flags.get("allocate-node-cidrs").is_some_and(|it| it == "true");
    let cluster = flags.get("cluster-cidr").and_then(|list| list.split(',').next()?.parse::<IpNet>().ok());
    let Some(cluster) = cluster.filter(|_| allocates) else { return 0 };
    let (family, default) = if cluster.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
    let size = flags.get("node-cidr-mask-size").or(flags.get(&format!("node-cidr-mask-size-{family}")));
    let size = size.and_then(|size| size.parse::<u8>().ok()).unwrap_or(default);
    size.checked_sub(cluster.prefix_len()).map_or(0, |bits| 1 << bits.min(127))
}
