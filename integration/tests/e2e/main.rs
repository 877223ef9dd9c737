//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cgroups;
mod check;
mod conformance;
mod examples;
mod executor;
mod faults;
mod harness;
mod images;
mod local_cluster;
mod logs;
mod network;
mod node;
mod operations;
mod placement;
mod pods;
mod reclaim;
mod run;
mod runtime;
mod scheduler;
mod server;
mod sources;
