//! Whether an executor could run pods on a machine.

use mesolet_network::BRIDGE_PLUGINS;
use mesolet_runtime::{CgroupDriver, NetworkPlugin};

use super::{GOOD_MESOS, release};
use crate::NodePlan;
use crate::facts::{Machine, Runtime};
use crate::report::Notes;

pub(super) fn judge(notes: &mut Notes, plan: &NodePlan, facts: &Machine) {
    privileges(notes, facts);
    cgroups(notes, facts);
    match &facts.runtime {
        Ok(found) => {
            runtime(notes, found);
            cgroup_driver(notes, facts, found);
            network(notes, plan, facts, found);
        }
        Err(cause) => {
            // The runtime's errors end with their way out.
            let (cause, fix) = cause.rsplit_once("; ").unwrap_or((cause, "start Docker or containerd"));
            notes.fail("runtime", cause, fix);
        }
    }
    programs(notes, plan, facts);
    if let Some((url, dialled)) = plan.api_server.as_ref().zip(facts.api_server_dial.as_ref()) {
        match dialled {
            Ok(()) => notes.ok("api-server", format_args!("the node reaches {url}")),
            Err(cause) => notes.fail(
                "api-server",
                format_args!("the node does not reach {url}: {cause}"),
                "open the way, or give the scheduler an address that agents reach, with --advertise-api-server",
            ),
        }
    }
}

fn privileges(notes: &mut Notes, facts: &Machine) {
    let needed = Vec::from_iter(facts.lacking_capabilities.iter().copied().filter(|it| *it != "CAP_SYS_RESOURCE"));
    if facts.user_id != 0 {
        notes.fail(
            "privileges",
            format_args!("this is user {}, and an executor makes cgroups and mounts", facts.user_id),
            "run the agent, and this check, as root",
        );
    } else if !needed.is_empty() {
        notes.fail(
            "privileges",
            format_args!("root lacks {} here", needed.join(", ")),
            "run the agent outside any container or in a privileged one, and do not narrow its capabilities",
        );
    } else if !facts.lacking_capabilities.is_empty() {
        notes.warn(
            "privileges",
            "root lacks CAP_SYS_RESOURCE here, so nothing shields the executor or Guaranteed pods from the OOM killer",
            "grant it if you can; otherwise containerd needs restrict_oom_score_adj = true",
        );
    } else {
        notes.ok("privileges", "root, with the capabilities that an executor needs");
    }
}

fn cgroups(notes: &mut Notes, facts: &Machine) {
    let cgroups = &facts.cgroups;
    let version = if cgroups.v2 { "cgroup v2" } else { "cgroup v1" };
    let lacks = |name: &&str| !cgroups.controllers.iter().any(|it| it == name);
    let enable =
        |name: &str| format!("mount it below /sys/fs/cgroup; if the kernel hides it, boot with cgroup_enable={name}");
    let old_agent = facts.agent.iter().flatten().find(|it| release(&it.version).is_some_and(|it| it <= GOOD_MESOS));
    if let Some(name) = ["cpu", "memory"].into_iter().find(lacks) {
        notes.fail("cgroups", format_args!("{version} has no {name} controller"), enable(name));
    } else if cgroups.read_only {
        notes.fail("cgroups", "/sys/fs/cgroup is read-only", "mount it writable, also inside the agent's container");
    } else if lacks(&"pids") {
        notes.warn("cgroups", format_args!("{version} has no pids controller, for --pod-max-pids"), enable("pids"));
    } else if let Some(agent) = old_agent.filter(|_| cgroups.v2) {
        notes.warn(
            "cgroups",
            format_args!("cgroup v2, on which Mesos {} cannot isolate other frameworks' tasks", agent.version),
            "move to Clusterd, or boot with systemd.unified_cgroup_hierarchy=0",
        );
    } else {
        notes.ok("cgroups", format_args!("{version}, with cpu, memory and pids"));
    }
}

fn runtime(notes: &mut Notes, found: &Runtime) {
    notes.ok("runtime", format_args!("{} {}", found.info.name, found.info.version));
    if !found.info.live_restore {
        notes.warn(
            "runtime",
            "a restart of Docker kills every container",
            "put \"live-restore\": true in /etc/docker/daemon.json, and reload Docker",
        );
    }
    if !found.process_visible {
        notes.warn(
            "runtime",
            "its process cannot be seen from here, so it may not see Secret, memory and subPath volumes",
            "reach it through its Unix socket, and run the agent in the host's PID namespace",
        );
    }
}

