//! Translates a pod into the runtime's sandbox and container specs.
//!
//! - `admit`: checks the privileges that a pod asks for.
//! - `env`: the environment, and `$(VAR)` references. `env_file`: variables from a file in a volume.
//! - `dns`: `resolv.conf`, the host name and `/etc/hosts`.
//! - `mounts`, `security`: a container's mounts and security context.
//! - `metadata`: the sandbox's labels and annotations.
//! - `runtime_class`: the pod's handler, and the features that depend on it.

mod admit;
mod dns;
mod env;
mod env_file;
mod metadata;
mod mounts;
mod runtime_class;
mod security;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_pod::{PodExt, requests};
use mesolet_runtime::{ContainerSpec, Image, PidNamespace, PortMapping, Protocol, SandboxSpec};

pub(crate) use self::admit::{admit, admit_ephemeral, check_runtime_features};
use self::env::expand;
pub(crate) use self::runtime_class::resolve as resolve_runtime_class;
pub(crate) use self::security::is_privileged;
use crate::downward::DownwardError;
use crate::objects::{ObjectError, ObjectKind};
use crate::pod_context::PodContext;
use crate::volumes::MountedVolumes;

/// The sandbox's state directory, relative to the pod's directory.
pub(crate) const RUNTIME_DIR: &str = "runtime";

/// The caller adds its own `labels`, and fills in `attempt`, `resources`, `overhead`, `cgroup_parent` and `log_dir`.
pub(crate) async fn sandbox(context: &PodContext<'_>) -> Result<SandboxSpec, SpecError> {
    let (pod, spec) = (context.pod, context.pod.pod_spec());
    let host_network = pod.uses_host_network();
    let sysctls = spec.security_context.iter().flat_map(|security| security.sysctls.iter().flatten());
    let (runtime_handler, security) = (runtime_class::handler(context).await?, spec.security_context.as_ref());
    let metadata::Metadata { labels, annotations, .. } = metadata::of(pod);
    Ok(SandboxSpec {
        node_key: context.node.key().to_owned(),
        labels,
        annotations,
        user_namespace: runtime_class::user_namespace(context, &runtime_handler).await?,
        runtime_handler,
        user: security.and_then(|security| security.run_as_user),
        group: security.and_then(|security| security.run_as_group),
        selinux: security.and_then(|security| security.se_linux_options.clone()).map(security::selinux),
        hostname: if host_network { String::new() } else { dns::kernel_hostname(context)? },
        dns: dns::configure(context)?.0,
        ports: if host_network { Vec::new() } else { port_mappings(pod) },
        host_network,
        host_ipc: spec.host_ipc == Some(true),
        pid: pid_namespace(pod),
        sysctls: sysctls.map(|sysctl| (admit::normalize_sysctl(&sysctl.name), sysctl.value.clone())).collect(),
        privileged: pod.all_containers().any(is_privileged),
        state_dir: context.node.pod_dir(context.uid).join(RUNTIME_DIR),
        ..SandboxSpec::new(pod.full_name(), context.uid.clone())
    })
}

/// Records a warning event for each way in which the sandbox differs from what the pod asked for.
pub(crate) fn record_sandbox_warnings(context: &PodContext<'_>) {
    if let omitted @ [largest, ..] = &metadata::of(context.pod).omitted[..] {
        let (limit, count) = (metadata::MAX_BYTES >> 10, omitted.len());
        let message = format!(
            "the runtime is given at most {limit} KiB of labels and annotations; left out: {count}, of which the \
             largest is {largest:?}"
        );
        context.events.warning("IgnoredField", message);
    }
    for (reason, message) in dns::configure(context).map(|(_, warnings)| warnings).unwrap_or_default() {
        context.events.warning(reason, message);
    }
}

