//! Whether a pod fits an agent, what it takes there, which agent is best, and why none is.
//!
//! | module | job |
//! |---|---|
//! | `placer` | The choice of an agent, from all of the below. |
//! | `node`, `labels`, `profile` | An agent and a pod, as placement sees them. |
//! | `fit`, `ports` | Filters: resources, roles and host ports. |
//! | `constraints` | Filters: node selectors, node affinity, taints and cordons. |
//! | `neighbours` | Filters: pod affinity, anti-affinity and topology spread. |
//! | `claims` | Filters: volumes; and the binding of claims that wait for their first consumer. |
//! | `disks` | What claims on the Mesos StorageClass take from an offer. |
//! | `score`, `weights` | The ranking of the agents that pass. |
//! | `census`, `index` | Which pod is where, counted as the filters need it. |

mod census;
mod claims;
mod constraints;
mod disks;
mod fit;
mod index;
mod labels;
mod neighbours;
mod node;
mod placer;
mod ports;
mod profile;
mod score;
#[cfg(test)]
mod tests;
mod weights;

pub(crate) use self::claims::Binding;
pub(crate) use self::constraints::admit;
pub(crate) use self::fit::{Claim, Needs, Site, describe};
pub(crate) use self::labels::NodeLabels;
pub(crate) use self::node::Node;
pub(crate) use self::placer::{Choice, Fit, Judge, Placer};
pub use self::ports::{InvalidPorts, PortSet};
pub use self::weights::{InvalidPlacement, Placement, Strategy, Weights};
pub(crate) use mesolet_placement::{ATTRIBUTE_PREFIX, Explanation, Miss, Outlook, explain};
