//! The Mesos framework.
