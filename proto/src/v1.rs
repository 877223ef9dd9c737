//! The messages, generated from `proto/`: the part of Mesos's API that mesolet needs, under Mesos's names and numbers.
//!
//! A field that is not declared there is dropped on decoding.

#![allow(clippy::all)]

include!(concat!(env!("OUT_DIR"), "/mesos.v1.rs"));

pub mod agent {
    include!(concat!(env!("OUT_DIR"), "/mesos.v1.agent.rs"));
}

pub mod executor {
    include!(concat!(env!("OUT_DIR"), "/mesos.v1.executor.rs"));
}

pub mod maintenance {
    include!(concat!(env!("OUT_DIR"), "/mesos.v1.maintenance.rs"));
}

pub mod master {
    include!(concat!(env!("OUT_DIR"), "/mesos.v1.master.rs"));
}

pub mod scheduler {
    include!(concat!(env!("OUT_DIR"), "/mesos.v1.scheduler.rs"));
}
