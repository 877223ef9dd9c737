//! What the conformance suite cannot reach: protobuf, several agents, faults, lost agents and embedding.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod embedded;
mod faults;
mod harness;
mod loss;
