//! The end-to-end tests: one binary, with a module for each topic. `.config/nextest.toml` selects tests by these
//! modules' names.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod bad_pods;
mod cgroups;
mod check;
mod conformance;
mod container_gc;
mod dist;
mod doctor;
mod eviction;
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
mod mesos_settings;
mod network;
mod network_policy;
mod newer_fields;
mod node;
mod observability;
mod operations;
mod placement;
mod pods;
mod real_mesos;
mod real_mesos_doctor;
mod release_upgrade;
mod resize;
mod run;
mod runtime;
mod scheduler;
mod security;
mod server;
mod sources;
mod volumes;
