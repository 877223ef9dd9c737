//! Whether an executor could run pods on a machine.

use mesolet_network::BRIDGE_PLUGINS;
use mesolet_runtime::{CgroupDriver, NetworkPlugin, RuntimeCapability};

use super::version::{RECOMMENDED_MESOS, release};
use crate::doctor::error::CollectError;
use crate::doctor::observed::{ObservedMachine, ObservedRuntime};
use crate::doctor::options::NodeCheck;
use crate::doctor::report::ReportBuilder;

pub(super) fn check(report: &mut ReportBuilder, options: &NodeCheck, observed: &ObservedMachine) {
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
    programs(report, options, observed);
    if let Some((url, dialled)) = options.api_server.as_ref().zip(observed.api_server_dial.as_ref()) {
        match dialled {
            Ok(()) => report.ok("api-server", format_args!("the node reaches {url}")),
            Err(cause) => report.fail(
                "api-server",
                format_args!("the node does not reach {url}: {cause}"),
                "open the route or firewall, or give the scheduler an address that agents reach, with --advertise-api-server",
            ),
        }
    }
}

/// Most of the runtime's messages end with a fix, after a semicolon. That part is shown as the finding's fix.
fn runtime_error(report: &mut ReportBuilder, check: &str, error: &CollectError, default_fix: &str) {
    let text = error.to_string();
    let (message, fix) = text.rsplit_once("; ").unwrap_or((&text, default_fix));
    report.fail(check, message, fix);
}

fn privileges(report: &mut ReportBuilder, observed: &ObservedMachine) {
    let needed = Vec::from_iter(observed.missing_capabilities.iter().copied().filter(|it| *it != "CAP_SYS_RESOURCE"));
    if observed.user_id != 0 {
        report.fail(
            "privileges",
            format_args!("this is user {}, and an executor makes cgroups and mounts", observed.user_id),
            "run the agent, and this check, as root",
        );
    } else if !needed.is_empty() {
        report.fail(
            "privileges",
            format_args!("root lacks {} here", needed.join(", ")),
            "run the agent outside any container or in a privileged one, and do not narrow its capabilities",
        );
    } else if !observed.missing_capabilities.is_empty() {
        report.warn(
            "privileges",
            "root lacks CAP_SYS_RESOURCE here, so nothing shields the executor or Guaranteed pods from the OOM killer",
            "grant it if you can; otherwise containerd needs restrict_oom_score_adj = true",
        );
    } else {
        report.ok("privileges", "root, with the capabilities that an executor needs");
    }
}

fn cgroups(report: &mut ReportBuilder, observed: &ObservedMachine) {
    let cgroups = &observed.cgroups;
    let version = if cgroups.v2 { "cgroup v2" } else { "cgroup v1" };
    let lacks = |name: &&str| !cgroups.controllers.iter().any(|it| it == name);
    let enable =
        |name: &str| format!("mount it below /sys/fs/cgroup; if the kernel hides it, boot with cgroup_enable={name}");
    let old_agent =
        observed.agent.iter().flatten().find(|it| release(&it.version).is_some_and(|it| it <= RECOMMENDED_MESOS));
    if let Some(name) = ["cpu", "memory"].into_iter().find(lacks) {
        report.fail("cgroups", format_args!("{version} has no {name} controller"), enable(name));
    } else if cgroups.read_only {
        report.fail("cgroups", "/sys/fs/cgroup is read-only", "mount it writable, also inside the agent's container");
    } else if lacks(&"pids") {
        report.warn("cgroups", format_args!("{version} has no pids controller, for --pod-max-pids"), enable("pids"));
    } else if let Some(agent) = old_agent.filter(|_| cgroups.v2) {
        report.warn(
            "cgroups",
            format_args!("cgroup v2, on which Mesos {} cannot isolate other frameworks' tasks", agent.version),
            "move to Clusterd, or boot with systemd.unified_cgroup_hierarchy=0",
        );
    } else {
        report.ok("cgroups", format_args!("{version}, with cpu, memory and pids"));
    }
}

fn runtime(report: &mut ReportBuilder, found: &ObservedRuntime) {
    report.ok("runtime", format_args!("{} {}", found.info.name, found.info.version));
    if !found.info.live_restore {
        report.warn(
            "runtime",
            "a restart of Docker kills every container",
            "put \"live-restore\": true in /etc/docker/daemon.json, and reload Docker",
        );
    }
    if !found.process_visible {
        report.warn(
            "runtime",
            "its process cannot be seen from here, so it may not see Secret, memory and subPath volumes",
            "reach it through its Unix socket, and run the agent in the host's PID namespace",
        );
    }
}

