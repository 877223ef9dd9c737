//! Sandbox and container specs as Docker's create requests, with CRI's meaning where Docker's defaults differ.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody as Body, ContainerUpdateBody, DeviceMapping, HealthConfig, HostConfig,
    HostConfigCgroupnsModeEnum, HostConfigLogConfig, MountBindOptions, MountBindOptionsPropagationEnum, MountType,
    PortBinding, PortMap,
};
use mesolet_network::host_ports::CLAIM_KEY;

use super::{Docker, labels};
use crate::spec::{NO_CPU_QUOTA, to_i64};
use crate::traits::resolve_user;
use crate::{
    CgroupDriver, ContainerSpec, Dns, Error, Mount, PidNamespace, Profile, Propagation, Resources, Result, SandboxId,
    SandboxSpec, Security, User,
};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const SANDBOX_OOM_SCORE: i32 = -998;
/// Docker refuses a lower limit.
const MIN_MEMORY_LIMIT: u64 = 6 << 20;
/// Before this version Docker takes "all capabilities" to mean all that the kernel has, even those that it lacks.
const FIRST_VERSION_THAT_CHECKS_CAPABILITIES: u32 = 23;
/// Those versions never request these capabilities, and refuse their names.
const UNKNOWN_TO_OLD_VERSIONS: [&str; 3] = ["PERFMON", "BPF", "CHECKPOINT_RESTORE"];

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
        Body {
            image: Some(self.sandbox_image().to_owned()),
            hostname: (!spec.host_network).then(|| spec.hostname.clone()),
            labels: Some(labels::store(&spec.labels, &own)),
            exposed_ports: Some(bindings.keys().cloned().collect()),
            healthcheck: no_healthcheck(),
            host_config: Some(HostConfig {
                network_mode: Some(network.into()),
                port_bindings: Some(bindings),
                ipc_mode: Some(if spec.host_ipc { "host" } else { "shareable" }.into()),
                pid_mode: (spec.pid == PidNamespace::Host).then(|| "host".into()),
                sysctls: Some(spec.dotted_sysctls().collect()),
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
        let own = [
            (labels::KIND, labels::CONTAINER),
            (labels::SANDBOX_ID, id.0.as_str()),
            (labels::IMAGE, &spec.image),
            (labels::LOG, &log.to_string_lossy()),
        ];
        let shared = format!("container:{id}");
        let memory = memory_limit(resources);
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
                mounts: Some(mounts(pod, spec)?),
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
            init: Some(false),
            ..Default::default()
        }
    }

    fn apply_security(&self, security: &Security, mut config: HostConfig) -> Result<HostConfig> {
        config.group_add = Some(security.supplemental_groups.iter().map(i64::to_string).collect());
        config.readonly_rootfs = Some(security.read_only_root);
        config.security_opt = Some(security_options(security)?);
        let missing = capabilities_to_drop(&self.info.version, &self.restrictions.missing_capabilities);
        if !security.privileged {
            config.cap_add = Some(added_capabilities(security));
            config.cap_drop = Some([security.drop_capabilities.clone(), missing].concat());
            config.masked_paths = Some(security.masked_paths.clone());
            config.readonly_paths = Some(security.read_only_paths.clone());
            return Ok(config);
        }
        config.cgroupns_mode = Some(HostConfigCgroupnsModeEnum::HOST);
        if missing.is_empty() {
            return Ok(HostConfig { privileged: Some(true), ..config });
        }
        // Docker's privileged mode cannot start here, so its parts are requested one by one.
        tracing::warn!("Docker lacks {}, so /sys stays read-only in a privileged container", missing.join(", "));
        Ok(HostConfig {
            cap_add: Some(vec!["ALL".into()]),
            cap_drop: Some(missing),
            masked_paths: Some(Vec::new()),
            readonly_paths: Some(Vec::new()),
            devices: Some(devices(Path::new("/dev"))),
            device_cgroup_rules: Some(vec!["c *:* rwm".into(), "b *:* rwm".into()]),
            ..config
        })
    }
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

fn mounts(sandbox: &SandboxSpec, spec: &ContainerSpec) -> Result<Vec<bollard::models::Mount>> {
    let resolv_conf = Mount {
        host_path: resolv_conf_path(sandbox),
        container_path: RESOLV_CONF.into(),
        read_only: spec.security.read_only_root,
        propagation: Propagation::Private,
    };
    let is_overridden = spec.mounts.iter().any(|mount| Path::new(&mount.container_path) == Path::new(RESOLV_CONF));
    if !is_overridden && !resolv_conf.host_path.exists() {
        write_resolv_conf(sandbox)?;
    }
    spec.mounts.iter().chain((!is_overridden).then_some(&resolv_conf)).map(bind_mount).collect()
}

fn bind_mount(mount: &Mount) -> Result<bollard::models::Mount> {
    let source = &mount.host_path;
    if !source.exists() {
        fs::create_dir_all(source).map_err(|error| Error::file("create", source, error))?;
    }
    let propagation = match mount.propagation {
        // Docker's default is private, except for a path that holds its own root, where it allows only a slave.
        Propagation::Private => None,
        Propagation::HostToContainer => Some(MountBindOptionsPropagationEnum::RSLAVE),
        Propagation::Bidirectional => Some(MountBindOptionsPropagationEnum::RSHARED),
    };
    let read_only_non_recursive = mount.read_only.then_some(true);
    Ok(bollard::models::Mount {
        typ: Some(MountType::BIND),
        source: Some(source.to_string_lossy().into_owned()),
        target: Some(mount.container_path.clone()),
        read_only: Some(mount.read_only),
        bind_options: Some(MountBindOptions { propagation, read_only_non_recursive, ..Default::default() }),
        ..Default::default()
    })
}

fn resolv_conf_path(sandbox: &SandboxSpec) -> PathBuf {
    sandbox.state_dir.join("resolv.conf")
}

/// Docker's own file would inherit the host's search list and options, so the pod gets one of mesolet's.
pub(super) fn write_resolv_conf(sandbox: &SandboxSpec) -> Result<()> {
    let Dns { servers, searches, options } = &sandbox.dns;
    let line = |key, words: &[String]| (!words.is_empty()).then(|| format!("{key} {}\n", words.join(" ")));
    let mut text = line("search", searches).unwrap_or_default();
    text.extend(servers.iter().map(|server| format!("nameserver {server}\n")));
    text.extend(line("options", options));
    if text.is_empty() {
        text = fs::read_to_string(RESOLV_CONF).unwrap_or_default();
    }
    let path = resolv_conf_path(sandbox);
    let write = || {
        fs::create_dir_all(&sandbox.state_dir)?;
        fs::write(&path, text)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644))
    };
    write().map_err(|error| Error::file("write", &path, error))
}

