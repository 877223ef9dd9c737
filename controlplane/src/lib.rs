//! A Kubernetes control plane as data: the files, arguments and objects that its programs need. The caller starts the
//! programs, and sends the objects to the API server.
//!
//! | module | job |
//! |---|---|
//! | `plane` | Its members, their arguments, and the directory with their certificates and kubeconfigs. |
//! | `addons` | RBAC objects and cluster DNS. |
//! | `pki` | Certificate authorities and keys. |
//! | `error` | Why its files cannot be prepared. |

mod addons;
mod error;
mod pki;
mod plane;

pub use addons::{Addon, DNS_USER, SCHEDULER_USER};
pub use error::Error;
pub use plane::{ControlPlane, EtcdMember, Members, POD_CIDR};
