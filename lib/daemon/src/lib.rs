//! What any long-running process needs.
//!
//! | module | job |
//! |---|---|
//! | `backoff` | Growing delays between attempts, with or without jitter. |
//! | [`duration`] | Durations in Go's syntax: `1h30m`. |
//! | [`atomic_file`] | Atomic replacement of a file. |
//! | [`secret_file`] | A password or token in a file. |
//! | [`token`] | Reading and checking a bearer token. |
//! | `io_error` | Treating a missing file as `None`, and naming a path in an error. |
//! | [`tree`] | Walking and removing directory trees that an untrusted process may change. |
//! | `lock` | An exclusive lock on a directory. |
//! | [`tls`] | Configurations for rustls. |
//! | [`http`] | The one way to build an HTTP client. |
//! | [`connections`] | A server's connections: bounded, and shared fairly. |
//! | `local_users` | Which user of this machine opened a connection. |
//! | [`crash`] | What a process was working on when it crashed. |
//! | [`page_cache`] | Bounding the page cache of a file that is appended to. |
//! | [`heap`] | Returning freed memory to the system. |
//! | [`profile`] | A CPU profile of the running process. |

pub mod atomic_file;
mod backoff;
pub mod connections;
pub mod crash;
pub mod duration;
pub mod heap;
pub mod http;
mod io_error;
mod local_users;
mod lock;
pub mod page_cache;
pub mod profile;
pub mod secret_file;
pub mod tls;
pub mod token;
pub mod tree;

pub use backoff::Backoff;
pub use io_error::ignore_not_found;
pub use local_users::LocalUsers;
pub use lock::{DirLock, LockError};
