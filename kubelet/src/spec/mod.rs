//! Translates a pod into the runtime's sandbox and container specs.
//!
//! - `admit`: checks the privileges that a pod asks for.
//! - `env`, `expand`, `service_env`: the environment, `$(VAR)` references, and the variables for Services.
//! - `dns`, `hosts`: `resolv.conf`, the host name and `/etc/hosts`.
//! - `mounts`, `security`: a container's mounts and security context.
//! - `error`: why a spec cannot be built.

mod admit;
mod dns;
mod env;
mod error;
mod expand;
mod hosts;
mod mounts;
mod security;
mod service_env;

use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_pod::{PodExt, requests};
use mesolet_runtime::{ContainerSpec, Image, PidNamespace, PortMapping, Protocol, SandboxSpec};

pub(crate) use self::admit::{admit, admit_ephemeral};
use self::error::SpecError;
use self::expand::expand;
pub(crate) use self::security::is_privileged;
use crate::pod_context::PodContext;
use crate::volumes::MountedVolumes;

/// The sandbox's state directory, relative to the pod's directory.
pub(crate) const RUNTIME_DIR: &str = "runtime";

/// The caller fills in `labels`, `attempt`, `cgroup_parent` and `log_dir`.
pub(crate) fn sandbox(context: &PodContext<'_>) -> Result<SandboxSpec, SpecError> {
    let (pod, spec) = (context.pod, context.pod.pod_spec());
    let host_network = pod.uses_host_network();
    let sysctls = spec.security_context.iter().flat_map(|security| security.sysctls.iter().flatten());
    Ok(SandboxSpec {
        pod: pod.full_name(),
        uid: context.uid.clone(),
        node_key: context.node.key().to_owned(),
        attempt: 0,
        labels: Default::default(),
        hostname: if host_network { String::new() } else { hosts::Hostname::new(context).for_kernel(pod)? },
        dns: dns::configure(context)?.dns,
        ports: if host_network { Vec::new() } else { requests::host_ports(pod).iter().map(port_mapping).collect() },
        host_network,
        host_ipc: spec.host_ipc == Some(true),
        pid: pid_namespace(pod),
        sysctls: sysctls.map(|sysctl| (admit::normalize_sysctl(&sysctl.name), sysctl.value.clone())).collect(),
        privileged: pod.all_containers().any(is_privileged),
        cgroup_parent: String::new(),
        log_dir: PathBuf::new(),
        state_dir: context.node.pod_dir(context.uid).join(RUNTIME_DIR),
    })
}

/// Records a warning event for each way in which the pod's DNS configuration differs from what it asked for.
pub(crate) fn record_dns_warnings(context: &PodContext<'_>) {
    for (reason, message) in dns::configure(context).map(|configured| configured.warnings).unwrap_or_default() {
        context.events.warning(reason, message);
    }
}

/// Also prepares the container's files on the host: the hosts file, sub-paths and `Node::termination_log`. The caller
/// fills in `labels`, `log_path` and `resources`. An error is a `CreateContainerConfigError`.
pub(crate) async fn container(
    context: &PodContext<'_>,
    container: &Container,
    attempt: u32,
    image: &Image,
    volumes: &MountedVolumes,
) -> Result<ContainerSpec, SpecError> {
    let env = env::build(context, container).await?;
    let expand_all = |words: &Option<Vec<String>>| {
        words.iter().flatten().map(|word| expand(word, |name| env.get(name))).collect::<Result<_, _>>()
    };
    let mut security = security::build(context, container, image)?;
    security.supplemental_groups.extend(volumes.values().filter_map(|volume| volume.group));
    Ok(ContainerSpec {
        name: container.name.clone(),
        attempt,
        image_id: image.id.clone(),
        image: container.image.clone().unwrap_or_default(),
        command: expand_all(&container.command)?,
        args: expand_all(&container.args)?,
        working_dir: container.working_dir.clone(),
        stdin: container.stdin == Some(true),
        stdin_once: container.stdin_once == Some(true),
        tty: container.tty == Some(true),
        pid: pid_namespace(context.pod),
        security,
        mounts: mounts::build(context, container, attempt, &env, volumes).await?,
        env: env.into_pairs(),
        ..Default::default()
    })
}

/// Expands `$(NAME)` in an exec probe's command, using only the container's literal `env` values.
pub(crate) fn expand_probe_command(container: &Container, command: &[String]) -> Vec<String> {
    let literal = |name: &str| {
        let variable = container.env.iter().flatten().rfind(|variable| variable.name == name)?;
        Some(variable.value.as_deref().unwrap_or_default())
    };
    command.iter().map(|word| expand(word, literal).unwrap_or_else(|_| word.clone())).collect()
}

fn pid_namespace(pod: &Pod) -> PidNamespace {
    match (pod.pod_spec().host_pid, pod.pod_spec().share_process_namespace) {
        (Some(true), _) => PidNamespace::Host,
        (_, Some(true)) => PidNamespace::Pod,
        _ => PidNamespace::Container,
    }
}

fn port_mapping(port: &requests::HostPort) -> PortMapping {
    let protocol = match port.protocol {
        requests::Protocol::Tcp => Protocol::Tcp,
        requests::Protocol::Udp => Protocol::Udp,
        requests::Protocol::Sctp => Protocol::Sctp,
    };
    PortMapping { protocol, container_port: port.container_port, host_port: port.port, host_ip: port.host_ip }
}
