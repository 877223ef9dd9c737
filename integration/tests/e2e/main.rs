//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cgroups;
mod check;
mod conformance;
mod examples;
mod harness;
mod images;
mod local_cluster;
mod logs;
mod node;
mod placement;
mod pods;
mod reclaim;
mod runtime;
mod sources;
mod run;
mod scheduler;
mod executor;
mod server;
mod network;
mod operations;
