//! One suite for both runtimes, at the level of `mesolet_runtime::Runtime`.

mod containers;
mod faults;
mod images;
mod logs;
mod network;
mod node;