fn cgroup_driver(report: &mut ReportBuilder, observed: &ObservedMachine, found: &ObservedRuntime) {
    let choose = |driver: &str| match found.info.name.as_str() {
        "docker" => format!("put \"exec-opts\": [\"native.cgroupdriver={driver}\"] in /etc/docker/daemon.json"),
        "containerd" => format!("set SystemdCgroup = {} in containerd's options for runc", driver == "systemd"),
        _ => format!("set the runtime's cgroup driver to {driver}"),
    };
    match (found.info.cgroup_driver, observed.systemd) {
        (CgroupDriver::Systemd, true) => report.ok("cgroup-driver", "systemd"),
        (CgroupDriver::Systemd, false) => report.fail(
            "cgroup-driver",
            "the runtime leaves cgroups to systemd, and there is no /run/systemd/private",
            format_args!("make that socket visible to the agent, or {}", choose("cgroupfs")),
        ),
        (CgroupDriver::Cgroupfs, true) if observed.cgroups.v2 => {
            report.warn("cgroup-driver", "cgroupfs, on a cgroup v2 tree that systemd manages too", choose("systemd"))
        }
        (CgroupDriver::Cgroupfs, _) => report.ok("cgroup-driver", "cgroupfs"),
    }
}

fn network(report: &mut ReportBuilder, options: &NodeCheck, observed: &ObservedMachine, found: &ObservedRuntime) {
    let (settings, supports) = (&options.runtime.network, |capability| found.capabilities.contains(&capability));
    let bridge =
        settings.pod_cidr.is_some() || options.cluster && settings.network_plugin != Some(NetworkPlugin::Runtime);
    if supports(RuntimeCapability::DefaultBridge) && !bridge && !settings.uses_cni() {
        return match options.cluster {
            true => report.warn(
                "cni",
                "pods are on Docker's own bridge, which other nodes do not reach",
                "leave --network-plugin out",
            ),
            false => report.ok("cni", "pods are on Docker's own bridge"),
        };
    }
    let dir = found.info.cni_conf_dir.display();
    let (network, needed) = match &found.network {
        Ok(Some((name, plugins))) => (format!("the network {name} in {dir}"), plugins.clone()),
        Ok(None) if bridge => ("mesolet's own bridge".to_owned(), BRIDGE_PLUGINS.map(str::to_owned).into()),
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
        report.unknown("cni", message, format_args!("make sure that it has {}", needed.join(", ")));
    } else if absent.is_empty() {
        report.ok("cni", format_args!("{network}, with its plugins"));
    } else if served && absent.iter().all(|it| BRIDGE_PLUGINS.contains(it)) {
        report.ok("cni", format_args!("{network}, with plugins that the scheduler must serve: {}", absent.join(", ")));
    } else {
        let fix = if takes_bin_dirs { "or give --cni-bin-dir" } else { "or change the runtime's bin_dir" };
        report.fail(
            "cni",
            format_args!("{network} needs plugins that are not in {dirs}: {}", absent.join(", ")),
            format_args!("install them (Debian: containernetworking-plugins), {fix}"),
        );
    }
    if !observed.iptables {
        report.fail("cni", "there is no iptables, for host ports, Services and outbound traffic", "install iptables");
    }
    if options.cluster && !observed.bridge_netfilter {
        report.warn(
            "cni",
            "the kernel has no br_netfilter, so a pod cannot reach a Service whose pod is on its own node",
            "install the kernel's modules, and run `modprobe br_netfilter`",
        );
    }
}

fn programs(report: &mut ReportBuilder, options: &NodeCheck, observed: &ObservedMachine) {
    match (&options.executor_path, options.fetch_from.as_ref().zip(observed.fetch_dial.as_ref())) {
        (Some(path), _) if observed.has_executor => report.ok("executor", format_args!("installed as {path}")),
        (Some(path), _) => report.fail(
            "executor",
            format_args!("there is no program {path}"),
            "install mesolet there, or leave --executor-path out, so that agents fetch it",
        ),
        (None, Some((address, Ok(())))) => {
            report.ok("executor", format_args!("the node reaches {address}, to fetch it"))
        }
        (None, Some((address, Err(cause)))) => report.fail(
            "executor",
            format_args!("the node does not reach {address}, to fetch it: {cause}"),
            "start the scheduler, open the route or firewall, or give it an address that agents reach, with --fetch-advertise",
        ),
        (None, None) => {}
    }
    let installed = options.executor_path.is_some() || options.proxy_path.is_some();
    if options.cluster && options.run_proxy && installed && !observed.has_proxy {
        let place = options.proxy_path.as_ref().map_or("on PATH".to_owned(), |path| format!("at {}", path.display()));
        report.fail(
            "kube-proxy",
            format_args!("there is none {place}, so Services do not work"),
            "install it, or give --run-proxy=false beside a kube-proxy DaemonSet",
        );
    }
}
