//! What any long-running process needs.
//!
//! | module | job |
//! |---|---|
//! | `backoff` | Growing delays between attempts, with or without jitter. |
//! | [`duration`] | Durations in Go's syntax: `1h30m`. |
//! | [`atomic_file`] | Atomic replacement of a file. |
//! | [`secret_file`] | A password or token in a file. |
//! | `absent` | Treating a missing file as `None`. |
//! | [`tree`] | Walking and removing directory trees that an untrusted process may change. |
//! | `lock` | An exclusive lock on a directory. |
//! | [`shutdown`] | Signals turned into a cancellation token. |
//! | [`tls`] | Configurations for rustls. |
//! | [`http`] | The one way to build an HTTP client. |
//! | [`connections`] | A server's connections: bounded, and shared fairly. |
//! | `local_users` | Which user of this machine opened a connection. |
//! | [`crash`] | What a process was working on when it crashed. |
//! | [`page_cache`] | Bounding the page cache of a file that is appended to. |
//! | [`heap`] | Returning freed memory to the system. |
//! | [`profile`] | A CPU profile of the running process. |
//! | `nss` | Name lookups that are safe in a static binary. |

mod absent;
pub mod atomic_file;
mod backoff;
pub mod connections;
pub mod crash;
pub mod duration;
pub mod heap;
pub mod http;
mod local_users;
mod lock;
mod nss;
pub mod page_cache;
pub mod profile;
pub mod secret_file;
pub mod shutdown;
pub mod tls;
pub mod tree;

pub use absent::unless_absent;
pub use backoff::Backoff;
pub use local_users::LocalUsers;
pub use lock::{DirLock, LockError};
pub use nss::use_builtin_name_lookups;
