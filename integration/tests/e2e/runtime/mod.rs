//! One suite for both runtimes, at the level of `mesolet_runtime::Runtime`. `kubelet` tests them through the binary.

mod containers;
mod driver;
mod faults;
mod images;
mod kubelet;
mod logs;
mod network;
mod streams;
