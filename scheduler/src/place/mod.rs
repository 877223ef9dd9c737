//! Whether a pod fits an agent, what it takes there, and why not.

mod constraints;
mod fit;
mod node;
mod ports;
mod reasons;

pub(crate) use self::constraints::admit;
pub(crate) use self::fit::{Claim, Needs, Site};
pub(crate) use self::node::Node;
pub use self::ports::{InvalidPorts, PortSet};
pub(crate) use self::reasons::{Explanation, Miss, Outlook, describe, explain};
