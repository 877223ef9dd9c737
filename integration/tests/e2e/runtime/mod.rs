//! One suite for both runtimes, at the level of `mesolet_runtime::Runtime`, and in `kubelet` through the whole product.

mod containers;
mod faults;
mod images;
mod kubelet;
mod logs;
mod network;
mod node;
mod streams;
