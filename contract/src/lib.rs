//! What scheduler and executor agree on.
//!
//! | module | from | job |
//! |---|---|---|
//! | `task_id` | scheduler | A task's ID, which names its pod. |
//! | `requests` | both | What a pod asks of Mesos, and the host ports that it leaves to the offer. |
//! | [`annotations`] | scheduler | What ties a bound pod to its task. |
//! | [`volumes`] | scheduler | The names of persistent volumes. |
//! | `discovery` | scheduler | A task's labels and `DiscoveryInfo`. |
//! | `envelope` | scheduler | The pod and the kubelet's settings, in `TaskInfo.data`. |
//! | `executor` | scheduler | `ExecutorInfo`, and the name of the node. |
//! | `node_config`, `flags` | scheduler | A node's settings, and their form on the wire. |
//! | `message` | both | Framework messages and their answers, among them the release that executors should run. |
//! | [`digest`] | both | The hash that tells programs apart. |
//! | [`sweep`] | scheduler | The task that clears a node after a dead executor. |
//! | [`identity`] | both | The messages by which a node gets its certificates. |
//! | `status`, `summary` | executor | A pod's status as a task's. |
//! | [`output`] | executor | A task's output in the sandbox. |
//! | `redact` | executor | Keeps a pod's Secrets out of all that Mesos serves. |
//! | `versioned` | | The JSON that these formats share. |
//!
//! Every format has a version. A reader ignores fields that it does not know, so adding one needs no new version.

pub mod annotations;
pub mod digest;
mod discovery;
mod envelope;
mod executor;
mod flags;
pub mod identity;
mod message;
mod node_config;
pub mod output;
mod redact;
mod requests;
mod status;
mod summary;
pub mod sweep;
mod task_id;
mod versioned;
pub mod volumes;

pub use discovery::advertise;
pub use envelope::{Envelope, Secrets, task_info};
pub use executor::{
    Artifact, EXECUTOR_CPUS, EXECUTOR_MEM, ExecutorSpec, Program, fetch_check_failure, is_fetch_check_failure,
    node_name, sandbox_path,
};
pub use flags::{EncodedKubeletConfig, InvalidSetting, UpgradedArgs};
pub use message::{ExecutorResponse, Origin, Release, Request, UpgradeState, UpgradeStatus};
pub use node_config::{ExecutorOptions, NodeConfig};
pub use redact::Redactor;
pub use requests::{BadOfferPort, DefaultRequests, OfferedPorts, TaskRequests};
pub use status::StatusUpdate;
pub use summary::{
    ContainerRole, ContainerState, ContainerSummary, CpuAndMemory, Exit, NodeResources, Phase, StatusSummary,
};
pub use task_id::{ForeignTaskId, TaskId};
pub use versioned::{Error, MAX_BYTES};
