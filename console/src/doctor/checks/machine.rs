//! Whether an executor could run pods on a machine.

use mesolet_contract::agent_flags::is_clusterd;
use mesolet_network::BRIDGE_PLUGINS;
use mesolet_runtime::PodNetworkMode;
use mesolet_runtime::{CgroupDriver, RuntimeCapability};

use super::release;
use super::version::LAST_APACHE;
use crate::doctor::observed::{CollectError, ObservedMachine, ObservedRuntime};
use crate::doctor::{Findings, NodeCheck};

const REACH_API_SERVER: &str =
    "open the route or firewall, or give the scheduler an address that agents reach, with --advertise-api-server";
const REACH_SCHEDULER: &str =
    "start the scheduler, open the route or firewall, or give it an address that agents reach, with --fetch-advertise";
const SHARE_CERTIFICATE: &str = "give executors the agent's own LIBPROCESS_SSL_CERT_FILE and LIBPROCESS_SSL_KEY_FILE, in its \
                                 --executor_environment_variables";

pub(super) fn check(report: &mut Findings, options: &NodeCheck, observed: &ObservedMachine) {
    privileges(report, observed);
    cgroups(report, observed);
    match &observed.runtime {
        Ok(found) => {
            runtime(report, found);
            cgroup_driver(report, observed, found);
            network(report, options, observed, found);
        }
        Err(error) => runtime_error(report, "runtime", error, "start Docker or containerd"),
    }
    nft(report, options, observed);
    programs(report, options, observed);
    match &observed.agent_tls {
        Some(Ok(())) => report.ok("agent-tls", "an executor and the agent accept each other's certificates"),
        Some(Err(cause)) => report.fail("agent-tls", format!("for an executor: {cause}"), SHARE_CERTIFICATE),
        None => {}
    }
    match options.api_server.as_ref().zip(observed.api_server_dial.as_ref()) {
        Some((url, Ok(()))) => report.ok("api-server", format!("the node reaches {url}")),
        Some((url, Err(cause))) => {
            report.fail("api-server", format!("the node does not reach {url}: {cause}"), REACH_API_SERVER)
        }
        None => {}
    }
}

/// Most of the runtime's messages end with a fix, after a semicolon. That part is shown as the finding's fix.
/// The errors have no field for it, since every other caller prints them whole. The split decides only the layout.
fn runtime_error(report: &mut Findings, check: &str, error: &CollectError, default_fix: &str) {
    let text = error.to_string();
    let (message, fix) = text.rsplit_once("; ").unwrap_or((&text, default_fix));
    report.fail(check, message, fix);
}

fn privileges(report: &mut Findings, observed: &ObservedMachine) {
    let needed = Vec::from_iter(observed.missing_capabilities.iter().copied().filter(|it| *it != "CAP_SYS_RESOURCE"));
    if observed.user_id != 0 {
        let message = format!("this is user {}, and an executor makes cgroups and mounts", observed.user_id);
        let fix = "run the agent, and this check, as root";
        report.fail("privileges", message, fix);
    } else if !needed.is_empty() {
        let fix = "run the agent outside any container or in a privileged one, and do not narrow its capabilities";
        report.fail("privileges", format!("root lacks {} here", needed.join(", ")), fix);
    } else if !observed.missing_capabilities.is_empty() {
        let message =
            "root lacks CAP_SYS_RESOURCE here, so nothing shields the executor or Guaranteed pods from the OOM killer";
        let fix = "grant it if you can; otherwise containerd needs restrict_oom_score_adj = true";
        report.warn("privileges", message, fix);
    } else {
        report.ok("privileges", "root, with the capabilities that an executor needs");
    }
}

fn cgroups(report: &mut Findings, observed: &ObservedMachine) {
    let cgroups = &observed.cgroups;
    let version = if cgroups.v2 { "cgroup v2" } else { "cgroup v1" };
    let lacks = |name: &&str| !cgroups.controllers.iter().any(|it| it == name);
    let enable =
        |name: &str| format!("mount it below /sys/fs/cgroup; if the kernel hides it, boot with cgroup_enable={name}");
    let mut apache = observed.agent.iter().flatten().filter(|it| it.flags.as_ref().is_ok_and(|it| !is_clusterd(it)));
    let old_agent = apache.find(|it| release(&it.version).is_some_and(|it| it <= LAST_APACHE));
    if let Some(name) = ["cpu", "memory"].into_iter().find(lacks) {
        report.fail("cgroups", format!("{version} has no {name} controller"), enable(name));
    } else if cgroups.read_only {
        report.fail("cgroups", "/sys/fs/cgroup is read-only", "mount it writable, also inside the agent's container");
    } else if lacks(&"pids") {
        report.warn("cgroups", format!("{version} has no pids controller, for --pod-max-pids"), enable("pids"));
    } else if let Some(agent) = old_agent.filter(|_| cgroups.v2) {
        let message = format!("cgroup v2, on which Mesos {} cannot isolate other frameworks' tasks", agent.version);
        let fix = "move to Clusterd, or boot with systemd.unified_cgroup_hierarchy=0";
        report.warn("cgroups", message, fix);
    } else {
        report.ok("cgroups", format!("{version}, with cpu, memory and pids"));
    }
}

