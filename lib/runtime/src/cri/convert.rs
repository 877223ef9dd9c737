//! Specs as CRI's requests, and its responses as statuses.

use std::fs;
use std::path::Path;

use jiff::Timestamp;
use mesolet_network::host_ports::CLAIM_KEY;
use mesolet_pod::Bytes;
use sha2::{Digest, Sha256};

use super::api::v1;
use crate::error::shim_timed_out;
use crate::spec::{NO_CPU_QUOTA, to_i64};
use crate::{
    AppliedSecurity, ContainerId, ContainerSpec, ContainerState, ContainerStatus, ContainerUser, Exit, IdRange, Image,
    Labels, Mount, PidNamespace, PortMapping, Profile, Propagation, Protocol, Resources, SandboxId, SandboxSpec,
    SandboxStatus, SeLinuxOptions, User, huge_page_name, oom,
};

/// A runtime reports whichever name the image has now, so the pod's is kept in annotations.
const IMAGE: &str = "runtime.mesolet/image.v1";
const IMAGE_ID: &str = "runtime.mesolet/image-id.v1";

/// CRI makes a unique name of the pod's name, namespace, UID and attempt. Network plugins rely on the first three, so
/// the attempt is offset by a hash of the node key, to distinguish two nodes' pods on the same runtime.
fn unique_attempt(sandbox: &SandboxSpec, attempt: u32) -> u32 {
    let hash = Sha256::digest(&sandbox.node_key);
    u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]).wrapping_add(attempt)
}

pub(super) fn sandbox_config(spec: &SandboxSpec) -> v1::PodSandboxConfig {
    // A seccomp filter takes long to compile, and matters only if the pod's processes can see the sandbox's.
    let seccomp = if spec.pid == PidNamespace::Container { Profile::Unconfined } else { Profile::RuntimeDefault };
    let dns = spec.dns.clone();
    let mut annotations = spec.annotations.clone();
    // Other pods' host ports are checked against this one, so no pod may set it.
    annotations.remove(CLAIM_KEY);
    annotations.extend(spec.port_claim().map(|claim| (CLAIM_KEY.to_owned(), claim)));
    v1::PodSandboxConfig {
        metadata: Some(v1::PodSandboxMetadata {
            name: spec.pod.name.clone(),
            uid: spec.uid.to_string(),
            namespace: spec.pod.namespace.clone(),
            attempt: unique_attempt(spec, spec.attempt),
        }),
        hostname: if spec.host_network { String::new() } else { spec.hostname.clone() },
        log_directory: spec.log_dir.to_string_lossy().into_owned(),
        dns_config: Some(v1::DnsConfig { servers: dns.servers, searches: dns.searches, options: dns.options }),
        port_mappings: spec.host_ports().iter().map(port_mapping).collect(),
        labels: spec.labels.clone(),
        annotations,
        linux: Some(v1::LinuxPodSandboxConfig {
            cgroup_parent: spec.cgroup_parent.clone(),
            security_context: Some(v1::LinuxSandboxSecurityContext {
                namespace_options: Some(namespaces(spec, &spec.pid)),
                privileged: spec.privileged,
                selinux_options: spec.selinux.as_ref().map(selinux),
                run_as_user: spec.user.map(|value| v1::Int64Value { value }),
                run_as_group: spec.user.and(spec.group).map(|value| v1::Int64Value { value }),
                seccomp: Some(profile(&seccomp, String::clone)),
            }),
            sysctls: spec.dotted_sysctls().collect(),
            resources: Some(cpu_and_memory(&spec.resources)),
            overhead: Some(cpu_and_memory(&spec.overhead)),
        }),
    }
}

