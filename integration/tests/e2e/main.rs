//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod harness;
mod runtime;
mod cgroups;
mod images;
mod logs;
mod reclaim;
mod examples;
