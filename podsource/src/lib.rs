//! Where pods come from. Uses no Mesos type.
//!
//! - `update`: what a source says.
//! - `merge`: several sources as one, and the gate that holds clean-up back until all have reported.
//! - `mesos`: the pods of an executor's tasks; `apiserver`: those that are bound to a node.
//! - `file`, `url`, `etcd`, `push`: the sources of manifests. Each passes what it reads to a `feed`, whose `catalog` keeps
//!   the last good version of every manifest and whose `memory` keeps that through a restart.

mod apiserver;
mod catalog;
mod etcd;
mod feed;
mod file;
mod memory;
mod merge;
mod mesos;
mod push;
mod update;
mod url;

pub use apiserver::ApiServerSource;
pub use catalog::{Contents, Scope};
pub use etcd::EtcdSource;
pub use file::FileSource;
pub use merge::{Change, Conflict, Merge};
pub use mesos::{MesosSource, RefusedUpdate};
pub use push::PushSource;
pub use update::{Removal, Source, Update};
pub use url::{Header, UrlSource};