fn cgroup_driver(notes: &mut Notes, facts: &Machine, found: &Runtime) {
    let choose = |driver: &str| match found.info.name.as_str() {
        "docker" => format!("put \"exec-opts\": [\"native.cgroupdriver={driver}\"] in /etc/docker/daemon.json"),
        "containerd" => format!("set SystemdCgroup = {} in containerd's options for runc", driver == "systemd"),
        _ => format!("set the runtime's cgroup driver to {driver}"),
    };
    match (found.info.cgroup_driver, facts.systemd) {
        (CgroupDriver::Systemd, true) => notes.ok("cgroup-driver", "systemd"),
        (CgroupDriver::Systemd, false) => notes.fail(
            "cgroup-driver",
            "the runtime leaves cgroups to systemd, and there is no /run/systemd/private",
            format_args!("make that socket visible to the agent, or {}", choose("cgroupfs")),
        ),
        (CgroupDriver::Cgroupfs, true) if facts.cgroups.v2 => {
            notes.warn("cgroup-driver", "cgroupfs, on a cgroup v2 tree that systemd manages too", choose("systemd"))
        }
        (CgroupDriver::Cgroupfs, _) => notes.ok("cgroup-driver", "cgroupfs"),
    }
}

fn network(notes: &mut Notes, plan: &NodePlan, facts: &Machine, found: &Runtime) {
    let (options, docker) = (&plan.runtime.network, found.info.name == "docker");
    let bridge = options.pod_cidr.is_some() || plan.cluster && options.network_plugin != Some(NetworkPlugin::Runtime);
    if docker && !bridge && !options.uses_cni() {
        return match plan.cluster {
            true => notes.warn(
                "cni",
                "pods are on Docker's own bridge, which other nodes do not reach",
                "leave --network-plugin out",
            ),
            false => notes.ok("cni", "pods are on Docker's own bridge"),
        };
    }
    let dir = found.info.cni_conf_dir.display();
    let (network, needed) = match &found.network {
        Ok(Some((name, plugins))) => (format!("the network {name} in {dir}"), plugins.clone()),
        Ok(None) if bridge => ("mesolet's own bridge".to_owned(), BRIDGE_PLUGINS.map(str::to_owned).into()),
        Ok(None) => {
            let message = format!("there is no CNI configuration in {dir}, so only hostNetwork pods can run");
            return notes.fail("cni", message, "install one, or give --pod-cidr for a bridge");
        }
        Err(cause) => {
            let (cause, fix) = cause.rsplit_once("; ").unwrap_or((cause, "correct the directory"));
            return notes.fail("cni", cause, fix);
        }
    };
    let served = docker && plan.cluster && plan.executor_path.is_none() && options.cni_bin_dir.is_empty();
    let absent = Vec::from_iter(needed.iter().filter(|it| !found.plugins.contains(it)).map(String::as_str));
    let dirs = Vec::from_iter(found.info.cni_bin_dirs.iter().map(|dir| dir.display().to_string())).join(", ");
    if dirs.is_empty() {
        let message = format!("the runtime does not say where it looks for the plugins of {network}");
        notes.unknown("cni", message, format_args!("make sure that it has {}", needed.join(", ")));
    } else if absent.is_empty() {
        notes.ok("cni", format_args!("{network}, with its plugins"));
    } else if served && absent.iter().all(|it| BRIDGE_PLUGINS.contains(it)) {
        notes.ok("cni", format_args!("{network}, with plugins that the scheduler must serve: {}", absent.join(", ")));
    } else {
        let fix = if docker { "or give --cni-bin-dir" } else { "or change the runtime's bin_dir" };
        notes.fail(
            "cni",
            format_args!("{network} needs plugins that are not in {dirs}: {}", absent.join(", ")),
            format_args!("install them (Debian: containernetworking-plugins), {fix}"),
        );
    }
    if !facts.iptables {
        notes.fail("cni", "there is no iptables, for host ports, Services and the way out", "install iptables");
    }
    if plan.cluster && !facts.bridge_netfilter {
        notes.warn(
            "cni",
            "the kernel has no br_netfilter, so a pod cannot reach a Service whose pod is on its own node",
            "install the kernel's modules, and run `modprobe br_netfilter`",
        );
    }
}

fn programs(notes: &mut Notes, plan: &NodePlan, facts: &Machine) {
    match (&plan.executor_path, plan.fetch_from.as_ref().zip(facts.fetch_dial.as_ref())) {
        (Some(path), _) if facts.has_executor => notes.ok("executor", format_args!("installed as {path}")),
        (Some(path), _) => notes.fail(
            "executor",
            format_args!("there is no program {path}"),
            "install mesolet there, or leave --executor-path out, so that agents fetch it",
        ),
        (None, Some((address, Ok(())))) => {
            notes.ok("executor", format_args!("the node reaches {address}, to fetch it"))
        }
        (None, Some((address, Err(cause)))) => notes.fail(
            "executor",
            format_args!("the node does not reach {address}, to fetch it: {cause}"),
            "start the scheduler, open the way, or give it an address that agents reach, with --fetch-advertise",
        ),
        (None, None) => {}
    }
    let installed = plan.executor_path.is_some() || plan.proxy_path.is_some();
    if plan.cluster && plan.run_proxy && installed && !facts.has_proxy {
        let place = plan.proxy_path.as_ref().map_or("on PATH".to_owned(), |path| format!("at {}", path.display()));
        notes.fail(
            "kube-proxy",
            format_args!("there is none {place}, so Services do not work"),
            "install it, or give --run-proxy=false beside a kube-proxy DaemonSet",
        );
    }
}
