//! NetworkPolicy, as pure functions.
//!
//! - `spec`: a policy; `record`: what policies need to know of a pod.
//! - `ruleset`: the nftables table that enforces them; `index`: the pods that selectors match.
//! - `explain`: which policies allow or deny one connection.

mod explain;
mod index;
mod record;
pub(crate) mod ruleset;
mod spec;
#[cfg(test)]
mod tests;

pub use self::explain::{Connection, Endpoint, Isolation, RuleMatch, explain};
pub use self::record::{MAX_RECORD_BYTES, NAMESPACE, NamedPort, PodRecord};
pub use self::ruleset::over_namespace_limit;
pub use self::spec::{Direction, NamespaceScope, Namespaces, Peer, PodPeer, Policy, PolicyError, Port, Rule};

/// The reason of the event on a policy that isolates its pods and allows nothing.
pub const FAILED_TO_APPLY: &str = "FailedToApply";
