//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod bad_pods;
mod cgroups;
mod check;
mod conformance;
mod dist;
mod doctor;
mod examples;
mod executor;
mod faults;
mod harness;
mod images;
mod json_logs;
mod local_cluster;
mod logs;
mod manual;
mod mesos_in_docker;
mod network;
mod node;
mod operations;
mod placement;
mod pods;
mod real_mesos;
mod reclaim;
mod released;
mod run;
mod runtime;
mod scheduler;
mod security;
mod server;
mod sources;
mod volumes;
mod watching;