/// `user` is the spec's, or the image's if the spec names only a group.
pub(super) fn container_config(
    sandbox: &SandboxSpec,
    spec: &ContainerSpec,
    user: Option<User>,
    lowest_oom_score: i32,
) -> v1::ContainerConfig {
    let (security, resources) = (&spec.security, &spec.resources);
    let (uid, username) = match user {
        Some(User::Id(uid)) => (Some(uid), String::new()),
        Some(User::Name(name)) => (None, name),
        None => (security.group.map(|_| 0), String::new()),
    };
    let attempt = unique_attempt(sandbox, spec.attempt);
    let groups_policy =
        if security.strict_groups { v1::SupplementalGroupsPolicy::Strict } else { v1::SupplementalGroupsPolicy::Merge };
    v1::ContainerConfig {
        metadata: Some(v1::ContainerMetadata { name: spec.name.clone(), attempt }),
        image: Some(v1::ImageSpec { image: spec.image_id.clone(), user_specified_image: spec.image.clone() }),
        command: spec.command.clone(),
        args: spec.args.clone(),
        working_dir: spec.working_dir.clone().unwrap_or_default(),
        envs: spec.env.iter().cloned().map(|(key, value)| v1::KeyValue { key, value }).collect(),
        mounts: spec.mounts.iter().map(|it| mount(it, sandbox.user_namespace)).collect(),
        labels: spec.labels.clone(),
        annotations: Labels::from([(IMAGE.into(), spec.image.clone()), (IMAGE_ID.into(), spec.image_id.clone())]),
        // containerd appends it to the directory even if it is absolute.
        log_path: spec.log_path.strip_prefix(&sandbox.log_dir).unwrap_or(&spec.log_path).to_string_lossy().into_owned(),
        stdin: spec.stdin,
        stdin_once: spec.stdin_once,
        tty: spec.tty,
        linux: Some(v1::LinuxContainerConfig {
            resources: Some(v1::LinuxContainerResources {
                oom_score_adj: resources.oom_score_adj.max(lowest_oom_score).into(),
                hugepage_limits: resources.huge_page_limits.iter().map(huge_page_limit).collect(),
                ..add_swap_and_oom_settings(cpu_and_memory(resources))
            }),
            security_context: Some(v1::LinuxContainerSecurityContext {
                capabilities: Some(v1::Capability {
                    add_capabilities: security.add_capabilities.clone(),
                    drop_capabilities: security.drop_capabilities.clone(),
                }),
                privileged: security.privileged,
                namespace_options: Some(namespaces(sandbox, &spec.pid)),
                run_as_user: uid.map(|value| v1::Int64Value { value }),
                run_as_username: username,
                run_as_group: security.group.map(|value| v1::Int64Value { value }),
                supplemental_groups: security.supplemental_groups.clone(),
                supplemental_groups_policy: groups_policy.into(),
                selinux_options: security.selinux.as_ref().map(selinux),
                readonly_rootfs: security.read_only_root,
                no_new_privs: security.no_new_privileges,
                masked_paths: security.masked_paths.clone(),
                readonly_paths: security.read_only_paths.clone(),
                seccomp: Some(profile(&security.seccomp, |path| path.to_string_lossy().into_owned())),
                apparmor: security.apparmor.as_ref().map(|apparmor| profile(apparmor, String::clone)),
            }),
        }),
    }
}

pub(super) fn updated_resources(resources: &Resources) -> v1::LinuxContainerResources {
    let cpu_quota = resources.cpu_quota.map_or(NO_CPU_QUOTA, |quota| to_i64(quota.quota_micros));
    v1::LinuxContainerResources { cpu_quota, ..add_swap_and_oom_settings(cpu_and_memory(resources)) }
}

fn cpu_and_memory(resources: &Resources) -> v1::LinuxContainerResources {
    v1::LinuxContainerResources {
        cpu_period: resources.cpu_quota.map_or(0, |quota| to_i64(quota.period_micros)),
        cpu_quota: resources.cpu_quota.map_or(0, |quota| to_i64(quota.quota_micros)),
        cpu_shares: to_i64(resources.cpu_shares),
        memory_limit_in_bytes: resources.memory_limit.map_or(0, |limit| to_i64(limit.0)),
        ..Default::default()
    }
}

fn huge_page_limit((size, limit): (&Bytes, &Bytes)) -> v1::HugepageLimit {
    v1::HugepageLimit { page_size: huge_page_name(*size), limit: limit.0 }
}

/// As upstream, a container gets no swap, and on cgroup v2 an out-of-memory kill takes all of its processes. A start
/// fails if it sets a file that the kernel lacks, so only the files that exist are set.
fn add_swap_and_oom_settings(mut resources: v1::LinuxContainerResources) -> v1::LinuxContainerResources {
    let mount = Path::new("/sys/fs/cgroup");
    if mount.join("cgroup.controllers").exists() {
        resources.unified.insert("memory.oom.group".into(), "1".into());
        // The root cgroup has no limit files, so look in its children.
        if fs::read_dir(mount).into_iter().flatten().flatten().any(|it| it.path().join("memory.swap.max").exists()) {
            resources.unified.insert("memory.swap.max".into(), "0".into());
        }
    } else if mount.join("memory/memory.memsw.limit_in_bytes").exists() {
        resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes;
    }
    resources
}

