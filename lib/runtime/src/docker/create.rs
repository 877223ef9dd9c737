//! Sandbox and container specs as Docker's create requests, with CRI's meaning where Docker's defaults differ.

use std::collections::HashMap;
use std::path::Path;

use bollard::models::{
    ContainerCreateBody as Body, ContainerUpdateBody, HealthConfig, HostConfig, HostConfigLogConfig, PortBinding,
    PortMap,
};
use mesolet_network::host_ports::CLAIM_KEY;

use super::{Docker, labels};
use crate::spec::{NO_CPU_QUOTA, to_i64};
use crate::traits::resolve_user;
use crate::{CgroupDriver, ContainerSpec, PidNamespace, Resources, Result, SandboxId, SandboxSpec, User};

const SANDBOX_OOM_SCORE: i32 = -998;
/// Docker refuses a lower limit.
const MIN_MEMORY_LIMIT: u64 = 6 << 20;

pub(super) fn name(sandbox: &SandboxSpec, container: &str, attempt: u32) -> String {
    let SandboxSpec { pod, uid, node_key, .. } = sandbox;
    format!("mesolet_{container}_{}_{}_{uid}_{node_key}_{attempt}", pod.name, pod.namespace)
        .replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "-")
}

impl Docker {
    pub(super) fn sandbox_body(&self, spec: &SandboxSpec) -> Body {
        let on_cni = self.cni.is_some() && !spec.host_network;
        let state_dir = if on_cni { spec.state_dir.to_string_lossy() } else { "".into() };
        let claim = spec.port_claim();
        let mut own = vec![(labels::KIND, labels::SANDBOX), (labels::CNI_STATE, &state_dir)];
        own.extend(claim.as_deref().map(|claim| (CLAIM_KEY, claim)));
        let bindings = if on_cni { PortMap::new() } else { port_bindings(spec) };
        let network = match (spec.host_network, on_cni) {
            (true, _) => "host",
            (_, true) => "none",
            _ => "default",
        };
        let mut security = vec!["no-new-privileges".to_owned()];
        // A seccomp filter takes long to compile, and matters only if the pod's processes can see the sandbox's.
        if spec.pid == PidNamespace::Container {
            security.push("seccomp=unconfined".into());
        }
        security.extend(self.selinux_options(spec.selinux.as_ref()));
        let mut sysctls = HashMap::from_iter(ipv6_sysctl(spec, on_cni));
        sysctls.extend(spec.dotted_sysctls());
        Body {
            image: Some(self.sandbox_image().to_owned()),
            user: spec.user.and_then(|user| user_and_group(Some(User::Id(user)), spec.group)),
            hostname: (!spec.host_network).then(|| spec.hostname.clone()),
            labels: Some(labels::store(&spec.labels, &own)),
            exposed_ports: Some(bindings.keys().cloned().collect()),
            healthcheck: no_healthcheck(),
            host_config: Some(HostConfig {
                network_mode: Some(network.into()),
                port_bindings: Some(bindings),
                ipc_mode: Some(if spec.host_ipc { "host" } else { "shareable" }.into()),
                pid_mode: (spec.pid == PidNamespace::Host).then(|| "host".into()),
                sysctls: Some(sysctls),
                cpu_shares: Some(2),
                oom_score_adj: Some(SANDBOX_OOM_SCORE.max(self.restrictions.lowest_oom_score).into()),
                readonly_rootfs: Some(true),
                cap_drop: Some(vec!["ALL".into()]),
                security_opt: Some(security),
                log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
                ..self.pod_host_config(spec)
            }),
            ..Default::default()
        }
    }

