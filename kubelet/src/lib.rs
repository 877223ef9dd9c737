//! Makes one machine run a set of pods. Knows nothing of Mesos.
//!
//! Pod updates go in, [`Report`]s and [`Notice`]s come out, and [`MachineInfo`] is asked for.
//!
//! - `service`: the running kubelet; `pods` hands each pod to a `worker`, once `admission` lets it in.
//! - `plan`: the pure planner, which decides all that happens to a pod and what its status is.
//! - `spec`: from a pod to what the runtime is asked for; `objects`: the ConfigMaps and Secrets that it refers to.
//! - `volumes`, `images`, `probes`, `cgroups`, `logs`: one concern of a running pod each.
//! - `cluster`: all that it reads from an API server and writes to one.
//! - `reclaim`: collection and eviction; `leftovers`: removing what no pod owns; `trash`: removing its files.
//! - `crashes`: the pods whose handling has crashed the kubelet.
//! - `server`: the HTTPS server; `metrics`: what is counted for it.
//! - `exits`: the runtime's events, each to its worker; `host`, `mutex`: what all parts share.
//! - `node`, `labels`, `pod_dirs`: how what this node made is told from all else.

mod admission;
mod cgroups;
mod cluster;
mod crashes;
mod events;
mod exits;
mod host;
mod images;
mod labels;
mod leftovers;
pub mod logs;
mod machine;
mod metrics;
mod mutex;
mod node;
mod objects;
mod plan;
mod pod_dirs;
mod pods;
mod probes;
mod reclaim;
mod report;
mod server;
mod service;
mod spec;
mod trash;
mod volumes;
mod worker;

pub use cluster::ClusterParts;
pub use crashes::Crashes;
pub use events::{Notice, PodEvent, Severity};
pub use leftovers::sweep;
pub use machine::{Capacity, MachineInfo};
pub use node::Node;
pub use pod_dirs::refuse_other_kubelet;
pub use report::{ContainerLog, Report, Reports, Stage};
pub use server::ServerTls;
pub use service::{Error, Kubelet, Parts};
pub use trash::empty_trash;
