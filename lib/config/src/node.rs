//! A node's name, address and directories, and its container runtime.

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Choice, NetworkOptions, settings};

settings! {
    #![heading = "Node"]
    pub struct NodeOptions {
        /// The node's private directory: volumes and state
        root_dir: PathBuf = "/var/lib/kubelet".into(),
        /// Where container logs are kept
        pod_logs_dir: PathBuf = "/var/log/pods".into(),
        /// Where the links to container logs are kept, for log shippers
        container_logs_dir: PathBuf = "/var/log/containers".into(),
        /// The node's name [default: the host's]
        #[flag(value_name = "NAME")]
        hostname_override: Option<String>,
        /// The node's address [default: that of the default route]
        node_ip: Option<IpAddr>,
        /// The cgroup below which the tree of pods is made
        #[flag(value_name = "PATH")]
        cgroup_root: String = "/".into(),
        /// The OOM score adjustment of this process
        #[flag(value_name = "SCORE", range = -1000..=1000)]
        oom_score_adj: i32 = -999,
    }
}

settings! {
    #![heading = "Runtime"]
    #[derive(Eq, Serialize, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    pub struct RuntimeOptions {
        /// The container runtime [default: whichever answers, Docker first]
        #[flag(value_name = "RUNTIME")]
        runtime: Option<RuntimeKind>,
        /// Docker's address: unix://PATH or tcp://HOST:PORT [default: DOCKER_HOST, or /var/run/docker.sock]
        #[flag(value_name = "URL")]
        docker_endpoint: Option<String>,
        /// The CRI runtime's socket [default: containerd's, then CRI-O's]
        #[flag(value_name = "URL")]
        container_runtime_endpoint: Option<String>,
        /// The image of each pod's sandbox [default: a built-in one, which needs no pull]
        #[flag(value_name = "IMAGE")]
        pod_infra_container_image: Option<String>,
        /// The runtime's cgroup driver, for a CRI runtime that does not say [default: cgroupfs]
        #[flag(value_name = "CGROUP_DRIVER")]
        cgroup_driver: Option<CgroupDriver>,
    }
    flatten: {
        #[serde(flatten)]
        network: NetworkOptions,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeKind {
    Docker,
    Cri,
}

impl Choice for RuntimeKind {
    const KIND: &str = "runtime";
    const NAMES: &[(Self, &str)] = &[(Self::Docker, "docker"), (Self::Cri, "cri")];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
}

impl Choice for CgroupDriver {
    const KIND: &str = "cgroup driver";
    const NAMES: &[(Self, &str)] = &[(Self::Cgroupfs, "cgroupfs"), (Self::Systemd, "systemd")];
}
