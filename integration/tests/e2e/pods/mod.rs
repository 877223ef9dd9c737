//! How pods behave on real containers, through `mesolet kubelet`. Most tests run several pods at once, and check each.

mod admission;
mod at_most_once;
mod deep_trees;
mod environment;
mod fixture;
mod lifecycle;
mod orphans;
mod probes;
mod recovery;
mod security;
mod servers;
mod soak;
mod stopping;
mod volumes;

pub(crate) use deep_trees::nest;
