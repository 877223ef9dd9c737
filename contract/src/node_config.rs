//! The settings that a scheduler gives to its nodes.

use std::time::Duration;

use mesolet_config::{ClusterNetworkOptions, KubeletConfig, NodeOptions, RuntimeOptions, settings};

use crate::mesos_access::MesosAccessOptions;

/// Upstream's port, which Prometheus and others dial without asking the Node.
pub const DEFAULT_KUBELET_PORT: u16 = 10250;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConfig {
    /// Sent as the executor's command line.
    pub executor: ExecutorOptions,
    /// Sent with each task, so that it can change under a running executor.
    pub kubelet: KubeletConfig,
    pub json_logs: bool,
}

settings! {
    /// An executor's command line. `flags` lists the options that an upgrade cannot change.
    pub struct ExecutorOptions {
        /// Exit after this long with no task; 0 for never
        suicide_timeout: Duration = Duration::from_mins(20),
        /// Stop every pod and exit after this long with no agent, if the framework checkpoints [default:
        /// MESOS_RECOVERY_TIMEOUT]
        disconnect_timeout: Option<Duration>,
        /// Replace the executor's child or warden after it has been silent for this long; 0 for never
        hang_timeout: Duration = Duration::from_mins(1),
        /// Keep the logs in the root directory too, and remove it at the end; it must be absent or empty
        #[flag(switch)]
        temporary_root: bool,
        /// Be a node of the cluster with this API server; the scheduler supplies the certificates
        #[flag(value_name = "URL", conflicts_with = "hostname-override")]
        api_server: Option<String>,
        /// The kubelet's port if 10250 is in use, or is one that Mesos may give to a task
        #[flag(value_name = "PORT", range = 1..=65535)]
        kubelet_port: u16 = DEFAULT_KUBELET_PORT,
        /// Use --kubelet-port even if 10250 is free
        #[flag(switch)]
        fixed_kubelet_port: bool,
        /// Fail a task whose pod is not seen to be bound to it within this long
        bind_timeout: Duration = Duration::from_mins(5),
        /// Run no pod: remove what an earlier executor left on the node, say so through the task, and exit
        #[flag(switch, conflicts_with = "temporary-root")]
        sweep: bool,
    }
    flatten: {
        node: NodeOptions,
        runtime: RuntimeOptions,
        network: ClusterNetworkOptions,
        mesos_access: MesosAccessOptions,
    }
}
