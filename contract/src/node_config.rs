//! The settings that a scheduler gives to its nodes.

use std::time::Duration;

use mesolet_config::{ClusterNetworkOptions, KubeletConfig, NodeOptions, RuntimeOptions, settings};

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
        /// Where the API server and the scheduler reach the kubelet
        #[flag(value_name = "PORT", range = 1..=65535)]
        kubelet_port: u16 = 10250,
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
    }
}
