//! Where pods come from. Uses no Mesos type.
//!
//! | module | job |
//! |---|---|
//! | `update` | The [`Update`]s that a source sends. |
//! | `merge` | The [`SourceMerger`], which turns them into [`PodChange`]s. |
//! | `mesos` | The pods of an executor's tasks. |
//! | `apiserver` | The pods that an API server has bound to a node. |
//! | `file`, `url`, `etcd`, `push` | The sources of manifests. Each passes what it reads to a `publisher`. |
//! | `publisher` | Updates the `catalog`, and sends a snapshot when the pods change. |
//! | `catalog` | The last good version of each manifest, and the pods that they define. |
//! | `store` | Keeps the catalog on disk. |
//! | `error` | Why a source of manifests cannot be opened. |

mod apiserver;
mod catalog;
mod error;
mod etcd;
mod file;
mod merge;
mod mesos;
mod publisher;
mod push;
mod store;
mod update;
mod url;

pub use apiserver::ApiServerSource;
pub use catalog::{ManifestScope, SourceContents};
pub use error::OpenError;
pub use etcd::EtcdSource;
pub use file::FileSource;
pub use merge::{NameConflict, PodChange, SourceMerger};
pub use mesos::{MesosSource, RefusedUpdate};
pub use push::PushSource;
pub use update::{Removal, Source, Update};
pub use url::{Header, InvalidHeader, UrlSource};

/// With the value `true`, asks the scheduler and the kubelet to time the stages of a pod's start.
pub const TRACE_START_ANNOTATION: &str = "k8s.mesosphere.io/trace-start";