/// Also prepares the container's files on the host: the hosts file, sub-paths and `LocalNode::termination_log`. The
/// caller fills in `labels`, `log_path` and `resources`. An error is a `CreateContainerConfigError`.
pub(crate) async fn container(
    context: &PodContext<'_>,
    container: &Container,
    attempt: u32,
    image: &Image,
    volumes: &MountedVolumes,
) -> Result<ContainerSpec, SpecError> {
    let env = env::build(context, container, volumes).await?;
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

pub(crate) fn port_mappings(pod: &Pod) -> Vec<PortMapping> {
    requests::host_ports(pod).iter().map(port_mapping).collect()
}

fn port_mapping(port: &requests::HostPort) -> PortMapping {
    let protocol = match port.protocol {
        requests::Protocol::Tcp => Protocol::Tcp,
        requests::Protocol::Udp => Protocol::Udp,
        requests::Protocol::Sctp => Protocol::Sctp,
    };
    PortMapping { protocol, container_port: port.container_port, host_port: port.port, host_ip: port.host_ip }
}

/// Why a sandbox or container cannot be configured. Pods' statuses quote these messages, which follow upstream's.
/// No variant holds the value of an environment variable, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SpecError {
    #[error("environment variable {0} is not UTF-8 text; mount it as a file")]
    BinaryVariable(String),
    #[error("the environment is larger than {limit} bytes at variable {variable}")]
    EnvironmentTooLarge { limit: usize, variable: String },
    #[error("expanding $(...) references makes a value of more than {limit} bytes")]
    ExpansionTooLarge { limit: usize },
    #[error("couldn't find key {key} in {kind} {namespace}/{name}")]
    MissingKey { key: String, kind: ObjectKind, namespace: String, name: String },
    #[error("environment variable key {key:?} not found in file {path:?}")]
    MissingFileKey { key: String, path: String },
    #[error("couldn't parse env file {path:?}: {cause}")]
    EnvFile { path: String, cause: io::Error },
    #[error(
        "failed to construct FQDN from pod hostname and cluster domain, FQDN {fqdn} is too long ({limit} characters is \
         the max, {} characters requested)",
        fqdn.len()
    )]
    FqdnTooLong { fqdn: String, limit: usize },
    #[error("cannot find volume {volume:?} to mount into container {container:?}")]
    UnknownVolume { volume: String, container: String },
    #[error("missing value for {}", .0.join(", "))]
    UnsetSubPathVariables(Vec<String>),
    #[error("error SubPath `{0}` must not be an absolute path")]
    AbsoluteSubPath(String),
    #[error("unable to provision SubPath `{0}`: must not contain '..'")]
    AscendingSubPath(String),
    #[error("failed to prepare subPath for volumeMount {volume:?} of container {container:?}: {cause}")]
    SubPath { volume: String, container: String, cause: io::Error },
    #[error("{violation} (pod: \"{pod}\", container: {container})")]
    RunAsNonRoot { violation: NonRootViolation, pod: String, container: String },
    #[error("can't set `spec.hostUsers: false`, {0} does not support user namespaces")]
    NoUserNamespaces(String),
    #[error("SupplementalGroupsPolicy=Strict is not supported in this node")]
    NoStrictGroups,
    #[error("create user namespace: {0}")]
    UserNamespace(io::Error),
    #[error(
        "failed to resolve recursive read-only mode: volume {0:?} requested recursive read-only mode, but it is not \
         supported by the runtime"
    )]
    NoRecursiveReadOnly(String),
    #[error("reading the node's /etc/hosts: {0}")]
    NodeHostsFile(io::Error),
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Downward(#[from] DownwardError),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NonRootViolation {
    #[error("container's runAsUser breaks non-root policy")]
    RootUser,
    #[error("container has runAsNonRoot and image will run as root")]
    RootImage,
    #[error("container has runAsNonRoot and image has non-numeric user ({0}), cannot verify user is non-root")]
    NamedUser(String),
    #[error("container has runAsNonRoot and image has an invalid user ID ({0})")]
    InvalidUserId(i64),
}
