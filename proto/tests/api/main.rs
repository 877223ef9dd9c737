//! The crate from outside: against recordings of real Mesos, and against mock servers on loopback.

#![allow(clippy::unwrap_used, reason = "a failure in a helper is a failed test")]

mod certificates;
mod connections;
mod encoding;
mod mock;
mod sessions;
mod streams;
mod zookeeper;
