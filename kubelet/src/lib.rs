//! Makes one machine run a set of pods.
//!
//! Pod updates go in, and [`PodReport`]s and [`KubeletNotice`]s come out. The caller supplies a runtime, a
//! [`MachineInfo`] and a [`NodePolicy`].
//!
//! # From an update to a container
//!
//! 1. `pods` receives the update, records the pod in its table, and starts a `worker` for it.
//! 2. `admission` decides whether the pod may run here, and `pods` sends the result to the worker.
//! 3. The worker passes every input to the pod's planner (`plan`), which returns the next actions.
//! 4. The worker performs them: it creates the pod's cgroup and `volumes`, then the sandbox, pulls the `images`, and
//!    creates and starts each container from the runtime spec that `spec` builds. Each result goes back to the planner.
//! 5. After each step, the worker publishes the status as a `report`, which `cluster` writes to the API server.
//!
//! # Terms
//!
//! - A *run* is one container in the runtime, so each restart is a new run. Its *attempt* is its restart count.
//! - A restarted kubelet *adopts* the pods of its [`LocalNode::incarnation`] that a source names. Its others are
//!   *orphans*.
//! - An *early sandbox* is started before its pod is bound to the node.
//! - A *bundle* is a pod with its UID and, if it has no API server, its ConfigMaps and Secrets.
//! - Work in a `crash::scope` is labelled with its pod's UID, so that `crashes` can tell which pod caused a crash.
//!
//! # Modules
//!
//! | module | job |
//! |---|---|
//! | `builder`, `service`, `policy`, `error` | [`NodeBuilder`], the entry point; the [`Kubelet`] that it starts; its caller's choices; its errors. |
//! | `pods`, `admission`, `api_pod` | The pods on the node; which may run; what an API server's version of a pod asks for. |
//! | `resize` | A pod's desired, allocated and actuated resources, and whether a new size fits. |
//! | `worker`, `plan`, `pod_error` | One pod: its task, its pure planner, and the errors in its status. |
//! | `spec`, `volumes`, `images`, `probes`, `logs` | A pod's sandbox and container specs for the runtime; its volumes, images, probes and hooks, and logs. |
//! | `pod_context`, `objects`, `downward` | What those read: the pod, its ConfigMaps and Secrets, and the downward API. |
//! | `cgroups` | The pods' cgroups: their names, limits and usage. |
//! | `huge_pages`, `user_namespaces` | The host's huge pages and each pod's share; the host IDs of each pod's user namespace. |
//! | `report`, `events`, `metrics` | The outputs: statuses, events and Prometheus metrics. |
//! | `cluster`, `server`, `certificates` | Talking to an API server; the kubelet's HTTPS API; what the caller reports of the certificates for both. |
//! | `eviction`, `gc`, `stats`, `machine` | Node pressure, garbage collection, disk and PID usage, and the node's CPUs and memory. |
//! | `cleanup`, `trash` | Finding and removing what pods have left on the node; deleting their files. |
//! | `node`, `labels`, `pod_dirs` | The node's identity, and how it recognizes its own containers and directories. |
//! | `crashes` | The pods whose handling has crashed the kubelet. |
//! | `throttle`, `sync` | Limiting concurrent sandbox calls; shorthands for locks. |

mod admission;
mod api_pod;
mod builder;
mod certificates;
mod cgroups;
mod cleanup;
mod cluster;
mod crashes;
mod downward;
mod error;
mod events;
mod eviction;
mod gc;
mod huge_pages;
mod images;
mod labels;
pub mod logs;
mod machine;
mod metrics;
mod node;
mod objects;
mod plan;
mod pod_context;
mod pod_dirs;
mod pod_error;
mod pods;
mod policy;
mod probes;
mod report;
mod resize;
mod server;
mod service;
mod spec;
mod stats;
mod sync;
#[cfg(test)]
mod testing;
mod throttle;
mod trash;
mod user_namespaces;
mod volumes;
mod worker;

pub use builder::{NetworkParts, NodeBuilder, RunningNode, ServerParts};
pub use certificates::CertificateStatus;
pub use cleanup::sweep;
pub use cluster::ClusterParts;
pub use crashes::Crashes;
pub use error::Error;
pub use events::{KubeletNotice, PodEvent, Severity};
pub use machine::{Capacity, MachineInfo};
pub use node::LocalNode;
pub use pod_dirs::{may_have_pods, refuse_other_kubelet};
pub use policy::NodePolicy;
pub use report::{ContainerLog, PodReport, PodReports, Stage};
pub use resize::{Grants, PodRequests};
pub use server::ServerTls;
pub use service::{Kubelet, KubeletParts};
pub use trash::empty_trash;
