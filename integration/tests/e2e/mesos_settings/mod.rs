//! A scheduler with an API server, under settings and operations of Mesos that its defaults never show. These run on the
//! local Mesos and on Apache Mesos.

mod drains;
pub(crate) mod fixture;
mod isolators;
mod nodes;
mod roles;
