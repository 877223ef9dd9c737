//! A node's part of the cluster network: its pods' addresses, routes to the other nodes' pods, and kube-proxy.
//!
//! | module | job |
//! |---|---|
//! | `node` | [`run`]: the parts below, put together for one node. |
//! | `peers` | Which pods are behind which node, from the API server. |
//! | `routes` | Routes to them; `netlink` speaks to the kernel. |
//! | `firewall` | Keeps the source address of traffic between pods. |
//! | `proxy` | Supervises kube-proxy; `log` rotates what it writes. |
//! | `programs` | Finding and running what is installed on the node. |
//! | `fetched` | The programs that a scheduler serves to agents. |
//! | `record` | What was changed on the machine, for [`clean_up`]. |
//!
//! Routes and rules outlive the process, so that its restart breaks no connection.

mod fetched;
mod firewall;
mod log;
mod netlink;
mod node;
mod peers;
mod programs;
mod proxy;
mod record;
mod routes;

pub use fetched::{BRIDGE_PLUGINS, plugins_to_serve, proxy_to_serve, use_fetched_plugins};
pub use mesolet_config::ClusterNetworkOptions as Options;
pub use node::{Plan, run};
pub use programs::find_program;
pub use record::clean_up;
pub use routes::keep_routes;