fn runtime(report: &mut Findings, found: &ObservedRuntime) {
    report.ok("runtime", format!("{} {}", found.info.name, found.info.version));
    if !found.info.live_restore {
        let fix = "put \"live-restore\": true in /etc/docker/daemon.json, and reload Docker";
        report.warn("runtime", "a restart of Docker kills every container", fix);
    }
    if !found.process_visible {
        let message = "its process cannot be seen from here, so it may not see Secret, memory and subPath volumes";
        let fix = "reach it through its Unix socket, and run the agent in the host's PID namespace";
        report.warn("runtime", message, fix);
    }
}

fn cgroup_driver(report: &mut Findings, observed: &ObservedMachine, found: &ObservedRuntime) {
    let choose = |driver: &str| match found.info.name.as_str() {
        "docker" => format!("put \"exec-opts\": [\"native.cgroupdriver={driver}\"] in /etc/docker/daemon.json"),
        "containerd" => format!("set SystemdCgroup = {} in containerd's options for runc", driver == "systemd"),
        _ => format!("set the runtime's cgroup driver to {driver}"),
    };
    match (found.info.cgroup_driver, observed.systemd) {
        (CgroupDriver::Systemd, true) => report.ok("cgroup-driver", "systemd"),
        (CgroupDriver::Systemd, false) => {
            let message = "the runtime leaves cgroups to systemd, and there is no /run/systemd/private";
            let fix = format!("make that socket visible to the agent, or {}", choose("cgroupfs"));
            report.fail("cgroup-driver", message, fix);
        }
        (CgroupDriver::Cgroupfs, true) if observed.cgroups.v2 => {
            report.warn("cgroup-driver", "cgroupfs, on a cgroup v2 tree that systemd manages too", choose("systemd"))
        }
        (CgroupDriver::Cgroupfs, _) => report.ok("cgroup-driver", "cgroupfs"),
    }
}

fn network(report: &mut Findings, options: &NodeCheck, observed: &ObservedMachine, found: &ObservedRuntime) {
    let (settings, supports) = (&options.runtime.network, |capability| found.info.capabilities.contains(&capability));
    let mode = if options.cluster { settings.cluster_mode() } else { settings.pod_network };
    let bridge = settings.pod_cidr.is_some() || options.cluster && mode == Some(PodNetworkMode::Mesolet);
    if supports(RuntimeCapability::DefaultBridge) && !bridge && !settings.uses_cni() {
        let (message, fix) = ("pods are on Docker's own bridge", "leave --network-plugin out");
        return match options.cluster {
            true => report.warn("cni", format!("{message}, which other nodes do not reach"), fix),
            false => report.ok("cni", message),
        };
    }
    let dir = found.info.cni_conf_dir.display();
    let is_foreign = mode == Some(PodNetworkMode::Mesolet) && found.network_file.is_some();
    if let Some(file) = found.network_file.as_ref().filter(|_| is_foreign) {
        let message = format!("with mesolet's own network, {} keeps new pods off the Node", file.display());
        // With no flag, the cluster may have had a CNI network, which then stays.
        let add = if settings.pod_network.is_some() { Findings::fail } else { Findings::warn };
        add(report, "pod-network", message, "remove the file, or give --pod-network cni");
    }
    network_tools(report, options, observed, options.cluster && mode == Some(PodNetworkMode::Mesolet));
    let (network, needed) = match &found.network {
        Ok(Some((name, plugins))) => (format!("the network {name} in {dir}"), plugins.clone()),
        Ok(None) if bridge => ("mesolet's own bridge".to_owned(), BRIDGE_PLUGINS.map(str::to_owned).into()),
        Ok(None) if options.cluster && mode == Some(PodNetworkMode::Cni) => {
            let message = format!("there is no CNI configuration in {dir}, so the Node is not ready");
            return report.warn("pod-network", message, "install the CNI network, or give --pod-network mesolet");
        }
        Ok(None) => {
            let message = format!("there is no CNI configuration in {dir}, so only hostNetwork pods can run");
            return report.fail("cni", message, "install one, or give --pod-cidr for a bridge");
        }
        Err(error) => return runtime_error(report, "cni", error, "correct the directory"),
    };
    let takes_bin_dirs = supports(RuntimeCapability::CniBinDirs);
    let served =
        takes_bin_dirs && options.cluster && options.executor_path.is_none() && settings.cni_bin_dir.is_empty();
    let absent = Vec::from_iter(needed.iter().filter(|it| !found.plugins.contains(it)).map(String::as_str));
    let dirs = Vec::from_iter(found.info.cni_bin_dirs.iter().map(|dir| dir.display().to_string())).join(", ");
    if dirs.is_empty() {
        let message = format!("the runtime does not say where it looks for the plugins of {network}");
        report.unknown("cni", message, format!("make sure that it has {}", needed.join(", ")));
    } else if absent.is_empty() {
        report.ok("cni", format!("{network}, with its plugins"));
    } else if served && absent.iter().all(|it| BRIDGE_PLUGINS.contains(it)) {
        report.ok("cni", format!("{network}, with plugins that the scheduler must serve: {}", absent.join(", ")));
    } else {
        let or_else = if takes_bin_dirs { "give --cni-bin-dir" } else { "change the runtime's bin_dir" };
        let fix = format!("install them (Debian: containernetworking-plugins), or {or_else}");
        report.fail("cni", format!("{network} needs plugins that are not in {dirs}: {}", absent.join(", ")), fix);
    }
}

