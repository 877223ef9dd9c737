//! What any long-running process needs.
//!
//! | module | job |
//! |---|---|
//! | `backoff` | Growing delays between attempts, with or without jitter. |
//! | [`duration`] | Durations as flags spell them: `1h30m`. |
//! | [`atomic_file`] | Files that a reader sees whole or not at all. |
//! | [`secret_file`] | A password or token in a file. |
//! | `absent` | Files that may not be there. |
//! | [`tree`] | Walking and removing directory trees that others write. |
//! | `lock` | One process to a directory. |
//! | [`shutdown`] | Signals turned into a cancellation token. |
//! | [`tls`] | Settings for rustls. |
//! | [`http`] | The one way to build an HTTP client. |
//! | [`connections`] | A server's connections: bounded, and shared fairly. |
//! | `local_users` | Which user of this machine opened a connection. |
//! | [`crash`] | What a process was working on when it crashed. |
//! | [`page_cache`] | Appending to a file in bounded memory. |
//! | [`heap`] | Giving freed memory back. |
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
