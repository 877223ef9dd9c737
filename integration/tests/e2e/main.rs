//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod cgroups;
mod check;
mod examples;
mod harness;
mod images;
mod logs;
mod pods;
mod reclaim;
mod runtime;
mod sources;
mod run;
mod scheduler;
mod executor;