/// The capabilities that this Docker lacks and would request anyway.
fn capabilities_to_drop(version: &str, missing: &[&str]) -> Vec<String> {
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    let is_old = major.is_some_and(|major| major < FIRST_VERSION_THAT_CHECKS_CAPABILITIES);
    let requested = missing.iter().filter(|name| is_old && !UNKNOWN_TO_OLD_VERSIONS.contains(name));
    requested.map(|&name| name.to_owned()).collect()
}

/// The host's devices, except those that each container gets its own instance of.
fn devices(dir: &Path) -> Vec<DeviceMapping> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else { continue };
        if ["console", "mqueue", "ptmx", "pts", "shm"].iter().any(|own| entry.file_name() == *own) {
            continue;
        }
        if kind.is_dir() {
            found.extend(devices(&entry.path()));
        } else if kind.is_char_device() || kind.is_block_device() {
            let path = Some(entry.path().to_string_lossy().into_owned());
            let cgroup_permissions = Some("rwm".into());
            found.push(DeviceMapping { path_on_host: path.clone(), path_in_container: path, cgroup_permissions });
        }
    }
    found
}

/// In CRI a drop overrides an add; in Docker it is the reverse.
fn added_capabilities(security: &Security) -> Vec<String> {
    let dropped = |name: &str| security.drop_capabilities.iter().any(|drop| drop.eq_ignore_ascii_case(name));
    security.add_capabilities.iter().filter(|name| !dropped(name)).cloned().collect()
}

fn security_options(security: &Security) -> Result<Vec<String>> {
    let mut options = Vec::new();
    match if security.privileged { &Profile::Unconfined } else { &security.seccomp } {
        Profile::Localhost(path) => {
            let profile =
                fs::read_to_string(path).map_err(|error| Error::file("read the seccomp profile", path, error))?;
            options.push(format!("seccomp={profile}"));
        }
        Profile::Unconfined => options.push("seccomp=unconfined".into()),
        Profile::RuntimeDefault => {}
    }
    let has_apparmor = || fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|text| text.starts_with(b"Y"));
    match &security.apparmor {
        Some(Profile::Unconfined) => options.push("apparmor=unconfined".into()),
        Some(Profile::Localhost(name)) if has_apparmor() => options.push(format!("apparmor={name}")),
        // Docker would run the container unconfined.
        Some(Profile::Localhost(name)) => {
            let cause = "this machine has no AppArmor";
            return Err(Error::Failed(format!("the AppArmor profile {name:?} cannot be applied: {cause}")));
        }
        None if security.privileged => options.push("apparmor=unconfined".into()),
        Some(Profile::RuntimeDefault) | None => {}
    }
    if security.no_new_privileges {
        options.push("no-new-privileges".into());
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_docker_drops_missing_capabilities_and_only_those_that_it_knows() {
        let missing = ["SYS_RESOURCE", "PERFMON", "BPF", "CHECKPOINT_RESTORE"];
        assert_eq!(capabilities_to_drop("20.10.24+dfsg1", &missing), ["SYS_RESOURCE"]);
        assert!(capabilities_to_drop("23.0.0", &missing).is_empty());
    }
}