/// `own_network` is whether the node is part of a cluster on mesolet's own network.
fn network_tools(report: &mut Findings, options: &NodeCheck, observed: &ObservedMachine, own_network: bool) {
    let modprobe = |module| format!("install the kernel's modules, and run `modprobe {module}`");
    if own_network && !observed.vxlan {
        let message = "the kernel has no vxlan, so pods reach only the nodes on this node's link";
        report.warn("cni", message, modprobe("vxlan"));
    }
    if !observed.iptables {
        report.fail("cni", "there is no iptables, for host ports, Services and outbound traffic", "install iptables");
    }
    if own_network && !observed.bridge_netfilter {
        let message = "the kernel has no br_netfilter, for NetworkPolicies and Services between the pods of one node";
        report.fail("cni", message, modprobe("br_netfilter"));
    } else if options.cluster && !observed.bridge_netfilter {
        let message = "the kernel has no br_netfilter, so a pod cannot reach a Service whose pod is on its own node";
        report.warn("cni", message, modprobe("br_netfilter"));
    }
}

fn nft(report: &mut Findings, options: &NodeCheck, observed: &ObservedMachine) {
    let own_network = options.cluster && options.runtime.network.cluster_mode() == Some(PodNetworkMode::Mesolet);
    let uses = [
        (options.close_mesos, "keeping pods from Mesos"),
        (own_network && options.network_policy, "NetworkPolicies"),
        (own_network, "VXLAN"),
        (options.cluster && options.proxy_needs_nft, "--proxy-mode nftables"),
    ];
    let purposes = Vec::from_iter(uses.iter().filter(|(is_used, _)| *is_used).map(|(_, purpose)| *purpose));
    if !observed.nft && !purposes.is_empty() {
        report.fail("cni", format!("there is no nft, for {}", purposes.join(", ")), "install nftables");
    } else if let Some(error) = observed.firewall_error.as_ref().filter(|_| options.close_mesos || own_network) {
        let fix = "use Linux 5.1 or later with its nf_tables modules, and a recent nftables";
        report.fail("cni", format!("the pod firewall cannot be set: {error}"), fix);
    }
}

fn programs(report: &mut Findings, options: &NodeCheck, observed: &ObservedMachine) {
    match (&options.executor_path, options.fetch_from.as_ref().zip(observed.fetch_dial.as_ref())) {
        (Some(path), _) if observed.has_executor => report.ok("executor", format!("installed as {path}")),
        (Some(path), _) => {
            let fix = "install mesolet there, or leave --executor-path out, so that agents fetch it";
            report.fail("executor", format!("there is no program {path}"), fix);
        }
        (None, Some((address, Ok(())))) => report.ok("executor", format!("the node reaches {address}, to fetch it")),
        (None, Some((address, Err(cause)))) => {
            let message = format!("the node does not reach {address}, to fetch it: {cause}");
            report.fail("executor", message, REACH_SCHEDULER);
        }
        (None, None) => {}
    }
    if let Some(dir) = observed.noexec_work_dir.as_ref().filter(|_| options.executor_path.is_none()) {
        let message = format!("the agent's --work_dir, {dir}, is mounted noexec, so a fetched one cannot run");
        report.fail("executor", message, "remount it with exec, or install mesolet here and give --executor-path");
    }
    let installed = options.executor_path.is_some() || options.proxy_path.is_some();
    if options.cluster && options.run_proxy && installed && !observed.has_proxy {
        let place = options.proxy_path.as_ref().map_or("on PATH".to_owned(), |path| format!("at {}", path.display()));
        let fix = "install it, or give --run-proxy=false beside a kube-proxy DaemonSet";
        report.fail("kube-proxy", format!("there is none {place}, so Services do not work"), fix);
    }
}
