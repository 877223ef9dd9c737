//! The end-to-end tests: one binary, one module a topic. See `docs/testing.md`.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod harness;
