//! How pods behave on real containers, through `mesolet kubelet`. Each test runs several pods side by side.

mod admission;
mod environment;
mod lifecycle;
mod once;
mod orphans;
mod probes;
mod recovery;
mod security;
mod servers;
mod site;
mod soak;
mod stopping;
mod trees;
mod volumes;

pub(crate) use trees::nest;
