//! A node's name, address and directories.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::settings;

settings! {
    #![heading = "Node"]
    pub struct NodeOptions {
        /// The node's private directory: volumes and state
        #[flag(value_name = "DIR")]
        root_dir: PathBuf = "/var/lib/kubelet".into(),
        /// Where container logs are kept
        #[flag(value_name = "DIR")]
        pod_logs_dir: PathBuf = "/var/log/pods".into(),
        /// Where the links to container logs are kept, for log shippers
        #[flag(value_name = "DIR")]
        container_logs_dir: PathBuf = "/var/log/containers".into(),
        /// The node's name [default: the host's]
        #[flag(value_name = "NAME")]
        hostname_override: Option<String>,
        /// The node's address [default: that of the default route]
        #[flag(value_name = "IP")]
        node_ip: Option<IpAddr>,
        /// The cgroup below which the tree of pods is made
        #[flag(value_name = "PATH")]
        cgroup_root: String = "/".into(),
        /// The OOM score adjustment of this process
        #[flag(value_name = "SCORE", range = -1000..=1000)]
        oom_score_adj: i32 = -999,
    }
}
