//! The specs from which a runtime creates sandboxes and containers, and the IDs that it gives them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use mesolet_network::host_ports::{self, PortMapping};
use mesolet_pod::{Bytes, NamespacedName, PodUid};

macro_rules! id {
    ($name:ident) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub String);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id!(SandboxId);
id!(ContainerId);

pub type Labels = BTreeMap<String, String>;

/// The namespaces that a pod's containers share.
#[derive(Clone, Debug, PartialEq)]
pub struct SandboxSpec {
    pub pod: NamespacedName,
    pub uid: PodUid,
    /// Makes the name unique on a runtime that several nodes share.
    pub node_key: String,
    pub attempt: u32,
    pub labels: Labels,
    /// The pod's annotations, which network plugins and some handlers act on.
    pub annotations: Labels,
    /// One of the OCI runtimes that the daemon is configured with, or empty for its default.
    pub runtime_handler: String,
    /// Empty on the host's network.
    pub hostname: String,
    pub dns: Dns,
    pub ports: Vec<PortMapping>,
    pub host_network: bool,
    pub host_ipc: bool,
    pub pid: PidNamespace,
    /// Needs a handler that has user namespaces. The containers' mounts are ID-mapped to the same range.
    pub user_namespace: Option<IdRange>,
    pub sysctls: BTreeMap<String, String>,
    /// For the sandbox's own process. `None` uses its image's user.
    pub user: Option<i64>,
    /// Ignored without a `user`.
    pub group: Option<i64>,
    /// Containers that have no options of their own get the sandbox's label.
    pub selinux: Option<SeLinuxOptions>,
    /// The containers' total, from which a handler that runs a virtual machine sizes it. It limits nothing.
    pub resources: Resources,
    /// What the handler itself needs, on top of `resources`.
    pub overhead: Resources,
    /// Whether any container of the pod is privileged.
    pub privileged: bool,
    /// A path or a slice, as the runtime's cgroup driver expects.
    pub cgroup_parent: String,
    pub log_dir: PathBuf,
    /// A private directory, removed with the pod, for files that the runtime needs on the host.
    pub state_dir: PathBuf,
}

impl SandboxSpec {
    /// A sandbox with namespaces of its own and no options. The caller sets at least its directories.
    pub fn new(pod: NamespacedName, uid: PodUid) -> Self {
        Self {
            hostname: pod.name.clone(),
            pod,
            uid,
            node_key: String::new(),
            attempt: 0,
            labels: Labels::new(),
            annotations: Labels::new(),
            runtime_handler: String::new(),
            dns: Dns::default(),
            ports: Vec::new(),
            host_network: false,
            host_ipc: false,
            pid: PidNamespace::default(),
            user_namespace: None,
            sysctls: BTreeMap::new(),
            user: None,
            group: None,
            selinux: None,
            resources: Resources::default(),
            overhead: Resources::default(),
            privileged: false,
            cgroup_parent: String::new(),
            log_dir: PathBuf::new(),
            state_dir: PathBuf::new(),
        }
    }

    /// The ports that need a mapping from the host.
    pub(crate) fn host_ports(&self) -> Vec<PortMapping> {
        self.ports.iter().filter(|port| !self.host_network && port.host_port != 0).cloned().collect()
    }

    /// The record of the sandbox's host ports that it carries as a label or annotation, if it has any.
    pub(crate) fn port_claim(&self) -> Option<String> {
        host_ports::claim(&self.pod, self.host_ports())
    }

    /// The sysctls with dots as separators, which runtimes expect. A pod may use slashes instead, and then a dot is
    /// literal.
    pub(crate) fn dotted_sysctls(&self) -> impl Iterator<Item = (String, String)> {
        let dotted = |name: &String| match name.chars().find(|c| matches!(c, '.' | '/')) {
            Some('/') => name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join("."),
            _ => name.clone(),
        };
        self.sysctls.iter().map(move |(name, value)| (dotted(name), value.clone()))
    }
}

/// The host's user and group IDs that a user namespace sees as 0 and up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdRange {
    pub host_id: u32,
    pub length: u32,
}

/// The runtime chooses each part that is empty. It ignores them all unless it has SELinux enabled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SeLinuxOptions {
    pub user: String,
    pub role: String,
    pub r#type: String,
    pub level: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PidNamespace {
    #[default]
    Container,
    Pod,
    Host,
    /// The namespace of another container of the pod.
    Target(ContainerId),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerSpec {
    pub name: String,
    pub attempt: u32,
    pub labels: Labels,
    /// The image's ID, so that the container is unaffected if the tag moves.
    pub image_id: String,
    /// The image as the pod names it.
    pub image: String,
    /// Replaces the image's entrypoint, and drops its default arguments, unless empty.
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    pub env: Vec<(String, String)>,
    /// No two have the same `container_path`.
    pub mounts: Vec<Mount>,
    /// Below the sandbox's log directory. Every runtime writes it in the CRI log format.
    pub log_path: PathBuf,
    pub stdin: bool,
    pub stdin_once: bool,
    pub tty: bool,
    pub pid: PidNamespace,
    pub resources: Resources,
    pub security: Security,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: String,
    pub read_only: bool,
    /// Makes the mounts below it read-only too. Needs `read_only`, and a handler that can.
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    /// Under SELinux, gives the files the container's label.
    pub selinux_relabel: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Propagation {
    #[default]
    Private,
    HostToContainer,
    Bidirectional,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// In cgroup v1's scale; the runtime converts it for v2.
    pub cpu_shares: u64,
    pub cpu_quota: Option<CpuQuota>,
    pub memory_limit: Option<Bytes>,
    /// By page size. Docker has no such limits, so there only the pod's cgroup enforces them.
    pub huge_page_limits: BTreeMap<Bytes, Bytes>,
    pub oom_score_adj: i32,
}

/// A page size as CRI and the kernel's cgroup files spell it, such as `2MB`.
pub fn huge_page_name(size: Bytes) -> String {
    match size.0 {
        size if size >= 1 << 30 => format!("{}GB", size >> 30),
        size if size >= 1 << 20 => format!("{}MB", size >> 20),
        size => format!("{}KB", size >> 10),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    pub quota_micros: u64,
    pub period_micros: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Security {
    /// `None` uses the image's user.
    pub user: Option<User>,
    pub group: Option<i64>,
    pub supplemental_groups: Vec<i64>,
    /// Leaves out the groups that the image gives the user. Needs `RuntimeFeatures::supplemental_groups_policy`.
    pub strict_groups: bool,
    pub privileged: bool,
    /// Names without the `CAP_` prefix, or `ALL`. A name that the runtime does not know has no effect.
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub read_only_root: bool,
    pub no_new_privileges: bool,
    pub seccomp: Profile<PathBuf>,
    /// `None` is the runtime's default where the machine has AppArmor.
    pub apparmor: Option<Profile<String>>,
    pub selinux: Option<SeLinuxOptions>,
    pub masked_paths: Vec<String>,
    pub read_only_paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum User {
    Id(i64),
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Profile<T> {
    #[default]
    Unconfined,
    RuntimeDefault,
    Localhost(T),
}

/// Has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RegistryAuth {
    pub server: String,
    pub username: String,
    pub password: String,
    pub identity_token: String,
    pub registry_token: String,
}

/// Lifts the quota in an update, where zero would leave it as it is.
pub(crate) const NO_CPU_QUOTA: i64 = -1;

/// Both runtimes take amounts as signed numbers.
pub(crate) fn to_i64(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