fn namespaces(sandbox: &SandboxSpec, pid: &PidNamespace) -> v1::NamespaceOption {
    use v1::NamespaceMode::{Container, Node, Pod, Target};

    let (pid, target_id) = match pid {
        PidNamespace::Container => (Container, String::new()),
        PidNamespace::Pod => (Pod, String::new()),
        PidNamespace::Host => (Node, String::new()),
        PidNamespace::Target(target) => (Target, target.0.clone()),
    };
    let mode = |host| if host { Node } else { Pod }.into();
    let ids = id_mappings(sandbox.user_namespace);
    v1::NamespaceOption {
        network: mode(sandbox.host_network),
        ipc: mode(sandbox.host_ipc),
        pid: pid.into(),
        target_id,
        userns_options: (!ids.is_empty()).then(|| v1::UserNamespace { mode: Pod.into(), uids: ids.clone(), gids: ids }),
    }
}

fn id_mappings(range: Option<IdRange>) -> Vec<v1::IdMapping> {
    Vec::from_iter(range.map(|IdRange { host_id, length }| v1::IdMapping { host_id, container_id: 0, length }))
}

fn selinux(options: &SeLinuxOptions) -> v1::SeLinuxOption {
    let SeLinuxOptions { user, role, r#type, level } = options.clone();
    v1::SeLinuxOption { user, role, r#type, level }
}

fn profile<T>(profile: &Profile<T>, name: impl Fn(&T) -> String) -> v1::SecurityProfile {
    let (kind, localhost_ref) = match profile {
        Profile::Unconfined => (v1::ProfileType::Unconfined, String::new()),
        Profile::RuntimeDefault => (v1::ProfileType::RuntimeDefault, String::new()),
        Profile::Localhost(local) => (v1::ProfileType::Localhost, name(local)),
    };
    v1::SecurityProfile { profile_type: kind.into(), localhost_ref }
}

fn port_mapping(port: &PortMapping) -> v1::PortMapping {
    let protocol = match port.protocol {
        Protocol::Tcp => v1::Protocol::Tcp,
        Protocol::Udp => v1::Protocol::Udp,
        Protocol::Sctp => v1::Protocol::Sctp,
    };
    v1::PortMapping {
        protocol: protocol.into(),
        container_port: port.container_port.into(),
        host_port: port.host_port.into(),
        host_ip: port.host_ip.map(|ip| ip.to_string()).unwrap_or_default(),
    }
}

fn mount(mount: &Mount, user_namespace: Option<IdRange>) -> v1::Mount {
    let propagation = match mount.propagation {
        Propagation::Private => v1::MountPropagation::PropagationPrivate,
        Propagation::HostToContainer => v1::MountPropagation::PropagationHostToContainer,
        Propagation::Bidirectional => v1::MountPropagation::PropagationBidirectional,
    };
    v1::Mount {
        container_path: mount.container_path.clone(),
        host_path: mount.host_path.to_string_lossy().into_owned(),
        readonly: mount.read_only,
        recursive_read_only: mount.recursive_read_only,
        selinux_relabel: mount.selinux_relabel,
        propagation: propagation.into(),
        uid_mappings: id_mappings(user_namespace),
        gid_mappings: id_mappings(user_namespace),
    }
}

pub(super) fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default()
}

pub(super) fn sandbox_status(id: &SandboxId, status: v1::PodSandboxStatus) -> SandboxStatus {
    let ready = status.state() == v1::PodSandboxState::SandboxReady;
    let network = status.network.filter(|_| ready).unwrap_or_default();
    let ips = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|other| other.ip));
    let ips = ips.filter_map(|ip| ip.parse().ok()).collect();
    SandboxStatus { id: id.clone(), labels: status.labels, created: timestamp(status.created_at), ready, ips }
}

