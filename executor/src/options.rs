//! What is fixed when an executor starts. The kubelet's other settings come with the tasks.

use std::time::Duration;

use mesolet_daemon::duration;
use mesolet_kubelet::NodeOptions;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "executor")]
pub struct Options {
    /// Exit after this long with no task; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = duration::parse)]
    pub(crate) suicide_timeout: Duration,
    /// Stop every pod and exit after this long with no agent, if the framework checkpoints [default:
    /// MESOS_RECOVERY_TIMEOUT]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(crate) disconnect_timeout: Option<Duration>,
    /// Replace the executor's child or warden after it has been silent for this long; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    pub(crate) hang_timeout: Duration,
    /// An inherited file descriptor to close when shutdown begins
    #[arg(long, value_name = "FD", value_parser = clap::value_parser!(i32).range(3..))]
    pub(crate) shutdown_fd: Option<i32>,
    /// Keep the logs in the root directory too, and remove it at the end; it must be absent or empty
    #[arg(long)]
    pub(crate) temporary_root: bool,
    /// Be a node of the cluster with this API server; the scheduler supplies the certificates
    #[arg(long, value_name = "URL", conflicts_with = "hostname_override")]
    pub(crate) api_server: Option<String>,
    /// Where the API server and the scheduler reach the kubelet
    #[arg(long, value_name = "PORT", default_value_t = 10250, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) kubelet_port: u16,
    /// Fail a task whose pod is not seen to be bound to it within this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    pub(crate) bind_timeout: Duration,
    /// Run no pod: remove what an earlier executor left on the node, say so through the task, and exit
    #[arg(long, conflicts_with = "temporary_root")]
    pub(crate) sweep: bool,
    #[arg(long, hide = true)]
    pub(crate) role: Option<Role>,
    #[command(flatten)]
    pub(crate) node: NodeOptions,
    #[command(flatten)]
    pub(crate) runtime: mesolet_runtime::Options,
    #[command(flatten)]
    pub(crate) network: mesolet_network::Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Role {
    Child,
    Warden,
}
