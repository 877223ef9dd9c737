//! Where pods come from. Uses no Mesos type.
//!
//! | module | job |
//! |---|---|
//! | `update` | The updates that a source sends. |
//! | `merge` | Merges several sources into one stream of changes. |
//! | `mesos` | The pods of an executor's tasks. |
//! | `apiserver` | The pods that an API server has bound to a node. |
//! | `file`, `url`, `etcd`, `push` | The sources of manifests. Each passes what it reads to a `publisher`. |
//! | `publisher` | Updates the `catalog` and the `store`, and sends a snapshot when the pods change. |
//! | `catalog` | The last good version of each manifest, and the pods that they define. |
//! | `store` | The catalog on disk. |
//! | `token` | The secret that a push needs. |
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
mod token;
mod update;
mod url;

pub use apiserver::ApiServerSource;
pub use catalog::{Contents, Scope};
pub use error::OpenError;
pub use etcd::EtcdSource;
pub use file::FileSource;
pub use merge::{Change, Conflict, Merge};
pub use mesos::{MesosSource, RefusedUpdate};
pub use push::PushSource;
pub use update::{Removal, Source, Update};
pub use url::{Header, InvalidHeader, UrlSource};