pub(super) async fn container_status(id: &ContainerId, mut status: v1::ContainerStatus) -> ContainerStatus {
    let state = match status.state() {
        v1::ContainerState::ContainerCreated => ContainerState::Created,
        v1::ContainerState::ContainerRunning => ContainerState::Running { started: timestamp(status.started_at) },
        v1::ContainerState::ContainerUnknown => ContainerState::Unknown,
        v1::ContainerState::ContainerExited if shim_timed_out(&status.message) => ContainerState::Created,
        v1::ContainerState::ContainerExited => {
            let started = (status.started_at > 0).then(|| timestamp(status.started_at));
            let (code, reason) = match status.reason.as_str() {
                "StartError" => (128, "StartError"),
                reason => (status.exit_code, oom::exit_reason(&id.0, status.exit_code, reason == "OOMKilled").await),
            };
            // The start time is recorded late, so a short process can seem to end before it began.
            let finished = timestamp(status.finished_at.max(status.started_at));
            ContainerState::Exited(Exit { code, reason: reason.to_owned(), message: status.message, started, finished })
        }
    };
    let [image, image_id] = [IMAGE, IMAGE_ID].map(|key| status.annotations.remove(key).unwrap_or_default());
    let created = timestamp(status.created_at);
    let user = status.user.and_then(|user| user.linux);
    let security = AppliedSecurity {
        user: user.map(|it| ContainerUser { uid: it.uid, gid: it.gid, supplemental_groups: it.supplemental_groups }),
        recursive_read_only: status.mounts.iter().any(|mount| mount.recursive_read_only),
    };
    ContainerStatus { id: id.clone(), labels: status.labels, created, state, image, image_id, security }
}

pub(super) fn image(image: v1::Image) -> Image {
    let name = Some(image.username).filter(|name| !name.is_empty());
    let user = image.uid.map(|uid| User::Id(uid.value)).or(name.map(User::Name));
    Image { id: image.id, tags: image.repo_tags, digests: image.repo_digests, size: Bytes(image.size), user }
}

pub(super) fn image_spec(name: &str) -> Option<v1::ImageSpec> {
    Some(v1::ImageSpec { image: name.to_owned(), ..Default::default() })
}

#[cfg(test)]
mod tests {
    use mesolet_pod::{NamespacedName, PodUid};

    use super::*;

    fn sandbox() -> SandboxSpec {
        SandboxSpec::new(NamespacedName { namespace: "n".into(), name: "p".into() }, PodUid::new("u").unwrap())
    }

    #[test]
    fn annotations_reach_the_runtime_but_cannot_claim_host_ports() {
        let annotations = Labels::from([("a".into(), "b".into()), (CLAIM_KEY.into(), "80".into())]);
        let config = sandbox_config(&SandboxSpec { annotations, ..sandbox() });
        assert_eq!(config.annotations, Labels::from([("a".into(), "b".into())]));
    }

    #[test]
    fn a_container_has_its_pods_ids_on_every_mount_and_its_own_label_and_huge_pages() {
        let pod = SandboxSpec { user_namespace: Some(IdRange { host_id: 131_072, length: 65_536 }), ..sandbox() };
        let mut spec = ContainerSpec::default();
        spec.mounts.push(Mount { selinux_relabel: true, ..<_>::default() });
        spec.security.selinux = Some(SeLinuxOptions { r#type: "spc_t".into(), ..<_>::default() });
        spec.resources.huge_page_limits = [(Bytes(2 << 20), Bytes(4 << 20)), (Bytes(1 << 30), Bytes(0))].into();
        let config = container_config(&pod, &spec, None, 0);

        let (ids, mount) = ([v1::IdMapping { host_id: 131_072, container_id: 0, length: 65_536 }], &config.mounts[0]);
        assert!(mount.uid_mappings == ids && mount.gid_mappings == ids && mount.selinux_relabel);
        let linux = config.linux.unwrap();
        let security = linux.security_context.unwrap();
        assert_eq!(security.namespace_options.unwrap().userns_options.unwrap().gids, ids);
        assert_eq!(security.selinux_options.unwrap().r#type, "spc_t");
        let limits =
            Vec::from_iter(linux.resources.unwrap().hugepage_limits.into_iter().map(|it| (it.page_size, it.limit)));
        assert_eq!(limits, [("2MB".to_owned(), 4 << 20), ("1GB".to_owned(), 0)]);
    }

    #[tokio::test]
    async fn a_container_whose_shim_timed_out_is_unstarted_and_any_other_failed_start_is_an_exit() {
        let state_after = async |cause: &str| {
            let status = v1::ContainerStatus {
                state: v1::ContainerState::ContainerExited.into(),
                reason: "StartError".to_owned(),
                message: format!("failed to create containerd task: failed to create shim task: {cause}"),
                ..<_>::default()
            };
            container_status(&ContainerId("c".to_owned()), status).await.state
        };
        let timeout = r#"failed to start io pipe copy: opening w/o fifo "c-stdout" failed: context deadline exceeded"#;
        assert_eq!(state_after(timeout).await, ContainerState::Created);
        let absent = format!(r#"OCI runtime create failed: exec: "a: {timeout}": executable file not found"#);
        assert!(matches!(state_after(&absent).await, ContainerState::Exited(Exit { code: 128, .. })));
    }
}
