//! Where pods come from. Uses no Mesos type.
//!
//! - `update`: what a source says.
//! - `merge`: several sources as one, and the gate that holds clean-up back until all have reported.
//! - `file`: a source of manifests. Each such source passes what it reads to a `feed`, whose `catalog` keeps the last good
//!   version of every manifest and whose `memory` keeps that through a restart.

mod catalog;
mod feed;
mod file;
mod memory;
mod merge;
mod update;

pub use catalog::{Contents, Scope};
pub use file::FileSource;
pub use merge::{Change, Conflict, Merge};
pub use update::{Removal, Source, UnknownSource, Update};
