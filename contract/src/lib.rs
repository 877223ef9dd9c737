//! The formats that the scheduler and the executor exchange through Mesos.
//!
//! | module | written by | job |
//! |---|---|---|
//! | `task_id` | scheduler | A task's ID, which names its pod. |
//! | `requests` | both | A task's resources, and the host ports that are assigned from the offer. |
//! | [`annotations`] | scheduler | The annotations that tie a bound pod to its task. |
//! | [`volumes`] | scheduler | The names of persistent volumes. |
//! | `discovery` | scheduler | A task's labels and `DiscoveryInfo`. |
//! | `envelope` | scheduler | The pod and the kubelet's settings, in `TaskInfo.data`. |
//! | `executor` | scheduler | `ExecutorInfo`, and the name of the node. |
//! | [`sandbox`] | both | The most that the executor's sandbox holds. |
//! | [`agent_flags`] | the agent | The flags under which the executor cannot work. |
//! | `program` | scheduler | The executor's `CommandInfo`, which checks the hash of what the agent fetched. |
//! | `node_config`, `flags` | scheduler | A node's settings, and their form on the wire. |
//! | [`mesos_access`] | scheduler | Which pods may connect to Mesos. |
//! | `message` | both | Framework messages: pod updates, upgrade requests, and their responses. |
//! | [`digest`] | both | The SHA-256 that identifies a binary. |
//! | [`start`] | scheduler | The task that gives a node its kubelet. |
//! | [`sweep`] | scheduler | The task that clears a node after a dead executor. |
//! | [`extra`] | both | The tasks that only hold resources for a resized pod, and the request for one. |
//! | [`service`] | scheduler | The task that holds a LoadBalancer Service's ports on an agent. |
//! | [`identity`] | both | The messages by which a node gets its certificates. |
//! | `status`, `summary` | executor | A pod's status, as a `TaskStatus`. |
//! | [`output`] | executor | A task's output in the sandbox. |
//! | `redact` | executor | Removes a pod's Secrets from the messages that Mesos serves. |
//! | `versioned` | both | The versioned JSON encoding that these formats share. |
//!
//! Every format has a version. A reader ignores fields that it does not know, so adding one needs no new version.

pub mod agent_flags;
pub mod annotations;
pub mod digest;
mod discovery;
mod envelope;
mod executor;
pub mod extra;
mod flags;
pub mod identity;
pub mod mesos_access;
mod message;
mod node_config;
pub mod output;
mod program;
mod redact;
mod requests;
pub mod sandbox;
pub mod service;
pub mod start;
mod status;
mod summary;
pub mod sweep;
mod task_id;
mod versioned;
pub mod volumes;

pub use discovery::with_discovery_info;
pub use envelope::{Envelope, SecretPolicy, task_info};
pub use executor::{DEFAULT_EXECUTOR_CPUS, DEFAULT_EXECUTOR_MEM, ExecutorSpec, node_name, sandbox_path};
pub use flags::{EncodedKubeletConfig, InvalidSetting, UpgradedArgs};
pub use message::{ExecutorResponse, Origin, Release, Request, UpgradeState, UpgradeStatus};
pub use node_config::{DEFAULT_KUBELET_PORT, ExecutorOptions, NodeConfig};
pub use program::{Artifact, Program, fetch_check_failure, is_fetch_check_failure};
pub use redact::Redactor;
pub use requests::{BadOfferPort, DefaultRequests, OfferedPorts, TaskRequests};
pub use status::StatusUpdate;
pub use summary::{
    ContainerRole, ContainerState, ContainerSummary, CpuAndMemory, Exit, NodeResources, Phase, StatusSummary,
};
pub use task_id::{ForeignTaskId, TaskId};
pub use versioned::{Error, MAX_BYTES};
