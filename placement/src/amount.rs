//! The names and amounts of resources in an unschedulable reason.

pub use mesolet_proto::resources::{CPUS, DISK, MEM, Scalar as ResourceAmount};