    pub(super) async fn container_body(&self, id: &SandboxId, pod: &SandboxSpec, spec: &ContainerSpec) -> Result<Body> {
        let user = resolve_user(self, spec).await?;
        let (security, resources) = (&spec.security, &spec.resources);
        let log = pod.log_dir.join(&spec.log_path);
        let has_recursive_mount = spec.mounts.iter().any(|mount| mount.recursive_read_only);
        let own = [
            (labels::KIND, labels::CONTAINER),
            (labels::SANDBOX_ID, id.0.as_str()),
            (labels::IMAGE, &spec.image),
            (labels::LOG, &log.to_string_lossy()),
            (labels::RECURSIVE_READ_ONLY, if has_recursive_mount { "true" } else { "" }),
            (labels::START_ERROR, ""),
        ];
        let shared = format!("container:{id}");
        let (memory, (mounts, binds)) = (memory_limit(resources), self.mounts(pod, spec)?);
        let non_empty = |words: &Vec<String>| (!words.is_empty()).then(|| words.clone());
        Ok(Body {
            image: Some(spec.image_id.clone()),
            entrypoint: non_empty(&spec.command),
            cmd: non_empty(&spec.args),
            working_dir: spec.working_dir.clone(),
            env: Some(spec.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: user_and_group(user, security.group),
            labels: Some(labels::store(&spec.labels, &own)),
            open_stdin: Some(spec.stdin),
            stdin_once: Some(spec.stdin_once),
            tty: Some(spec.tty),
            healthcheck: no_healthcheck(),
            host_config: Some(HostConfig {
                network_mode: Some(shared.clone()),
                ipc_mode: Some(if pod.host_ipc { "host".into() } else { shared.clone() }),
                pid_mode: match &spec.pid {
                    PidNamespace::Container => None,
                    PidNamespace::Pod => Some(shared),
                    PidNamespace::Host => Some("host".into()),
                    PidNamespace::Target(target) => Some(format!("container:{target}")),
                },
                mounts: Some(mounts),
                binds: Some(binds),
                cpu_shares: Some(to_i64(resources.cpu_shares)),
                cpu_quota: resources.cpu_quota.map(|quota| to_i64(quota.quota_micros)),
                cpu_period: resources.cpu_quota.map(|quota| to_i64(quota.period_micros)),
                memory,
                memory_swap: memory,
                oom_score_adj: Some(resources.oom_score_adj.max(self.restrictions.lowest_oom_score).into()),
                log_config: Some(log_config(spec.tty)),
                ..self.apply_security(security, self.pod_host_config(pod))?
            }),
            ..Default::default()
        })
    }

    fn pod_host_config(&self, sandbox: &SandboxSpec) -> HostConfig {
        let parent = match self.info.cgroup_driver {
            CgroupDriver::Cgroupfs => sandbox.cgroup_parent.as_str(),
            // A slice's name holds its whole path.
            CgroupDriver::Systemd => sandbox.cgroup_parent.rsplit('/').next().unwrap_or_default(),
        };
        HostConfig {
            cgroup_parent: Some(parent.to_owned()),
            uts_mode: sandbox.host_network.then(|| "host".into()),
            runtime: Some(sandbox.runtime_handler.clone()).filter(|handler| !handler.is_empty()),
            init: Some(false),
            ..Default::default()
        }
    }
}

/// A stand-in for a container that Docker refuses to create, and that a CRI runtime would create and fail to start. It
/// fails to start with `error`, so that the pod's restart policy applies.
pub(super) fn unstartable(mut body: Body, error: &str) -> Body {
    body.labels.get_or_insert_default().insert(labels::START_ERROR.to_owned(), error.to_owned());
    let host_config = body.host_config.map(|config| HostConfig { mounts: None, binds: None, ..config });
    Body { entrypoint: Some(vec!["/dev/null".into()]), working_dir: Some("/".into()), host_config, ..body }
}

/// Docker turns IPv6 off in a namespace to which it gives no IPv6 address, so `::1` would not answer.
fn ipv6_sysctl(spec: &SandboxSpec, on_cni: bool) -> Option<(String, String)> {
    let interfaces = if on_cni { "all" } else { "lo" };
    let applies = !spec.host_network && Path::new("/proc/sys/net/ipv6").exists();
    applies.then(|| (format!("net.ipv6.conf.{interfaces}.disable_ipv6"), "0".to_owned()))
}

pub(super) fn update_body(resources: &Resources) -> ContainerUpdateBody {
    let memory = memory_limit(resources);
    ContainerUpdateBody {
        cpu_shares: Some(to_i64(resources.cpu_shares)),
        cpu_quota: Some(resources.cpu_quota.map_or(NO_CPU_QUOTA, |quota| to_i64(quota.quota_micros))),
        cpu_period: resources.cpu_quota.map(|quota| to_i64(quota.period_micros)),
        memory,
        memory_swap: memory,
        ..Default::default()
    }
}

fn memory_limit(resources: &Resources) -> Option<i64> {
    resources.memory_limit.map(|limit| to_i64(limit.0.max(MIN_MEMORY_LIMIT)))
}

fn no_healthcheck() -> Option<HealthConfig> {
    Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() })
}

fn port_bindings(spec: &SandboxSpec) -> PortMap {
    let mut bindings = PortMap::new();
    for port in spec.host_ports() {
        let key = format!("{}/{}", port.container_port, port.protocol);
        let host_ip = port.host_ip.map(|ip| ip.to_string());
        let binding = PortBinding { host_ip, host_port: Some(port.host_port.to_string()) };
        bindings.entry(key).or_default().get_or_insert_default().push(binding);
    }
    bindings
}

fn user_and_group(user: Option<User>, group: Option<i64>) -> Option<String> {
    let user = match user {
        Some(User::Id(id)) => id.to_string(),
        Some(User::Name(name)) => name,
        None => return group.map(|group| format!("0:{group}")),
    };
    Some(if let Some(group) = group { format!("{user}:{group}") } else { user })
}

/// Docker's own log is only a buffer for the relay, so it is small. The `local` driver keeps bytes that are not UTF-8,
/// but drops the newline of a very long line. That can be restored only where messages are framed: not on a terminal.
fn log_config(tty: bool) -> HostConfigLogConfig {
    let options = [("max-size", "20m"), ("max-file", "2"), ("compress", "false"), ("mode", "blocking")];
    HostConfigLogConfig {
        typ: Some(if tty { "json-file" } else { "local" }.into()),
        config: Some(HashMap::from(options.map(|(key, value)| (key.to_owned(), value.to_owned())))),
    }
}
